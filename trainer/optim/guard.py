"""Deciding whether an optimizer's update is applied."""

import enum
import logging
import math
from collections.abc import Sequence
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
        # These ride on the same message as the verdict.
        self.saw_bad_loss = False
        self.anyone_split = False
        self.anyone_may_have_requests = True  # to stop or to save at the coming boundary

    @property
    def is_on(self) -> bool:
        return self._config.on_nonfinite != "off"

    @property
    def has_failing_streak(self) -> bool:
        return any(self._in_a_row)

    @property
    def reads_device(self) -> bool:
        return self.is_on or self._optimization.scaler is not None

    @staticmethod
    def news_of(losses: list[torch.Tensor], votes: Votes, may_be_edited: bool) -> torch.Tensor:
        """One number, whose mean over the processes spares a usual update the verdict's own message.

        It is NaN if that message is needed, else positive if there may be requests, else 0.
        """
        is_unusual = may_be_edited or votes.no_loss or votes.dropped or votes.split
        total = losses[0] if len(losses) == 1 else torch.stack(losses).sum()
        return total * 0 + (math.nan if is_unusual else float(votes.may_have_requests))

    def judge(
        self,
        index: int,
        losses: list[torch.Tensor],
        step: int,
        votes: Votes = _NO_VOTES,
        news: torch.Tensor | None = None,
        blames_loss: bool = True,
    ) -> Verdict:
        """All processes come to the same verdict. Unless it `blames_loss`, the losses are only looked at."""
        optimization, is_on = self._optimization, self.is_on
        loss_ok, gradient_ok, heard = True, True, math.nan
        if is_on or optimization.scaler is not None:
            loss_ok, gradient_ok, heard = optimization.check(index, losses if is_on else [], news)
        elif optimization.wants_norms and not optimization.clip_limit(index):
            optimization.measure(index)
        if loss_ok and gradient_ok and heard >= 0:  # reduced gradients are the same everywhere
            flags: Sequence[float] = (0, 0, 0, 0, 0, heard)
        else:
            flags = self._processes.sum((not loss_ok, not gradient_ok, *votes))
        bad_loss, bad_gradient, no_loss, dropped, self.anyone_split, self.anyone_may_have_requests = map(bool, flags)
        self.saw_bad_loss = bad_loss
        bad_loss = bad_loss and blames_loss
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
