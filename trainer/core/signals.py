"""Turning SIGTERM, SIGUSR1 and Ctrl-C into a request that the loop answers between updates."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

HANDLED = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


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

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        self.received, self.impatient = 0, False
        allowed = threading.current_thread() is threading.main_thread()
        earlier = {number: signal.signal(number, self._receive) for number in HANDLED if allowed}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, frame: object) -> None:
        if number == self.received == signal.SIGINT:
            self.impatient = True
            raise KeyboardInterrupt
        self.received = self.received or number


def shield_worker() -> None:
    """Keep a loader's worker alive when a terminal or a scheduler signals every process of the job.

    The main process still needs it to finish the update. Its own parent can end it as before.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "SIGUSR1"):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def wait_for_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent and os.getppid() == parent:
            continue
        os._exit(0)

    threading.Thread(target=wait_for_parent, daemon=True).start()
