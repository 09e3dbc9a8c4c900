"""What surrounds a call that trains: the lock, signals, and ending well after an error."""

import contextlib
import enum
import logging
import signal
from collections.abc import Callable, Iterator, Sequence

from trainer.core import storage
from trainer.core.rng import GlobalGenerators
from trainer.core.signals import STALL_STATUS, Interrupted, Stalled
from trainer.core.state import Phase, RunState
from trainer.hooks.dispatcher import Dispatcher
from trainer.run.checkpointer import Checkpointer
from trainer.run.control import Control
from trainer.run.launch import Launch

log = logging.getLogger("trainer")


class EpochOutcome(enum.Enum):
    """What the last `train_epoch` came to. Unlike the phase, it concerns the caller, and is not saved."""

    NONE = enum.auto()
    CUT_SHORT = enum.auto()  # it stopped with batches left
    AWAITS_END = enum.auto()  # `end_epoch` is due


class Session:
    """Wraps `fit`, `train_epoch` and `end_epoch`. After an error it saves what it can, and hides nothing."""

    def __init__(
        self,
        launch: Launch,
        control: Control,
        checkpointer: Checkpointer,
        hooks: Dispatcher,
        state: RunState,
        generators: GlobalGenerators,
        flush_logs: Callable[[], None],
        closers: Sequence[Callable[[], None]],
    ) -> None:
        # What watches the run from other threads. It is told whether the call is a whole run.
        self.monitoring: Callable[[bool], contextlib.AbstractContextManager[None]] = lambda _: contextlib.nullcontext()
        self._launch = launch
        self._config = launch.config
        self._lock = launch.open_folder().lock
        self._control = control
        self._checkpointer = checkpointer
        self._hooks = hooks
        self._state = state
        self._generators = generators
        self._flush_logs = flush_logs
        self._closers = closers  # what a whole run ends with, in order
        self.outcome = EpochOutcome.NONE
        self.is_whole_run = False  # the outermost call is `fit`, and not one of the user's own loop

    @contextlib.contextmanager
    def running(self, whole_run: bool = False) -> Iterator[None]:
        """Only the outermost call counts."""
        if self._control.is_running:
            yield
            return
        self.is_whole_run = whole_run
        self._launch.open_log()
        with self._launch.messages.attached(), self._locked(release=whole_run), self.monitoring(whole_run):
            try:
                with self._generators.in_use(not whole_run), self._control.running(), self._ending_well():
                    yield
            finally:
                self._clean_up(whole_run)

    def stop_now(self) -> None:
        """In a loop of the user's own, which has no end for a stop to lead to."""
        self._checkpointer.finish(save=self._config.save_checkpoints)
        self._control.forget_stop()

    @contextlib.contextmanager
    def _locked(self, release: bool) -> Iterator[None]:
        if self._lock is None:
            yield
            return
        self._lock.acquire()
        self._lock.busy = True
        try:
            yield
        finally:
            self._lock.busy = False
            if release:
                self._lock.release()

    @contextlib.contextmanager
    def _ending_well(self) -> Iterator[None]:
        try:
            yield
            if self.is_whole_run:
                self._control.check_signals()
            else:
                self._control.check_saves_and_signals()
        except Interrupted as signalled:
            self._stop_for(signalled)
            raise signalled.conventional() from None
        except Stalled:
            self._after_failure("after_error", self._config.save_checkpoints)
            raise SystemExit(STALL_STATUS) from None
        except KeyboardInterrupt:
            self._after_failure("after_cancel", self._config.save_on_interrupt)
            raise
        except Exception as error:
            log.error("The run failed at step %d: %r", self._state.steps_done, error, exc_info=error)
            self._after_failure("after_error", self._config.save_checkpoints)
            raise

    def _stop_for(self, signalled: Interrupted) -> None:
        checkpointer, step = self._checkpointer, self._state.steps_done
        if signalled.number != signal.SIGINT or self._config.save_on_interrupt:
            log.info("Received %s at step %d. Saving; a second Ctrl-C stops at once.", signalled, step)
            checkpointer.finish(save=True)
            if checkpointer.last_checkpoint:
                folder = storage.without_credentials(storage.split(checkpointer.last_checkpoint)[0])
                way = "the same command" if self._launch.args.auto_resume else f"--continue_path '{folder}'"
                log.info("Saved. Go on with %s", way)
        self._hooks.fire("after_cancel")
        self._control.save_if_requested()

    def _after_failure(self, event: str, save: bool) -> None:
        """Nothing here may hide the error, or wait for another process."""
        if save and not self._control.signals.impatient:
            if self._control.is_consistent:
                _forgiving("Saving before stopping", self._checkpointer.save_alone)
            else:
                log.info("No checkpoint was saved: the state is half changed. The earlier ones are intact.")
        _forgiving(f"The event {event}", lambda: self._hooks.fire(event))

    def _clean_up(self, whole_run: bool) -> None:
        store = self._checkpointer.store
        if whole_run:
            self._control.drop_late_load()
        if self._control.signals.impatient:
            store.writer.abandon()
            return
        _forgiving("Finishing the last checkpoint", lambda: store.collect(wait=True))
        if self._state.phase == Phase.DONE:  # `after_epoch` raised
            self._state.next_epoch()
        if whole_run or self.outcome is EpochOutcome.CUT_SHORT:
            self._control.forget_stop()
        for close in self._closers if whole_run else [self._flush_logs]:
            _forgiving("Closing the logs", close)


def _forgiving(what: str, work: Callable[[], object]) -> None:
    try:
        work()
    except Exception as error:
        log.warning("%s failed: %s", what, error)
