"""Turning SIGTERM, SIGUSR1, SIGHUP and Ctrl-C into a request that the loop answers between updates."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator

HANDLED = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]
_SECONDS_TO_WAIT_FOR_DATA = 3.0


class Interrupted(BaseException):
    """Raised on all processes at the same safe point, once they agree that a signal has come."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number

    def conventional(self) -> BaseException:
        return KeyboardInterrupt() if self.number == signal.SIGINT else SystemExit(128 + self.number)


class Signals:
    """Holds the first signal that came. Only a second Ctrl-C interrupts the code that is running."""

    def __init__(self) -> None:
        self.received = 0
        self.impatient = False
        self.may_break_off = False  # the main thread only waits, and the state is whole
        self._reminder: threading.Timer | None = None
        self._is_reminding = False

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        self.received, self.impatient = 0, False
        allowed = threading.current_thread() is threading.main_thread()
        wanted = [
            each for each in HANDLED if each.name != "SIGHUP" or signal.getsignal(each) != signal.SIG_IGN
        ]  # nohup
        earlier = {number: signal.signal(number, self._receive) for number in wanted if allowed}
        try:
            yield
        finally:
            if (reminder := self._reminder) is not None:
                self._reminder = None
                reminder.cancel()
                reminder.join()
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, frame: object) -> None:
        if self._is_reminding:
            self._is_reminding = False
            if self.may_break_off:
                raise Interrupted(self.received)
            if self._reminder is not None:
                self._remind_later()
        elif number == self.received == signal.SIGINT:
            self.impatient = True
            raise KeyboardInterrupt
        elif not self.received:
            self.received = number
            self._remind_later()

    def _remind_later(self) -> None:
        """A loader that hangs would keep the loop from its safe point for ever. Only a signal ends that wait."""

        def remind() -> None:
            self._is_reminding = True
            signal.pthread_kill(threading.main_thread().ident or 0, self.received)

        if hasattr(signal, "pthread_kill"):
            self._reminder = threading.Timer(_SECONDS_TO_WAIT_FOR_DATA, remind)
            self._reminder.daemon = True
            self._reminder.start()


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
