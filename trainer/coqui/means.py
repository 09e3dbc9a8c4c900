"""The running means and the best loss, in the form in which Coqui's scripts read them."""

import math
import numbers
from collections.abc import ItemsView, Mapping
from typing import Any

from trainer.context import RunContext
from trainer.data.window import Window
from trainer.engine.update import Update, UpdateResult
from trainer.hooks.loop import LoopHook
from trainer.run.evaluations import EvaluationRunner
from trainer.run.reporter import Reporter
from trainer.scoring.averages import Averages

_COUNTS = ("skipped_updates", "split_updates")


class KeepAverage:
    """Running means, each under its `name`."""

    def __init__(self) -> None:
        self.avg_values: dict[str, float] = {}
        self.iters: dict[str, int] = {}

    def __getitem__(self, name: str) -> float:
        return self.avg_values[name]

    def items(self) -> ItemsView[str, float]:
        """Each name with its mean."""
        return self.avg_values.items()

    def add_value(self, name: str, init_val: float = 0, init_iter: int = 0) -> None:
        """Start a mean over, at `init_val`, which counts as `init_iter` observations."""
        self.avg_values[name], self.iters[name] = init_val, init_iter

    def update_value(self, name: str, value: float, *, weighted_avg: bool = False) -> None:
        """Add the observation `value`. With `weighted_avg` it has a share of 1%, so that old ones fade."""
        mean, count = self.avg_values.get(name, value), self.iters.get(name, 0) + 1
        self.add_value(name, mean + (value - mean) / (100 if weighted_avg else count), count)

    def add_values(self, name_dict: Mapping[str, float]) -> None:
        """`add_value` for each entry of `name_dict`."""
        for name in name_dict:
            self.add_value(name, name_dict[name])

    def update_values(self, value_dict: Mapping[str, float]) -> None:
        """`update_value` for each entry of `value_dict`."""
        for name in value_dict:
            self.update_value(name, value_dict[name])


def means_in(values: Mapping[str, Any]) -> dict[str, float]:
    """The numbers among the values, under our names."""
    scalars = {name: each for name, each in values.items() if isinstance(each, numbers.Real) or _is_scalar(each)}
    return {name.removeprefix("avg_"): float(value) for name, value in scalars.items()}


def _is_scalar(value: Any) -> bool:
    return getattr(value, "ndim", None) == 0


class _Shown:
    """One pass's `KeepAverage`. What a script adds to it, or changes in it, stays until our own value moves."""

    def __init__(self) -> None:
        self._pass: object = None
        self._averages = KeepAverage()
        self._ours: Mapping[str, Any] = {}

    def adopt(self, averages: KeepAverage) -> None:
        self._averages = averages

    def of(self, this_pass: object, means: Mapping[str, Any], steps: int) -> KeepAverage:
        if this_pass != self._pass:
            self._pass, self._averages, self._ours = this_pass, KeepAverage(), {}
        for name, value in means.items():
            if name not in _COUNTS and value != self._ours.get(name):
                self._averages.add_value(f"avg_{name}", value, steps)
        self._ours = dict(means)
        return self._averages


class Means(LoopHook):
    """Reads them from the run, and sends no message: a script may ask on one process only."""

    def __init__(self, run: RunContext, reporter: Reporter, evaluations: EvaluationRunner) -> None:
        self._state = run.state
        self._step = run.step
        self._reporter = reporter
        self._evaluations = evaluations
        self._train = _Shown()
        self._eval = _Shown()
        self._since_reset: Averages | None = None  # the rest of this epoch, after a script has reset its means
        self.is_idle = True
        self.open_update: Update | None = None  # between two calls of `train_step`

    def window_done(self, window: Window, result: UpdateResult) -> None:
        if self._since_reset is not None:
            self._since_reset.add(result.terms)

    def training_ended(self) -> None:
        self.count_whole_epoch()

    def count_whole_epoch(self) -> None:
        self._since_reset = None
        self.is_idle = True

    def train(self) -> KeepAverage | None:
        """The epoch so far, with the steps of the current update. Between epochs, the last one."""
        state = self._state
        if not state.has_training_left:
            return self._train.of(state.epoch, state.train_means, state.batch_idx)
        averages, update = self._since_reset or self._reporter.averages, self._step.update or self.open_update
        running = {} if state.before_closing else self._reporter.own_means(averages, update.terms if update else [])
        if state.is_recorded and state.history and not running:
            return self._train.of(state.history[-1]["epoch"], state.history[-1]["train"], state.batch_idx or 1)
        if running or state.has_begun:
            return self._train.of(state.epoch, running, state.batch_idx + 1)
        return None

    def evaluation(self) -> KeepAverage | None:
        """The one that is under way, else the last."""
        state, latest = self._state, self._evaluations.latest
        if latest.running is not None:
            return self._eval.of(latest, self._reporter.own_means(latest.running), latest.steps)
        if latest.means is not None:
            return self._eval.of(latest, latest.means, latest.steps)
        earlier = state.eval_means or (state.history[-1]["eval"] if state.history else {})  # of another launch
        return self._eval.of(latest, earlier, 1) if earlier or (state.has_begun and self._evaluations.is_on) else None

    def start_over(self, name: str, averages: KeepAverage | None) -> None:
        """The script has assigned `keep_avg_train` or `keep_avg_eval`. The run's own means stay whole."""
        is_train = name == "keep_avg_train"
        if is_train:
            self._since_reset = Averages()
            self.is_idle = False
        if (self.train() if is_train else self.evaluation()) is not None:  # so that it is part of the present pass
            (self._train if is_train else self._eval).adopt(averages or KeepAverage())

    def best_loss(self, best: Mapping[str, Any] | None) -> dict[str, float | None]:
        """The target's best value, and beside it the training loss of that epoch."""
        value = best["value"] if best else math.inf
        if not self._evaluations.is_on:
            return {"train_loss": value, "eval_loss": None}
        entries = [each for each in self._state.history if best and each["epoch"] == best["epoch"]]
        return {"train_loss": entries[-1]["train"].get("loss", math.inf) if entries else math.inf, "eval_loss": value}
