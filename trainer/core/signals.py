"""Turning SIGTERM, SIGUSR1, SIGHUP and Ctrl-C into a request that the loop answers between updates."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

HANDLED = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]
STALL_STATUS = 75  # EX_TEMPFAIL: a failure that is worth a restart
_SECONDS_TO_WAIT_FOR_DATA = 3.0
_SECONDS_BETWEEN_REMINDERS = 1.0


class Interrupted(BaseException):
    """Raised on all processes at the same safe point, once they agree that a signal has come."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number

    def conventional(self) -> BaseException:
        return KeyboardInterrupt() if self.number == signal.SIGINT else SystemExit(128 + self.number)


class Stalled(BaseException):
    """Raised in the main thread, wherever it hangs. No `except Exception` of the user's may swallow it."""


class Signals:
    """Holds the first signal that came. It interrupts only a long wait. A second Ctrl-C interrupts anything."""

    def __init__(self) -> None:
        self.received = 0
        self.impatient = False
        self._is_waiting = False
        self._reminder: threading.Timer | None = None
        self._is_reminding = False
        self._is_handling = False
        self._is_stalled = False

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        self.received, self.impatient = 0, False
        allowed = threading.current_thread() is threading.main_thread()
        wanted = [each for each in HANDLED if not _is_under_nohup(each)]
        earlier = {number: signal.signal(number, self._receive) for number in wanted if allowed}
        self._is_handling = allowed
        try:
            yield
        finally:
            self._is_handling = False
            if (reminder := self._reminder) is not None:
                self._reminder = None
                reminder.cancel()
                reminder.join()
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def wait_for(self, work: Callable[..., T], *arguments: Any) -> T:
        """For work that may hang, and can be broken off with the run's state whole. That raises `Interrupted`."""
        try:
            self._is_waiting = True
            return work(*arguments)
        finally:
            self._is_waiting = False

    def break_off(self) -> None:
        """From another thread: raise `Stalled` in the main one. Code that waits outside Python does not notice."""
        if self._is_handling and hasattr(signal, "pthread_kill"):
            self._is_stalled = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def _receive(self, number: int, frame: object) -> None:
        if self._is_stalled:
            self._is_stalled = False
            raise Stalled
        if self._is_reminding:
            self._is_reminding = False
            if self._reminder is not None:
                self._remind_later(_SECONDS_BETWEEN_REMINDERS)
            if self._is_waiting:
                self._is_waiting = False
                raise Interrupted(self.received)
        elif number == self.received == signal.SIGINT:
            self.impatient = True
            raise KeyboardInterrupt
        elif not self.received:
            self.received = number
            self._remind_later(_SECONDS_TO_WAIT_FOR_DATA)

    def _remind_later(self, seconds: float) -> None:
        """A loader that hangs would keep the loop from its safe point for ever. Only a signal ends that wait."""

        def remind() -> None:
            self._is_reminding = True
            signal.pthread_kill(threading.main_thread().ident or 0, self.received)

        if hasattr(signal, "pthread_kill"):
            self._reminder = threading.Timer(seconds, remind)
            self._reminder.daemon = True
            self._reminder.start()


NO_SIGNALS = Signals()  # it is never handled, so it breaks nothing off


def _is_under_nohup(number: signal.Signals) -> bool:
    return number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN


def shield_worker() -> None:
    """Keep a loader's worker alive when a terminal or a scheduler signals every process of the job.

    The main process still needs it to finish the update. Its own parent can end it as before.
    """
    for number in (each for each in HANDLED if each != signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return
    parent = os.getppid()
    trainer = getattr(multiprocessing.parent_process(), "pid", parent)  # under forkserver, not the parent
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def wait_for_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid not in (parent, trainer) and os.getppid() == parent:
            continue
        os._exit(0)

    threading.Thread(target=wait_for_parent, daemon=True).start()
