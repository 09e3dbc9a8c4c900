"""What every dashboard can be asked to do, and what the built-in ones have in common."""

import contextlib
import importlib
import importlib.util
import os
import random
import re
import signal
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch

from trainer.logging import media

DEFAULT_PROJECT = "trainer"
THREAD_PREFIX = "trainer-dashboard-"


class BaseDashboardLogger:
    """Subclass this for a dashboard of your own. `add_scalar` is enough; what you leave out is not shown.

    In each method, `step` is the number of steps done, and `title` is the record's name, such as "train/loss".
    `scope_name` is the part before the slash, and `sample_rate` is in hertz.
    """

    def add_scalar(self, title: str, value: float, step: int) -> None:
        """Record one number, `value`."""

    def add_figure(self, title: str, figure: Any, step: int) -> None:
        """Record a matplotlib `figure`."""

    def add_audio(self, title: str, audio: Any, step: int, sample_rate: int) -> None:
        """Record one clip of `audio`, with samples between -1 and 1."""

    def add_text(self, title: str, text: str, step: int) -> None:
        """Record a `text`."""

    def add_config(self, config: Any) -> None:
        """Record the run's `config`. Called again when a run is continued."""

    def add_artifact(
        self, file_or_dir: str | os.PathLike[str], name: str, artifact_type: str, aliases: list[str] | None = None
    ) -> None:
        """Store a file or a folder with the run.

        Args:
            file_or_dir: Its path.
            name: Its name on the dashboard.
            artifact_type: Such as "checkpoint".
            aliases: Further names, for a vendor that has them.
        """

    def rewind(self, step: int) -> None:
        """Take note that the records after `step` are about to be logged again. Must not block."""

    def flush(self) -> None:
        """Send what is buffered."""

    def finish(self) -> None:
        """Close the run. More records follow if the trainer is fitted again."""

    def model_weights(self, model: torch.nn.Module, step: int) -> None:
        """Record how the values of each of the `model`'s parameters and gradients are spread."""
        self.add_spreads(media.spreads(model), step)

    def add_spreads(self, spreads: Mapping[str, media.Spread], step: int) -> None:
        """Record `spreads`: each tensor's least, largest and mean value and its deviation, by name."""
        scalars = {}
        for name, each in spreads.items():
            figures = {"min": each.low, "max": each.high, "mean": each.mean, "std": each.std}
            scalars.update({f"{name}/{kind}": value for kind, value in figures.items()})
        self.add_scalars("weights", scalars, step)

    def add_scalars(self, scope_name: str, scalars: Mapping[str, float], step: int) -> None:
        """Record `scalars` by name."""
        for name, value in scalars.items():
            self.add_scalar(f"{scope_name}/{name}", value, step)

    def add_figures(self, scope_name: str, figures: Mapping[str, Any], step: int) -> None:
        """Record `figures` by name."""
        for name, figure in figures.items():
            self.add_figure(f"{scope_name}/{name}", figure, step)

    def add_audios(self, scope_name: str, audios: Mapping[str, Any], step: int, sample_rate: int) -> None:
        """Record `audios` by name. None is passed over."""
        for name, audio in audios.items():
            if audio is not None:
                self.add_audio(f"{scope_name}/{name}", audio, step, sample_rate)

    def train_step_stats(self, step: int, stats: Mapping[str, float]) -> None:
        """Record the numbers in `stats` under "train"."""
        self.add_scalars("train", stats, step)

    def train_epoch_stats(self, step: int, stats: Mapping[str, float]) -> None:
        """Record the numbers in `stats` under "epoch"."""
        self.add_scalars("epoch", stats, step)

    def eval_stats(self, step: int, stats: Mapping[str, float]) -> None:
        """Record the numbers in `stats` under "eval"."""
        self.add_scalars("eval", stats, step)

    def train_figures(self, step: int, figures: Mapping[str, Any]) -> None:
        """Record `figures` under "train"."""
        self.add_figures("train", figures, step)

    def eval_figures(self, step: int, figures: Mapping[str, Any]) -> None:
        """Record `figures` under "eval"."""
        self.add_figures("eval", figures, step)

    def test_figures(self, step: int, figures: Mapping[str, Any]) -> None:
        """Record `figures` under "test"."""
        self.add_figures("test", figures, step)

    def train_audios(self, step: int, audios: Mapping[str, Any], sample_rate: int) -> None:
        """Record `audios` under "train"."""
        self.add_audios("train", audios, step, sample_rate)

    def eval_audios(self, step: int, audios: Mapping[str, Any], sample_rate: int) -> None:
        """Record `audios` under "eval"."""
        self.add_audios("eval", audios, step, sample_rate)

    def test_audios(self, step: int, audios: Mapping[str, Any], sample_rate: int) -> None:
        """Record `audios` under "test"."""
        self.add_audios("test", audios, step, sample_rate)


