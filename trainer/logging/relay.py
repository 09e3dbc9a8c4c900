"""Hands records to dashboards in the background, so that one that is slow or down never holds up training."""

import atexit
import collections
import contextlib
import dataclasses
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from trainer.checkpoints import storage
from trainer.logging import media
from trainer.logging.base_dash_logger import THREAD_PREFIX, BaseDashboardLogger, VendorLogger
from trainer.logging.tensorboard_logger import TensorboardLogger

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


@dataclasses.dataclass(eq=False)
class Call:
    method: str
    args: tuple[Any, ...] = ()
    size: int = 0
    done: bool = False
    refusals: int = 0  # failures that came right after another call had worked


def _overrides(logger: object, method: str) -> bool:
    bound = getattr(logger, method, None)
    return bound is not None and getattr(bound, "__func__", None) is not getattr(BaseDashboardLogger, method)


class Channel:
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
            elif _overrides(self.logger, "rewind"):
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
                method(*call.args)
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
                self._warn(f"failed in {call.method} ({_brief(error)})")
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
            self._warn(f"is not reachable, and will be tried again ({_brief(error)})")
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


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(storage.without_credentials(str(error)).split()):.300}"


def _ask_all(channels: Iterable[Channel], method: str, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for channel, call in [(channel, channel.request(method)) for channel in channels]:
        if call is not None:
            channel.wait(call, deadline)


class Relay(BaseDashboardLogger):
    """Sends each record to several dashboards. It copies what it is given, returns at once and never raises."""

    def __init__(self, loggers: Iterable[BaseDashboardLogger] = (), public: BaseDashboardLogger | None = None) -> None:
        self.loggers = list(loggers)
        self._channels = [Channel(logger) for logger in self.loggers]
        self._public = public
        self._complaints: set[tuple[str, type]] = set()

    @property
    def for_models(self) -> BaseDashboardLogger:
        """TensorBoard's logger itself if it is the only one, since TTS models look for its `writer`."""
        alone = len(self.loggers) == 1 and isinstance(self.loggers[0], TensorboardLogger)
        return self.loggers[0] if alone else self

    @property
    def public(self) -> BaseDashboardLogger:
        return self.for_models if self._public is None else self._public

    @contextlib.contextmanager
    def _forgiving(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (what, type(error)) not in self._complaints:
                self._complaints.add((what, type(error)))
                log.warning("%s is left out of the dashboards (%s).", what, _brief(error))

    def _numbers(self, scope: str, scalars: Mapping[str, Any]) -> dict[str, float]:
        numbers = {}
        for name, value in scalars.items():
            if type(value) is float:
                numbers[name] = value
            elif value is not None:
                with self._forgiving(f"{scope}{name}"):
                    numbers[name] = float(value.detach() if isinstance(value, torch.Tensor) else value)
        return numbers

    def _scalars(self, stats_method: str | None, scope: str, scalars: Mapping[str, Any], step: int) -> None:
        with self._forgiving(scope):
            if not self._channels or not (numbers := self._numbers(f"{scope}/", scalars)):
                return
            for channel in self._channels:
                if stats_method and _overrides(channel.logger, stats_method):
                    channel.put(Call(stats_method, (int(step), dict(numbers))))
                elif isinstance(channel.logger, VendorLogger) or _overrides(channel.logger, "add_scalars"):
                    channel.put(Call("add_scalars", (scope, dict(numbers), int(step))))
                else:  # one by one, so that a retry repeats none that arrived
                    for name, value in numbers.items():
                        channel.put(Call("add_scalar", (f"{scope}/{name}", value, int(step))))

    def log(self, logs: Mapping[str, float], step: int) -> None:
        """Send numbers under their full names, such as `train/loss`."""
        if not self._channels:
            return
        groups: dict[str, dict[str, float]] = {}
        for key, value in logs.items():
            scope, slash, name = str(key).partition("/")
            if slash and scope in STATS:
                groups.setdefault(scope, {})[name] = value
            else:
                self.add_scalar(str(key), value, step)
        for scope, stats in groups.items():
            self._scalars(STATS[scope], scope, stats, step)

    def add_scalar(self, title: str, value: float, step: int) -> None:
        with self._forgiving(title):
            for number in self._numbers("", {title: value}).values() if self._channels else ():
                for channel in self._channels:
                    channel.put(Call("add_scalar", (title, number, int(step))))

    def add_scalars(self, scope_name: str, scalars: Mapping[str, float], step: int) -> None:
        self._scalars(None, scope_name, scalars, step)

    def train_step_stats(self, step: int, stats: Mapping[str, float]) -> None:
        self._scalars("train_step_stats", "train", stats, step)

    def train_epoch_stats(self, step: int, stats: Mapping[str, float]) -> None:
        self._scalars("train_epoch_stats", "epoch", stats, step)

    def eval_stats(self, step: int, stats: Mapping[str, float]) -> None:
        self._scalars("eval_stats", "eval", stats, step)

    def _media(self, kind: str, scope: str | None, items: Mapping[str, Any], step: int, *more: int) -> None:
        """Send figures or audio through the most specific method that each logger defines."""
        prefix = "" if scope is None else f"{scope}/"
        copiers: dict[bool, Callable[[Any], Any]] = {True: media.copy_array, False: media.copy_array}
        if kind == "figure":
            copiers = {True: functools.cache(media.draw), False: media.copy_figure}
        for channel in self._channels:
            whole = [name for name in (f"{scope}_{kind}s", f"add_{kind}s") if scope and hasattr(Relay, name)]
            whole = [name for name in whole if _overrides(channel.logger, name)]
            if not whole and not _overrides(channel.logger, f"add_{kind}"):
                continue
            built_in = type(channel.logger).__module__.startswith("trainer.logging.")  # a subclass expects a figure
            copies = {}
            with self._forgiving(f"{prefix}{kind}s"):
                for name, item in items.items():
                    with self._forgiving(f"{prefix}{name}"):
                        if item is not None:
                            copies[name] = copiers[built_in](item)
                if whole:
                    args = (scope, copies, step) if whole[0].startswith("add_") else (step, copies)
                    channel.put(Call(whole[0], (*args, *more), sum(map(media.size, copies.values()))))
                    continue
                for name, item in copies.items():
                    channel.put(Call(f"add_{kind}", (f"{prefix}{name}", item, int(step), *more), media.size(item)))

    def add_figure(self, title: str, figure: Any, step: int) -> None:
        self._media("figure", None, {title: figure}, step)

    def add_figures(self, scope_name: str, figures: Mapping[str, Any], step: int) -> None:
        self._media("figure", scope_name, figures, step)

    def add_audio(self, title: str, audio: Any, step: int, sample_rate: int) -> None:
        self._media("audio", None, {title: audio}, step, sample_rate)

    def add_audios(self, scope_name: str, audios: Mapping[str, Any], step: int, sample_rate: int) -> None:
        self._media("audio", scope_name, audios, step, sample_rate)

    def _wanting(self, method: str) -> list[Channel]:
        return [channel for channel in self._channels if _overrides(channel.logger, method)]

    def add_text(self, title: str, text: str, step: int) -> None:
        with self._forgiving(title):
            for channel in self._wanting("add_text"):
                channel.put(Call("add_text", (title, str(text), int(step)), len(str(text))))

    def add_config(self, config: Any) -> None:
        with self._forgiving("The config"):
            for channel in self._wanting("add_config"):
                channel.put(Call("add_config", (media.copy_config(config),)))

    def add_artifact(
        self, file_or_dir: str | os.PathLike[str], name: str, artifact_type: str, aliases: list[str] | None = None
    ) -> None:
        with self._forgiving(name):
            for channel in self._wanting("add_artifact"):
                args = storage.normalise(file_or_dir), name, artifact_type, aliases and list(aliases)
                channel.put(Call("add_artifact", args))

    def model_weights(self, model: torch.nn.Module, step: int) -> None:
        with self._forgiving("The weight statistics"):
            spreads = functools.cache(lambda: media.spreads(model))
            for channel in self._channels:
                if _overrides(channel.logger, "model_weights"):
                    weights = media.copy_weights(model)
                    size = sum(each.nbytes for each in weights.parameters())
                    channel.put(Call("model_weights", (weights, int(step)), size))
                else:
                    channel.put(Call("add_spreads", (spreads(), int(step))))

    def rewind(self, step: int) -> None:
        if self.for_models is not self:
            self.flush()  # models write past the queue, and a late marker would purge what they wrote
        for channel in self._channels:
            with self._forgiving("The restart marker"):
                channel.rewind(step)

    def flush(self, timeout: float = 5.0) -> None:
        """Wait for the records so far, but not for a dashboard that is down or was too slow the last time."""
        with self._forgiving("A flush"):
            _ask_all(self._channels, "flush", timeout)

    def finish(self, timeout: float = 30.0) -> None:
        """Send what is left and close each run. A later record opens the same run again."""
        with self._forgiving("The run's end"):
            _ask_all(self._channels, "finish", timeout)


_open_channels: set[Channel] = set()


def _finish_at_exit() -> None:
    _ask_all(list(_open_channels), "finish", 30.0)


# For scripts with their own loop, which never call `finish`. Threading's exit hooks run before those of `atexit`,
# where the vendors shut their services down.
with contextlib.suppress(RuntimeError):  # imported while the interpreter is already exiting
    getattr(threading, "_register_atexit", atexit.register)(_finish_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_channels.clear)
