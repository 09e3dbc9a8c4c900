"""Hands records to dashboards in the background, so that one that is slow or down never holds up training."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from trainer.core import storage
from trainer.logging import images, media
from trainer.logging.base_dash_logger import BaseDashboardLogger, VendorLogger
from trainer.logging.dashboard_queue import STATS, Call, DashboardQueue, Preparation, ask_all, brief, overrides
from trainer.logging.tensorboard_logger import TensorboardLogger

log = logging.getLogger("trainer")


class _IdleWriter:
    """Takes any call of a `SummaryWriter`."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments, **keywords: None


class AsyncDashboards(BaseDashboardLogger):
    """Sends each record to several dashboards. It copies what it is given, returns at once and never raises."""

    def __init__(self, loggers: Iterable[BaseDashboardLogger] = (), public: BaseDashboardLogger | None = None) -> None:
        self.loggers = list(loggers)
        self._channels = [DashboardQueue(logger) for logger in self.loggers]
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

    @property
    def writer(self) -> Any:
        """TensorBoard's. Where no dashboard is open, as in a dry run or off the main process, one that does nothing."""
        writers = (each.writer for each in self.loggers if isinstance(each, TensorboardLogger))
        if (writer := next(writers, None)) is None and self._wanting("add_scalar"):
            raise AttributeError("Only TensorBoard has a writer. Use trainer.log_images, or the methods of any logger.")
        return writer or _IdleWriter()

    @contextlib.contextmanager
    def _forgiving(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (what, type(error)) not in self._complaints:
                self._complaints.add((what, type(error)))
                log.warning("%s is left out of the dashboards (%s).", what, brief(error))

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
                if stats_method and overrides(channel.logger, stats_method):
                    channel.put(Call(stats_method, (int(step), dict(numbers))))
                elif isinstance(channel.logger, VendorLogger) or overrides(channel.logger, "add_scalars"):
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
            whole = [name for name in (f"{scope}_{kind}s", f"add_{kind}s") if scope and hasattr(AsyncDashboards, name)]
            whole = [name for name in whole if overrides(channel.logger, name)]
            if not whole and not overrides(channel.logger, f"add_{kind}"):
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

    def add_picture(self, title: str, picture: media.Picture, step: int) -> None:
        for channel in self._wanting("add_figure"):
            with self._forgiving(title):
                is_ours = str(getattr(channel.logger.add_figure, "__module__", "")).startswith("trainer.logging.")
                figure = picture if is_ours else images.as_figure(picture)
                channel.put(Call("add_figure", (title, figure, int(step)), media.size(figure)))

    def add_audio(self, title: str, audio: Any, step: int, sample_rate: int) -> None:
        self._media("audio", None, {title: audio}, step, sample_rate)

    def add_audios(self, scope_name: str, audios: Mapping[str, Any], step: int, sample_rate: int) -> None:
        self._media("audio", scope_name, audios, step, sample_rate)

    def _wanting(self, method: str) -> list[DashboardQueue]:
        return [channel for channel in self._channels if overrides(channel.logger, method)]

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

    def add_checkpoint(self, path: str, step: int, prepare: Preparation) -> None:
        """`prepare` gives the file to send for it, in the background."""
        with self._forgiving("A checkpoint"):
            for channel in self._wanting("add_artifact"):
                channel.put(Call("add_artifact", (path, "checkpoint", "model", [f"step-{step}"]), prepare=prepare))

    def model_weights(self, model: torch.nn.Module, step: int) -> None:
        with self._forgiving("The weight statistics"):
            spreads = functools.cache(lambda: media.spreads(model))
            for channel in self._channels:
                if overrides(channel.logger, "model_weights"):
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
            ask_all(self._channels, "flush", timeout)

    def finish(self, timeout: float = 30.0) -> None:
        """Send what is left and close each run. A later record opens the same run again."""
        with self._forgiving("The run's end"):
            ask_all(self._channels, "finish", timeout)
