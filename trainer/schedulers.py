"""Learning-rate schedules that torch lacks. Each is a function of the step, so it can be set to any length."""

import bisect
import math
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

__all__ = ["NoamLR", "StepwiseGradualLR", "WarmupConstant", "WarmupCosine", "WarmupLinear", "WarmupStableDecay"]


class NoamLR(LRScheduler):
    """Rises linearly to the optimizer's rate, then falls with the inverse square root of the step.

    Args:
        optimizer: Its rate is the peak.
        warmup_steps: The step of the peak.
        last_epoch: As for torch's schedulers.
    """

    def __init__(self, optimizer: Optimizer, warmup_steps: float = 0.1, last_epoch: int = -1) -> None:
        if warmup_steps <= 0:
            raise ValueError(f"warmup_steps must be above 0, not {warmup_steps}.")
        self.warmup_steps = float(warmup_steps)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Any]:
        progress = (self.last_epoch + 1) / self.warmup_steps
        return [rate * min(progress, progress**-0.5) for rate in self.base_lrs]


class StepwiseGradualLR(LRScheduler):
    """Sets the rate from `[first step, rate]` pairs. Before the first pair, the optimizer's own rate holds.

    Args:
        optimizer: All of its groups get the same rate.
        gradual_learning_rates: The pairs.
        last_epoch: As for torch's schedulers.
    """

    def __init__(
        self, optimizer: Optimizer, gradual_learning_rates: Sequence[Sequence[float]], last_epoch: int = -1
    ) -> None:
        pairs = sorted(tuple(pair) for pair in gradual_learning_rates)
        self.step_thresholds = tuple(step for step, _ in pairs)
        self.learning_rates = tuple(rate for _, rate in pairs)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Any]:
        reached = bisect.bisect_right(self.step_thresholds, self.last_epoch)
        return [self.learning_rates[reached - 1] if reached else rate for rate in self.base_lrs]


class WarmupLinear(LRScheduler):
    """Rises from 0, then falls in a straight line. By name, it advances per update.

    Args:
        optimizer: Its rate is the peak.
        total_steps: The updates in the run. By name, the trainer fills it in.
        warmup_steps: The updates that it rises for, or their share of the run if below 1.
        min_lr_ratio: The last rate, as a share of the peak.
        last_epoch: As for torch's schedulers.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        warmup_steps: float = 0,
        min_lr_ratio: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        if warmup_steps < 0 or total_steps < 0 or not 0 <= min_lr_ratio <= 1:
            raise ValueError("warmup_steps and total_steps must not be negative, and min_lr_ratio must be in [0, 1].")
        self.total_steps = total_steps
        self.warmup_steps = round(warmup_steps * total_steps if warmup_steps < 1 else warmup_steps)
        self.min_lr_ratio = min_lr_ratio
        super().__init__(optimizer, last_epoch)

    def decay(self, progress: float) -> float:
        """The share of the peak that is left at `progress`, which goes from 0 to 1 after the warm-up."""
        return 1 - progress

    def get_lr(self) -> list[Any]:
        if self.last_epoch < self.warmup_steps:
            factor = self.last_epoch / self.warmup_steps
        else:
            progress = (self.last_epoch - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps)
            factor = self.min_lr_ratio + (1 - self.min_lr_ratio) * self.decay(min(progress, 1.0))
        return [rate * factor for rate in self.base_lrs]


class WarmupCosine(WarmupLinear):
    """The same warm-up, followed by half a cosine wave."""

    def decay(self, progress: float) -> float:
        return 0.5 * (1 + math.cos(math.pi * progress))


class WarmupConstant(WarmupLinear):
    """The same warm-up, after which the rate stays.

    Args:
        optimizer: Its rate is the one that stays.
        warmup_steps: The updates that it rises for, or their share of the run if below 1.
        total_steps: Matters only for a warm-up that is a share.
        last_epoch: As for torch's schedulers.
    """

    def __init__(
        self, optimizer: Optimizer, warmup_steps: float = 0, total_steps: int = 0, last_epoch: int = -1
    ) -> None:
        if 0 < warmup_steps < 1 and not total_steps:
            raise ValueError("A warm-up that is a share of the run needs total_steps.")
        super().__init__(optimizer, total_steps, warmup_steps, last_epoch=last_epoch)

    def decay(self, progress: float) -> float:
        return 1.0


class WarmupStableDecay(WarmupLinear):
    """The same warm-up, a constant rate, and a straight fall at the end.

    Args:
        optimizer: Its rate is the constant one.
        total_steps: The updates in the run. By name, the trainer fills it in.
        warmup_steps: The updates that it rises for, or their share of the run if below 1.
        decay_steps: The updates that it falls for, or their share of the run if below 1.
        min_lr_ratio: The last rate, as a share of the constant one.
        last_epoch: As for torch's schedulers.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        warmup_steps: float = 0,
        decay_steps: float = 0.1,
        min_lr_ratio: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        if decay_steps < 0:
            raise ValueError(f"decay_steps must not be negative, not {decay_steps}.")
        self.decay_steps = decay_steps
        super().__init__(optimizer, total_steps, warmup_steps, min_lr_ratio, last_epoch)

    def decay(self, progress: float) -> float:
        steps = round(self.decay_steps * self.total_steps if self.decay_steps < 1 else self.decay_steps)
        steps = min(steps, self.total_steps - self.warmup_steps)
        return min(1.0, max(0, self.total_steps - self.last_epoch) / steps) if steps > 0 else 1.0
