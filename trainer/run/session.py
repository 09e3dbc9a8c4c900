"""What surrounds a call that trains: the lock, signals, opening and closing the run, and ending well after an error."""

import contextlib
import logging
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from trainer.checkpoints.lock import RunLock
from trainer.core import storage
from trainer.core.rng import GlobalGenerators
from trainer.core.signals import STALL_STATUS, Interrupted, Stalled
from trainer.core.state import Phase
from trainer.engine.engine import Engine
from trainer.run.checkpointer import Checkpointer
from trainer.run.control import Control
from trainer.run.evaluations import EvaluationRunner
from trainer.run.launch import Launch
from trainer.run.length import RunLength
from trainer.run.reporter import Reporter
from trainer.run.scores import Scores
from trainer.run.start_events import StartEvents

log = logging.getLogger("trainer")


class Watcher(Protocol):
    """What watches the run from other threads."""

    def watching(self) -> contextlib.AbstractContextManager[None]: ...

    def end(self) -> None: ...


@dataclass
class Session:
    """Wraps `fit`, `train_epoch` and `end_epoch`. After an error it saves what it can, and hides nothing."""

    engine: Engine
    launch: Launch
    control: Control
    length: RunLength
    checkpointer: Checkpointer
    reporter: Reporter
    evaluations: EvaluationRunner
    scores: Scores
    start_events: StartEvents
    generators: GlobalGenerators
    watcher: Watcher
    closers: Sequence[Callable[[], None]]  # they let go of workers, threads and memory, in this order
    _opened_at: object = None  # where the run stood

    @contextlib.contextmanager
    def call(self, name: str | None, closes_run: bool = False) -> Iterator[None]:
        """Only the outermost call acts. It closes the run if that has ended or been stopped, or with `closes_run`.

        The processes first make sure that they are all in the method of this `name`.
        """
        if self.control.is_running:
            yield
            return
        state, epoch = self.engine.run.state, self.engine.run.state.epoch
        if name is not None:
            self.launch.processes.meet(name)
            self.start_events.follow_script()
        with (
            self._holding_run(closes_run),
            self.generators.in_use(not closes_run),
            self.control.running(),
            self._ending_well(),
        ):
            yield
            has_done_last_epoch = epoch < self.length.epochs == state.epoch
            if self.start_events.is_run_open and (closes_run or has_done_last_epoch or self.control.is_stopped()):
                self._close_run()
            if self.start_events.is_run_open:
                self.control.check_saves_and_signals()
            else:
                self.control.check_signals()

    # Opening and closing

    def open_run(self) -> None:
        """Once for each `fit`, or for a loop of the user's own."""
        run = self.engine.run
        self._opened_at = self._place()
        if run.processes.is_main:
            run.trainer().print_info()
        self.start_events.open_run()
        self.engine.hooks.tell("run_opened")

    def _place(self) -> object:
        state = self.engine.run.state
        return state.steps_done, state.epoch, state.phase

    def record_partial_epoch(self) -> None:
        state = self.engine.run.state
        if state.phase == Phase.TRAINING and not state.is_recorded:
            self.scores.score_partial_epoch(at_limit=self.control.has_reached_limit())

    def _close_run(self) -> None:
        self.record_partial_epoch()
        self.checkpointer.finish(save=self.launch.config.save_checkpoints)
        is_at_end = not self.control.is_stopping
        if is_at_end and not self.launch.is_throwaway:
            self.evaluations.warn_if_never_run()
        self.announce_end(was_over=is_at_end and self.engine.run.state.has_begun and self._place() == self._opened_at)

    def announce_end(self, was_over: bool) -> None:
        """`was_over` says that there was nothing left to train."""
        self.engine.hooks.tell("run_ended")
        if not self.launch.is_throwaway:
            self.reporter.summarise(self.checkpointer.store, self.checkpointer.last_checkpoint, was_over)
        self.start_events.close_run()
        self.control.save_if_requested()

    @contextlib.contextmanager
    def _holding_run(self, closes_run: bool) -> Iterator[None]:
        """The run's lock, log, threads and workers. A run that stays open keeps them for the next call."""
        lock = self.launch.open_folder().lock
        self.launch.open_log()
        with self.launch.messages.attached(), contextlib.ExitStack() as stack:
            if lock is not None:
                lock.acquire()
                lock.busy = True
                stack.callback(self._leave_lock, lock)
            with self.watcher.watching():
                try:
                    yield
                finally:
                    self.start_events.is_run_open &= not closes_run
                    self._clean_up()
            if not self.start_events.is_run_open:
                self.watcher.end()

    def _leave_lock(self, lock: RunLock) -> None:
        lock.busy = False
        if not self.start_events.is_run_open:
            self.launch.release_folder()

    def _clean_up(self) -> None:
        store, is_closed = self.checkpointer.store, not self.start_events.is_run_open
        self.engine.run.step.update = None  # one that an inner loop from scratch has begun
        if is_closed:
            self.control.drop_late_load()
        if self.control.signals.impatient:
            store.writer.abandon()
            return
        _forgiving("Finishing the last checkpoint", lambda: store.collect(wait=True))
        if is_closed:
            self.control.forget_stop()
        for close in self.closers if is_closed else [self.reporter.flush_logs]:
            _forgiving("Closing the logs", close)

    def abandon(self) -> None:
        """The trainer has been dropped. A run that is still open is left as it stands, and its threads end."""
        self.watcher.end()
        for close in self.closers if self.start_events.is_run_open else [self.reporter.dashboards.finish]:
            _forgiving("Closing the logs", close)

    # Errors and signals

    @contextlib.contextmanager
    def _ending_well(self) -> Iterator[None]:
        try:
            yield
        except Interrupted as signalled:
            self._stop_for(signalled)
            raise signalled.conventional() from None
        except Stalled:
            self._after_failure("after_error", self.launch.config.save_checkpoints)
            raise SystemExit(STALL_STATUS) from None
        except KeyboardInterrupt:
            self._after_failure("after_cancel", self.launch.config.save_on_interrupt)
            raise
        except Exception as error:
            log.error("The run failed at step %d: %r", self.engine.run.state.steps_done, error, exc_info=error)
            self._after_failure("after_error", self.launch.config.save_checkpoints)
            raise

    def _stop_for(self, signalled: Interrupted) -> None:
        checkpointer, step = self.checkpointer, self.engine.run.state.steps_done
        if signalled.number != signal.SIGINT or self.launch.config.save_on_interrupt:
            log.info("Received %s at step %d. Saving; a second Ctrl-C stops at once.", signalled, step)
            checkpointer.finish(save=True)
            if checkpointer.last_checkpoint:
                folder = storage.without_credentials(storage.split(checkpointer.last_checkpoint)[0])
                way = "the same command" if self.launch.args.auto_resume else f"--continue_path '{folder}'"
                log.info("Saved. Go on with %s", way)
        self.engine.hooks.fire("after_cancel")
        self.control.save_if_requested()

    def _after_failure(self, event: str, save: bool) -> None:
        """Nothing here may hide the error, or wait for another process."""
        if save and not self.control.signals.impatient:
            if self.control.is_consistent:
                _forgiving("Saving before stopping", self.checkpointer.save_alone)
            else:
                log.info("No checkpoint was saved: the state is half changed. The earlier ones are intact.")
        _forgiving(f"The event {event}", lambda: self.engine.hooks.fire(event))


def _forgiving(what: str, work: Callable[[], object]) -> None:
    try:
        work()
    except Exception as error:
        log.warning("%s failed: %s", what, error)
