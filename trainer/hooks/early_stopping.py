"""ProbeExit a run that has stopped improving."""

import logging
import math
from typing import TYPE_CHECKING, Any

from trainer.core.duration import parse_duration
from trainer.errors import SettingError
from trainer.hooks.base import BaseHook

if TYPE_CHECKING:
    from trainer.base import BaseTrainer

log = logging.getLogger("trainer")


class EarlyStoppingHook(BaseHook):
    """Stops after `patience` evaluations in a row in which `target_loss` gained no more than `min_delta`.

    Without evaluation data, each epoch's training mean counts as an evaluation. A stopped run stays stopped when it
    is continued, unless `patience`, `epochs`, `max_updates` or `train_for` has been raised.

    Args:
        patience: The evaluations in a row that may pass without a gain.
        min_delta: A gain must be larger than this.
    """

    same_on_all_processes = True

    def __init__(self, patience: int, min_delta: float = 0) -> None:
        if not isinstance(patience, int) or patience < 1 or not min_delta >= 0:
            raise SettingError(
                f"patience must be at least 1 and min_delta at least 0, not {patience!r}, {min_delta!r}."
            )
        self.patience = patience
        self.min_delta = min_delta
        self._start_afresh(None)

    def _start_afresh(self, trainer: "BaseTrainer | None") -> None:
        self._best: float | None = None
        self._without_gain = 0
        self._evaluations_seen = 0
        self._limits_at_stop: list[float] | None = None

    def after_epoch(self, trainer: "BaseTrainer") -> None:
        self.ends_run(trainer)

    def ends_run(self, trainer: "BaseTrainer") -> bool:
        state, limits = trainer.state, [trainer.config.epochs, trainer.config.max_updates or math.inf]
        limits += [float(parse_duration(trainer.config.train_for).amount)] if trainer.config.train_for else []
        if state.evaluations_done != self._evaluations_seen and state.target_value is not None:
            self._evaluations_seen = state.evaluations_done
            gained = trainer._parts.target.improves(state.target_value, self._best, self.min_delta)
            self._best, self._without_gain = (state.target_value, 0) if gained else (self._best, self._without_gain + 1)
        if self._without_gain < self.patience:
            self._limits_at_stop = None
        elif self._limits_at_stop is None:
            self._limits_at_stop = limits
            log.info(
                "Stopping early: no gain in %s for %d evaluations.", trainer._parts.target.name, self._without_gain
            )
        elif any(now > before for now, before in zip(limits, self._limits_at_stop, strict=False)):
            self._without_gain, self._limits_at_stop = 0, None
        return self._limits_at_stop is not None

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self._best,
            "without_gain": self._without_gain,
            "evaluations_seen": self._evaluations_seen,
            "limits_at_stop": self._limits_at_stop,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._without_gain = state["best"], state["without_gain"]
        self._evaluations_seen, self._limits_at_stop = state["evaluations_seen"], state["limits_at_stop"]
