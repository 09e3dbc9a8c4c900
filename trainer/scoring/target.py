"""Which reported value decides on the best model."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trainer.errors import SettingError, unknown
from trainer.scoring.metric_set import OPTIMIZER_LOSS


@dataclass(frozen=True)
class Target:
    """The measure that picks the best model, and feeds early stopping and plateau schedules."""

    name: str
    mode: str

    def check(self, known: Iterable[str]) -> None:
        if self.name not in (known := list(known)):
            raise SettingError(f"{unknown('target_loss', self.name, known)} It must be a value that is reported.")

    def value(self, means: Mapping[str, Any]) -> float | None:
        """None while the steps give no such loss, as before a discriminator starts."""
        if self.name not in means:
            waiting = self.name == "loss" or (OPTIMIZER_LOSS.fullmatch(self.name) and "loss" in means)
            if not waiting and any(not name.endswith("_updates") for name in means):
                self.check(means)
            return None
        return float(means[self.name])

    def improves(self, value: float | None, best: float | None, by: float = 0.0) -> bool:
        if value is None or not math.isfinite(value):
            return False
        return best is None or (value > best + by if self.mode == "max" else value < best - by)