class VendorLogger(BaseDashboardLogger):
    """A built-in dashboard. Its run opens with the first record, and the same run opens again after `finish`."""

    package: ClassVar[str]

    def __init__(self) -> None:
        require(self.package)
        self.run_id: str | None = None
        self.on_run_id: Callable[[str], None] | None = None
        self._run: Any = None
        self._lock = threading.RLock()
        self._start_step = 0

    def _open(self) -> Any:
        """Open the run `run_id`, or else a new one whose id goes to `_remember`."""
        raise NotImplementedError

    def _close(self, run: Any) -> None:
        raise NotImplementedError

    def _add_numbers(self, numbers: Mapping[str, float], step: int) -> None:
        raise NotImplementedError

    def add_scalar(self, title: str, value: float, step: int) -> None:
        self._add_numbers({title: float(value)}, int(step))

    def add_scalars(self, scope_name: str, scalars: Mapping[str, float], step: int) -> None:
        if type(self).add_scalar is VendorLogger.add_scalar:
            self._add_numbers({f"{scope_name}/{name}": float(value) for name, value in scalars.items()}, int(step))
        else:  # a subclass wants to see each number
            super().add_scalars(scope_name, scalars, step)

    @property
    def is_open(self) -> bool:
        """Whether the vendor's run has been started, and not yet finished."""
        return self._run is not None

    @property
    def run(self) -> Any:
        """The vendor's own object for this run."""
        with self._lock:
            if self._run is None:
                try:
                    with _leaving_process_alone(self.package):
                        self._run = self._open()
                except Exception as error:
                    if in_background():  # whatever the cause, the record is not at fault and can wait
                        raise ConnectionError(f"Could not start the run: {error}") from error
                    raise
            return self._run

    def load(self) -> None:
        """Import the vendor, on the training thread: a loader worker that is forked in mid-import can deadlock."""
        if self.package not in sys.modules:
            with _leaving_process_alone(self.package):
                importlib.import_module(self.package)

    def rewind(self, step: int) -> None:
        self._start_step = step

    def finish(self) -> None:
        with self._lock:
            run, self._run = self._run, None
            if run is not None:
                with _leaving_process_alone(self.package):
                    self._close(run)

    def _remember(self, run_id: str) -> None:
        self.run_id = run_id
        if self.on_run_id is not None:
            self.on_run_id(run_id)


def require(package: str) -> None:
    """Raise if a dashboard's package is missing, without importing it."""
    if sys.modules.get(package) is None and importlib.util.find_spec(package) is None:
        target = package if package == "tensorboard" else f'".[{package}]"'
        place = "" if package == "tensorboard" else " in a clone of steady-trainer"
        message = f"The {package} dashboard needs a package that is not installed. Run `pip install {target}`{place}."
        raise ImportError(message, name=package)


def in_background() -> bool:
    return threading.current_thread().name.startswith(THREAD_PREFIX)


def split_tags(tags: str | None) -> list[str]:
    return [tag.strip() for tag in (tags or "").split(",") if tag.strip()]


def safe_name(name: str, forbidden: str = r"[^A-Za-z0-9_.-]", longest: int = 100) -> str:
    """`name` within a vendor's rules. One that had to change gets a checksum, so that two names never merge."""
    safe = re.sub(forbidden, "_", name)
    if safe == name and 0 < len(name.encode()) <= longest:
        return name
    start = safe.encode()[: longest - 9].decode(errors="ignore")
    return f"{start}-{zlib.crc32(name.encode(errors='replace')):08x}"


@contextlib.contextmanager
def _leaving_process_alone(package: str) -> Iterator[None]:
    """Undo what a vendor does to the whole process as it starts or stops."""
    hooks = {name: getattr(sys, name) for name in ("excepthook", "exit")}
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread can set one
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    # From the background this would take back the draws that training has made meanwhile.
    state = None if in_background() else random.getstate()
    try:
        yield
    finally:
        for name, hook in hooks.items():
            if str(getattr(getattr(sys, name), "__module__", "")).startswith(package):
                setattr(sys, name, hook)
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)
        if state is not None:
            random.setstate(state)
