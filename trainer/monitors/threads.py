"""The two threads that watch a run: the watchdog's, and the one for its status and its commands at a URL."""

import atexit
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from trainer.core.signals import HANDLED
from trainer.monitors.heartbeat import Heartbeat
from trainer.monitors.watchdog import Watchdog

_SECONDS_BETWEEN_REMOTE_LOOKS = 2.0
_SECONDS_TO_END = 5.0


class MonitorThreads:
    """They run while a call trains. In a loop of the user's own they outlast a call, and end if no other follows."""

    def __init__(
        self,
        watchdog: Watchdog,
        heartbeat: Heartbeat | None,
        look_for_commands: Callable[[], None] | None,
        is_finished: Callable[[], bool],
    ) -> None:
        self._watchdog = watchdog
        self._heartbeat = heartbeat  # on the main process
        self._look_for_commands = look_for_commands  # where the loop cannot afford to
        self._is_finished = is_finished
        self._is_in_call = False
        self._ending: threading.Event | None = None  # of the threads that are running
        self._threads: list[threading.Thread] = []
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._watchdog.start_over()
        with self._lock:
            self._is_in_call = True
            if self._ending is None:
                self._start()
        try:
            yield
        except BaseException as error:
            is_signal = isinstance(error, SystemExit) and error.code in [128 + each for each in HANDLED]
            is_stop = is_signal or isinstance(error, KeyboardInterrupt)
            self.end("stopped" if is_stop else "failed", None if is_stop else self._describe(error))
            self._watchdog.see_out()
            raise
        finally:
            self._is_in_call = False

    def _describe(self, error: BaseException) -> str:
        return "It stalled." if self._watchdog.is_stalled and isinstance(error, SystemExit) else repr(error)[:300]

    def _start(self) -> None:
        self._ending = ending = threading.Event()
        self._watchdog.leave_note()
        jobs = {"watchdog": (self._look, lambda: self._watchdog.seconds_between)}
        if (heartbeat := self._heartbeat) is not None:
            self._beat()
            jobs["heartbeat"] = (self._beat, lambda: heartbeat.seconds_between)
        if self._look_for_commands is not None:
            jobs["commands"] = (self._look_for_commands, lambda: _SECONDS_BETWEEN_REMOTE_LOOKS)
        self._threads = [
            threading.Thread(target=_repeat, args=(*job, ending), name=f"trainer-{name}", daemon=True)
            for name, job in jobs.items()
        ]
        for each in self._threads:
            each.start()
        atexit.register(self.end)

    def _look(self) -> None:
        if self._is_in_call:
            self._watchdog.look()
        elif self._lock.acquire(blocking=False):
            try:
                if not self._is_in_call:
                    self.end()
            finally:
                self._lock.release()

    def _beat(self) -> None:
        self._write("stalled" if self._watchdog.is_stalled else "running")

    def _write(self, state: str, error: str | None = None) -> None:
        if self._heartbeat is not None:
            with contextlib.suppress(Exception):  # a checkpoint's failure is the one to speak of
                self._heartbeat.write(state, stall_seconds=self._watchdog.limit, error=error)

    def end(self, state: str | None = None, error: str | None = None) -> None:
        with self._lock:
            if (ending := self._ending) is None:
                return
            self._ending = None
            ending.set()
            atexit.unregister(self.end)
            for each in self._threads:
                if each is not threading.current_thread():
                    each.join(_SECONDS_TO_END)
            self._write(state or ("finished" if self._is_finished() else "stopped"), error)
            self._watchdog.remove_note()


def _repeat(work: Callable[[], None], seconds: Callable[[], float], ending: threading.Event) -> None:
    if hasattr(signal, "pthread_sigmask"):  # a signal must wake the main thread
        signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED)
    while not ending.wait(seconds()):
        with contextlib.suppress(Exception):  # a store that does not answer now may answer next time
            work()
