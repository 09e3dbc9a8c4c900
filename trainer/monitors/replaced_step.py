"""An override of `forward` or `compute_loss` takes the place of the job's own step. It may not have been meant to."""

import math
from collections.abc import Callable
from typing import Any

from trainer.core import batches
from trainer.data.window import Window
from trainer.engine.engine import Engine
from trainer.engine.labels import Labels
from trainer.engine.results import scalar_loss
from trainer.engine.steps import Step
from trainer.errors import SettingError
from trainer.hooks.loop import LoopHook

_ROUNDING = 1e-4  # between two ways to write one loss


class ReplacedStep(LoopHook):
    """Refuses overrides that only hand on the default loss, if the step that they replace has another one."""

    def __init__(self, engine: Engine, labels: Labels, replaced: Step) -> None:
        self._engine = engine
        self._run = engine.run
        self._labels = labels
        self._replaced = replaced

    def window_taken(self, window: Window) -> None:
        if not self._run.state.steps_done and self._drops_a_loss(next(iter(window)).raw):
            overrides = " and ".join(sorted(self._run.overridden & {"forward", "compute_loss"}))
            raise SettingError(
                f"The trainer's {overrides} takes the place of the job's own step ({self._replaced.source}), and "
                "super() gives another loss than that step. To look at the step's loss, use a hook's after_loss. To "
                "train on the default loss, take the step out."
            )
        self.is_idle = True

    def _drops_a_loss(self, raw: Any) -> bool:
        """A model's `optimize` cannot be tried without stepping, so it counts as another loss."""
        processes = self._run.processes
        default = self._loss(self._default_loss, raw)
        if processes.any(math.isnan(default)):
            return False
        if not self._replaced.is_manual:
            own = self._loss(lambda batch: self._replaced.train(batch)["loss"], raw)
            if not processes.any(abs(own - default) > _ROUNDING * abs(default)):
                return False
        return not processes.any(self._loss(self._overridden_loss, raw) != default)

    def _default_loss(self, batch: Any) -> Any:
        trainer, defaults, labels = self._run.trainer(), self._run.defaults, self._labels.for_loss(batch)
        return defaults.compute_loss(trainer, defaults.forward(trainer, batch), labels)

    def _overridden_loss(self, batch: Any) -> Any:
        self._run.step.training = True  # an override may act only then
        return self._engine.step.train(batch)["loss"]

    def _loss(self, compute: Callable[[Any], Any], raw: Any) -> float:
        """NaN if there is none. What is wrong with the real step shows when that runs."""
        try:
            with self._engine.trying():
                return float(scalar_loss(compute(self._run.trainer().prepare_input_batch(batches.cloned(raw)))))
        except Exception:
            return math.nan
