"""What surrounds the loop: signals, requests that all processes must agree on, and ending well after an error."""

import contextlib
import logging
import signal
from collections.abc import Callable, Iterator
from typing import Any

from trainer.core import storage
from trainer.core.signals import Interrupted, Signals
from trainer.engine.update import Workbench

log = logging.getLogger("trainer")


class Supervisor:
    def __init__(self, bench: Workbench, saver: Any, lock: Any) -> None:
        self._bench = bench
        self._saver = saver
        self._lock = lock
        self._signals = Signals()
        self.running = False
        self.half_changed = False  # inside an update: a checkpoint now would be wrong
        self.stop_requested = False
        self.save_requested = False
        self.stopping = False  # agreed by all processes

    @property
    def is_midway(self) -> bool:
        """Inside an update or an evaluation, where the state is not the one that a checkpoint needs."""
        return self.running and (self.half_changed or not self._bench.current.training)

    @contextlib.contextmanager
    def requests_dropped(self) -> Iterator[None]:
        """For trial updates: a request to save or stop is put off as inside an update, and then forgotten."""
        before = self.running, self.half_changed, self.save_requested, self.stop_requested
        self.running = self.half_changed = True
        try:
            yield
        finally:
            self.running, self.half_changed, self.save_requested, self.stop_requested = before

    def check_signals(self) -> None:
        if self._bench.processes.any(self._signals.received != 0):
            raise Interrupted(max(self._bench.processes.gather(self._signals.received)))

    def _wishes(self) -> tuple[int, bool, bool, bool]:
        keeper = self._saver.keeper
        by_clock = keeper.clock_says_save() and self._bench.config.save_checkpoints
        return self._signals.received, self.stop_requested, self.save_requested or by_clock, keeper.has_news

    def may_have_requests(self) -> bool:
        """Asked just before an optimizer steps: whether there is a wish, or user code to come that could make one."""
        bench = self._bench
        user_code = "optimization_step" in bench.overrides.replaced or bench.hooks.listens("after_update", "after_step")
        return user_code or any(self._wishes())

    def agree(self) -> bool:
        """Settle, with one message, what any process has seen or asked for. Returns whether to save."""
        signalled, stop, save, news = self._bench.processes.sum(self._wishes())
        if signalled:
            self.check_signals()
        self.stopping, self.save_requested = stop > 0, False
        if news:
            self._saver.announce()
        return save > 0

    @contextlib.contextmanager
    def supervising(self, clean_up: Callable[[], None]) -> Iterator[None]:
        if self._lock is not None:
            self._lock.acquire()
            self._lock.busy = True
        if self.half_changed:
            log.warning("The last call broke off inside an update. To go on exactly, use continue_path instead.")
        self.running, self.half_changed, self._bench.hooks.torn = True, False, False
        try:
            with self._signals.handled():
                try:
                    yield
                    self.check_signals()
                except Interrupted as signalled:
                    self._stop_for(signalled)
                    raise signalled.conventional() from None
                except KeyboardInterrupt:
                    self._after_failure("after_cancel", self._bench.config.save_on_interrupt)
                    raise
                except Exception as error:
                    log.error("The run failed at step %d: %r", self._bench.state.steps_done, error, exc_info=error)
                    self._after_failure("after_error", self._bench.config.save_checkpoints)
                    raise
        finally:
            self.running = False
            if self._signals.impatient:
                self._saver.keeper.writer.abandon()
            else:
                _forgiving("Finishing the last checkpoint", lambda: self._saver.keeper.collect(wait=True))
                _forgiving("Closing the logs", clean_up)
            if self._lock is not None:
                self._lock.busy = False

    def _stop_for(self, signalled: Interrupted) -> None:
        saver, step = self._saver, self._bench.state.steps_done
        if signalled.number != signal.SIGINT or self._bench.config.save_on_interrupt:
            log.info("Received %s at step %d. Saving; a second Ctrl-C stops at once.", signalled, step)
            if saver.has_unsaved_progress:
                saver.save(wait=True)
            saver.announce(wait=True, insist=True)
            if saver.last_checkpoint:
                folder = storage.without_credentials(storage.split(saver.last_checkpoint)[0])
                log.info("Saved. Go on with --continue_path '%s'", folder)
        self._bench.hooks.fire("after_cancel")

    def _after_failure(self, event: str, save: bool) -> None:
        """Nothing here may hide the error, or wait for another process."""
        if self._signals.impatient:
            save = False
        elif save and (self.half_changed or self._bench.hooks.torn):
            log.info("No checkpoint was saved: the state is half changed. The earlier ones are intact.")
            save = False
        if save:
            _forgiving("Saving before stopping", self._saver.save_alone)
        _forgiving(f"The event {event}", lambda: self._bench.hooks.fire(event))


def _forgiving(what: str, work: Callable[[], object]) -> None:
    try:
        work()
    except Exception as error:
        log.warning("%s failed: %s", what, error)
