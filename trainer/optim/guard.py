"""Deciding whether an optimizer's update is applied."""

import enum
import logging
from typing import NamedTuple

import torch

from trainer.config import TrainerConfig, quick_view
from trainer.core.parts import Stateful
from trainer.errors import NonFiniteError
from trainer.optim.optimization import Optimization
from trainer.parallel.processes import Processes

log = logging.getLogger("trainer")

MOST_IN_A_ROW = 20


class Verdict(enum.Enum):
    """What becomes of one optimizer's gradients."""

    APPLIED = enum.auto()
    NO_LOSS = enum.auto()  # a step gave none, or all weights were 0
    OUT_OF_MEMORY = enum.auto()
    OVERFLOW = enum.auto()  # the scaler backs off, as it does now and then
    NON_FINITE = enum.auto()


class Votes(NamedTuple):
    """What one process adds to the message that settles the verdict."""

    no_loss: bool = False
    dropped: bool = False
    split: bool = False
    may_have_requests: bool = True


_NO_VOTES = Votes()


class Guard(Stateful):
    """Judges gradients, and counts each optimizer's non-finite updates in a row."""

    def __init__(self, optimization: Optimization, config: TrainerConfig, processes: Processes) -> None:
        self._optimization = optimization
        self._config = quick_view(config)
        self._processes = processes
        self._in_a_row = [0] * optimization.count
        # These two ride on the same message as the verdict.
        self.anyone_split = False
        self.anyone_may_have_requests = True  # to stop or to save at the coming boundary

    @property
    def is_on(self) -> bool:
        return self._config.on_nonfinite != "off"

    @property
    def has_failing_streak(self) -> bool:
        return any(self._in_a_row)

    def judge(self, index: int, losses: list[torch.Tensor], step: int, votes: Votes = _NO_VOTES) -> Verdict:
        """All processes come to the same verdict."""
        optimization, is_on = self._optimization, self.is_on
        loss_ok = gradient_ok = True
        if is_on or optimization.scaler is not None:
            loss_ok, gradient_ok = optimization.check(index, losses if is_on else [])
        elif optimization.wants_norms and not optimization.clip_limit(index):
            optimization.measure(index)
        flags = self._processes.sum((not loss_ok, not gradient_ok, *votes))
        bad_loss, bad_gradient, no_loss, dropped, self.anyone_split, self.anyone_may_have_requests = map(bool, flags)
        if dropped:
            return Verdict.OUT_OF_MEMORY
        if not (bad_loss or bad_gradient):
            if no_loss:
                return Verdict.NO_LOSS
            self._in_a_row[index] = 0
            return Verdict.APPLIED
        if not bad_loss and (optimization.can_back_off() or not is_on):
            return Verdict.OVERFLOW
        self._in_a_row[index] += 1
        what = ("loss" if bad_loss else "gradient") + (f" of optimizer {index}" if optimization.count > 1 else "")
        if self._config.on_nonfinite == "raise":
            raise NonFiniteError(
                f"The {what} is non-finite (NaN or infinite) at step {step}, and on_nonfinite='raise'."
            )
        log.warning("Skipped the update at step %d: the %s is non-finite (NaN or infinite).", step, what)
        return Verdict.NON_FINITE

    def raise_if_diverged(self, step: int) -> None:
        if max(self._in_a_row) >= MOST_IN_A_ROW:
            self._in_a_row = [min(count, 1) for count in self._in_a_row]  # a continued run gets a new chance
            raise NonFiniteError(
                f"{MOST_IN_A_ROW} updates in a row were non-finite (NaN or infinite), up to step {step}. None was "
                "applied. Check the data and the loss, or continue from a checkpoint with a lower lr or with grad_clip."
            )

    def state_dict(self) -> list[int]:
        return list(self._in_a_row)

    def load_state_dict(self, state: list[int]) -> None:
        self._in_a_row = list(state)
