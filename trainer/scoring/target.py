"""Which reported value decides on the best model."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trainer.errors import SettingError, listed, unknown
from trainer.scoring.metric_set import OPTIMIZER_LOSS


@dataclass(frozen=True)
class Target:
    """The measure that picks the best model, and feeds early stopping and plateau schedules."""

    name: str
    mode: str

    def check(self, known: Iterable[str]) -> None:
        if self.name in (known := list(known)):
            return
        if self.name == "loss":
            raise SettingError(
                f"The evaluation gives no 'loss'{f', only {listed(known)}' if known else ''}, so it cannot pick the "
                "best model. Return a loss from it, set target_loss to a value that it gives, or set run_eval=False."
            )
        raise SettingError(f"{unknown('target_loss', self.name, known)} It must be a value that is reported.")

    def value(self, means: Mapping[str, Any], is_required: bool = False) -> float | None:
        """None while the steps give no such loss, as before a discriminator starts.

        That holds for the default, `loss`, only unless it `is_required`.
        """
        if self.name in means:
            return float(means[self.name])
        has_values = any(not name.endswith("_updates") for name in means)
        is_waiting = OPTIMIZER_LOSS.fullmatch(self.name) and "loss" in means
        if not is_waiting and (is_required or (has_values and self.name != "loss")):
            self.check(means)
        return None

    def improves(self, value: float | None, best: float | None, by: float = 0.0) -> bool:
        if value is None or not math.isfinite(value):
            return False
        return best is None or (value > best + by if self.mode == "max" else value < best - by)
