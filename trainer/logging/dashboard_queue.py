"""One dashboard's bounded queue, and the thread that sends it and tries again."""

import atexit
import collections
import contextlib
import dataclasses
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from trainer.core import storage
from trainer.logging.base_dash_logger import THREAD_PREFIX, BaseDashboardLogger, VendorLogger

log = logging.getLogger("trainer")

MOST_RECORDS = 10_000
MOST_BYTES = 256 << 20
FIRST_PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 30.0
SILENT_SECONDS = 60.0
LAST_TRIES = 5
STATS = {"train": "train_step_stats", "epoch": "train_epoch_stats", "eval": "eval_stats"}
NUMBERS = {"add_scalar", "add_scalars", "add_spreads", *STATS.values()}
CONTROLS = {"rewind", "flush", "finish"}

Preparation = Callable[[Any], contextlib.AbstractContextManager[Any]]


@dataclasses.dataclass(eq=False)
class Call:
    """A method of a dashboard with its arguments, waiting to be sent."""

    method: str
    args: tuple[Any, ...] = ()
    size: int = 0
    done: bool = False
    refusals: int = 0  # failures that came right after another call had worked
    prepare: Preparation | None = None  # gives what is sent in place of the first argument

    def send_to(self, method: Callable[..., object]) -> None:
        if self.prepare is None:
            method(*self.args)
            return
        with self.prepare(self.args[0]) as prepared:
            method(prepared, *self.args[1:])


def overrides(logger: object, method: str) -> bool:
    bound = getattr(logger, method, None)
    return bound is not None and getattr(bound, "__func__", None) is not getattr(BaseDashboardLogger, method)


