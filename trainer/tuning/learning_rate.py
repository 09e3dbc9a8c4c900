"""The learning-rate range test."""

import math
import os
import statistics
from dataclasses import dataclass
from typing import Any

from trainer.errors import SettingError
from trainer.parts import Parts
from trainer.tuning.trial import Trial, open_trial

_SMOOTHING = 0.8


@dataclass(frozen=True)
class RangeTest:
    """What `find_lr` returns.

    Args:
        suggestion: A rate to train with.
        lrs: The rate of each update.
        losses: The smoothed loss of each.
    """

    suggestion: float
    lrs: list[float]
    losses: list[float]

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """The curve as a matplotlib figure, which is also written to `path` if one is given."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError('Plotting needs the "plot" extra: pip install matplotlib') from error
        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel="loss")
        axes.plot(self.lrs, self.losses)
        axes.axvline(self.suggestion, color="tab:red", linestyle="--", label=f"suggestion: {self.suggestion:.2g}")
        axes.legend()
        if path is not None:
            figure.savefig(path)
        return figure


def find_lr(parts: Parts, start_lr: float, end_lr: float, num_updates: int) -> RangeTest:
    with parts.launch.messages.attached(), open_trial(parts) as trial:
        result = _range_test(trial, start_lr, end_lr, num_updates)
    return parts.run.processes.broadcast(result)


def _range_test(trial: Trial, start_lr: float, end_lr: float, num_updates: int) -> RangeTest:
    """Suggests a tenth of the highest rate at which the loss was, within its noise, at its lowest."""
    if not 0 < start_lr < end_lr or num_updates < 5:
        raise SettingError("find_lr needs 0 < start_lr < end_lr, and at least 5 updates.")
    # Groups keep the ratios between their rates.
    groups = [group for optimizer in trial.engine.optimization.optimizers for group in optimizer.param_groups]
    rates = [float(group.get("initial_lr", group["lr"])) for group in groups]
    ratios = [rate / max(rates) if max(rates) else 1.0 for rate in rates]
    lrs: list[float] = []
    losses: list[float] = []
    early: list[float] = []  # unsmoothed, at rates so low that only the batches make them differ
    updates, average, settled = trial.updates(num_updates), 0.0, max(2, num_updates // 7)
    for place in range(num_updates):
        lr = start_lr * (end_lr / start_lr) ** (place / (num_updates - 1))
        for group, ratio in zip(groups, ratios, strict=True):
            group["lr"] = lr * ratio
        applied, loss = next(updates)
        if not math.isfinite(loss):
            if applied:
                break
            continue
        average = _SMOOTHING * average + (1 - _SMOOTHING) * loss
        lrs.append(lr)
        losses.append(average / (1 - _SMOOTHING ** len(lrs)))
        if len(early) < settled:
            early.append(loss)
        elif losses[-1] > (start := statistics.fmean(early)) + 3 * (abs(start) + statistics.stdev(early)):
            break
    if len(lrs) <= settled:
        raise ValueError(f"The loss was missing or non-finite in the first updates, from lr {start_lr:g} on.")
    low = _low_level(early, min(losses[settled - 1 :]))
    rate = max(lr for lr, loss in zip(lrs, losses, strict=True) if loss <= low)
    return RangeTest(max(start_lr, rate / 10), lrs, losses)


def _low_level(early: list[float], lowest: float) -> float:
    """The smoothed loss up to which a rate counts as one of the best."""
    start = statistics.fmean(early)
    noise = statistics.stdev(early) * math.sqrt((1 - _SMOOTHING) / (1 + _SMOOTHING))
    # On a flat curve, as a trained model has, the lowest point is chance. Noise shrinks as the loss falls.
    return lowest + 3 * noise * (lowest / start if 0 <= lowest < start else 1)