class DashboardQueue:
    """One dashboard's queue, and the thread that empties it.

    An `OSError`, which covers connection errors and timeouts, is an outage: the record is kept and sent again after a
    growing pause. Any other error is the record's own fault, and the record is dropped.
    """

    def __init__(self, logger: BaseDashboardLogger) -> None:
        self.logger = logger
        self.name = type(logger).__name__
        self._changed = threading.Condition()
        self._queue: collections.deque[Call] = collections.deque()
        self._bytes = 0
        self._thread: threading.Thread | None = None
        self._busy_since: float | None = None
        self._failures = 0  # in a row
        self._last_tries: int | None = None  # counts down once `finish` is waiting
        self._behind = False  # a wait has timed out, and the queue has not been empty since
        self._warned = False  # about the present outage
        self._complaints: set[tuple[str, type]] = set()

    def put(self, call: Call) -> None:
        if self._thread is None and isinstance(self.logger, VendorLogger):
            with contextlib.suppress(Exception):  # the thread meets the same error, and reports it
                self.logger.load()
        with self._changed:
            self._queue.append(call)
            self._bytes += call.size
            self._trim()
            if self._busy_since is not None and time.monotonic() - self._busy_since > SILENT_SECONDS:
                self._warn(f"has not answered for {SILENT_SECONDS:.0f} s")
            if self._thread is None:
                thread = threading.Thread(target=self._work, name=THREAD_PREFIX + self.name, daemon=True)
                thread.start()
                self._thread = thread
                _open_channels.add(self)
            self._changed.notify_all()

    def rewind(self, step: int) -> None:
        with self._changed:
            if self._queue or self._busy_since is not None:
                self.put(Call("rewind", (step,)))
            elif overrides(self.logger, "rewind"):
                self.logger.rewind(step)

    def request(self, method: str) -> Call | None:
        """Queue a flush or a finish. Returns the call if there is reason to wait for it."""
        with self._changed:
            if self._thread is None and not (isinstance(self.logger, VendorLogger) and self.logger.is_open):
                return None
            if method == "finish":
                self._last_tries = LAST_TRIES
                _open_channels.discard(self)
            elif self._failures or self._behind:
                return None
            self.put(call := Call(method))
            return call

    def wait(self, call: Call, deadline: float) -> None:
        with self._changed:
            closing = call.method == "finish"
            left = max(0.0, deadline - time.monotonic())
            if not self._changed.wait_for(lambda: call.done or (self._failures and not closing), left):
                self._behind = True
                if closing:
                    self._warn("is too slow to wait for, so its last records may be missing")

    def _trim(self) -> None:
        """Drop the oldest records that do not fit. The newest stays, however large it is."""
        while (many := len(self._queue) > MOST_RECORDS) or self._bytes > MOST_BYTES:
            spare = (call for call in self._queue if call.method not in CONTROLS and call.method != "add_config")
            oldest = next((call for call in spare if many or call.size), None)
            if oldest is None or oldest is self._queue[-1]:
                return
            self._queue.remove(oldest)
            self._bytes -= oldest.size
            self._warn("cannot keep up, so its oldest waiting records are being dropped")

    def _warn(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            what = storage.without_credentials(what)
            log.warning("Dashboard %s %s. Training goes on, and the run's own files stay complete.", self.name, what)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                call = self._queue.popleft()
                self._bytes -= call.size
                self._busy_since = time.monotonic()
            error = self._send(call)
            with self._changed:
                self._busy_since = None
                passing = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
                if error is not None and passing and call.method not in CONTROLS:
                    self._try_later(call, error)
                    continue
                self._settle(call, error)
                if call.method == "finish" and not self._queue:
                    self._thread = None
                    _open_channels.discard(self)
                    return

    def _send(self, call: Call) -> BaseException | None:
        try:
            if (method := getattr(self.logger, call.method, None)) is not None:
                call.send_to(method)
        except NotImplementedError:
            return None
        except BaseException as error:  # a vendor may even call sys.exit
            return error
        return None

    def _settle(self, call: Call, error: BaseException | None) -> None:
        call.done = True
        if error is not None:
            if (call.method, type(error)) not in self._complaints:
                self._complaints.add((call.method, type(error)))
                self._warn(f"failed in {call.method} ({brief(error)})")
        elif call.method not in CONTROLS:
            self._failures = 0
            if self._last_tries is not None:
                self._last_tries = LAST_TRIES
            if all(each.method in CONTROLS for each in self._queue):
                self._warned = False
        if call.method == "finish":
            self._failures, self._last_tries = 0, None
        if not self._queue:
            self._behind = False
        self._changed.notify_all()

    def _try_later(self, call: Call, error: BaseException) -> None:
        if not call.refusals:
            self._warn(f"is not reachable, and will be tried again ({brief(error)})")
        call.refusals += not self._failures
        self._failures += 1
        if call.method in NUMBERS:
            self._queue.appendleft(call)
            self._bytes += call.size
        elif call.refusals < 3:
            # Behind the other records, which a file that the service will never take must not block.
            ends = (index for index, each in enumerate(self._queue) if each.method == "finish")
            self._queue.insert(next(ends, len(self._queue)), call)
            self._bytes += call.size
        self._changed.notify_all()
        if self._last_tries is None:
            pause = min(FIRST_PAUSE_SECONDS * 2 ** min(self._failures - 1, 20), LONGEST_PAUSE_SECONDS)
            self._changed.wait_for(lambda: self._last_tries is not None, pause)
        elif self._last_tries > 0:
            self._last_tries -= 1
            self._changed.wait(FIRST_PAUSE_SECONDS)
        else:
            self._give_up()

    def _give_up(self) -> None:
        lost = 0
        while self._queue and self._queue[0].method != "finish":
            call = self._queue.popleft()
            call.done = True
            self._bytes -= call.size
            lost += call.method not in CONTROLS
        log.info("Dashboard %s is still not reachable. Records not sent: %d.", self.name, lost)


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(storage.without_credentials(str(error)).split()):.300}"


def ask_all(channels: Iterable[DashboardQueue], method: str, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for channel, call in [(channel, channel.request(method)) for channel in channels]:
        if call is not None:
            channel.wait(call, deadline)


_open_channels: set[DashboardQueue] = set()


def _finish_at_exit() -> None:
    ask_all(list(_open_channels), "finish", 30.0)


# For scripts with their own loop, which never call `finish`. Threading's exit hooks run before those of `atexit`,
# where the vendors shut their services down.
with contextlib.suppress(RuntimeError):  # imported while the interpreter is already exiting
    getattr(threading, "_register_atexit", atexit.register)(_finish_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_channels.clear)
