"""Deciding whether an optimizer's update is applied."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from trainer.config import TrainerConfig, quick_view
from trainer.core.parts import Stateful
from trainer.errors import DivergenceError, NonFiniteError
from trainer.optim.optimization import Optimization
from trainer.optim.spikes import SpikeWatch
from trainer.parallel.processes import Processes

MOST_IN_A_ROW = 20


class Verdict(enum.Enum):
    """What becomes of one optimizer's gradients."""

    APPLIED = enum.auto()
    NO_LOSS = enum.auto()  # a step gave none, or all weights were 0
    OUT_OF_MEMORY = enum.auto()
    OVERFLOW = enum.auto()  # the scaler backs off, as it does now and then
    NON_FINITE = enum.auto()
    SPIKE = enum.auto()  # with on_spike="skip"


class Fault(NamedTuple):
    """What was unusual about one optimizer's gradients."""

    kind: str  # of the event
    cause: str
    norm: float
    is_skipped: bool = True
    is_routine: bool = False  # nothing that the user should act on

    def describe(self, first_step: int, last_step: int) -> str:
        place = f"at step {first_step}" + f" to step {last_step}" * (last_step != first_step)
        return f"{'Skipped the update' if self.is_skipped else 'A spike'} {place}: {self.cause}."


class Votes(NamedTuple):
    """What one process adds to the message that settles the verdict."""

    no_loss: bool = False
    dropped: bool = False
    split: bool = False
    may_have_requests: bool = True


_NO_VOTES = Votes()


class Guard(Stateful):
    """Judges gradients, and counts each optimizer's non-finite or spiking updates in a row."""

    def __init__(self, optimization: Optimization, config: TrainerConfig, processes: Processes) -> None:
        self._optimization = optimization
        self._config = quick_view(config)
        self._processes = processes
        self._in_a_row = [0] * optimization.count
        self._last_kind = ""  # of fault that skipped an update
        self.spikes = SpikeWatch(optimization.count)
        self.faults: list[Fault] = []  # the same on all processes. Whoever reports them clears the list.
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
    def failing_streak(self) -> int:
        return max(self._in_a_row)

    @property
    def reads_device(self) -> bool:
        return self.is_on or self._optimization.scaler is not None or self._config.on_spike == "skip"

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
        optimization, is_on, on_spike = self._optimization, self.is_on, self._config.on_spike
        loss_ok, gradient_ok, heard, usual = True, True, math.nan, None
        is_watched = on_spike == "skip" or (is_on and on_spike != "off")  # a warning is not worth a wait of its own
        if is_on or is_watched or optimization.scaler is not None:
            loss_ok, gradient_ok, heard = optimization.check(index, losses if is_on else [], news)
            if is_watched and gradient_ok:
                usual = self.spikes.usual_limit(index, optimization.checked_norm, optimization.gradient_count)
            gradient_ok = gradient_ok or not (is_on or optimization.scaler is not None)
        elif optimization.wants_norms and not optimization.clip_limit(index):
            optimization.measure(index)
        if loss_ok and gradient_ok and heard >= 0:  # reduced gradients are the same everywhere
            flags: Sequence[float] = (0, 0, usual is not None, 0, 0, 0, heard)
        else:
            flags = self._processes.sum((not loss_ok, not gradient_ok, usual is not None, *votes))
        bad_loss, bad_gradient, spike, no_loss, dropped, self.anyone_split, self.anyone_may_have_requests = map(
            bool, flags
        )
        self.saw_bad_loss = bad_loss
        bad_loss = bad_loss and blames_loss
        if dropped:
            return Verdict.OUT_OF_MEMORY
        if bad_loss or bad_gradient:
            return self._judge_non_finite(index, step, bad_loss)
        if no_loss:
            return Verdict.NO_LOSS
        if spike and self._skips_spike(index, usual):
            return Verdict.SPIKE
        if is_watched and math.isfinite(norm := optimization.checked_norm):
            self.spikes.add(index, norm)
        self._in_a_row[index] = 0
        return Verdict.APPLIED

    def _named(self, what: str, index: int) -> str:
        return what + (f" of optimizer {index}" if self._optimization.count > 1 else "")

    def _judge_non_finite(self, index: int, step: int, bad_loss: bool) -> Verdict:
        norm = self._optimization.checked_norm
        if not bad_loss and (self._optimization.can_back_off() or not self.is_on):
            self.faults.append(Fault("nonfinite", "the loss scale was too high", norm, is_routine=True))
            return Verdict.OVERFLOW
        self._in_a_row[index] += 1
        self._last_kind = "nonfinite"
        what = self._named("loss" if bad_loss else "gradient", index)
        self.faults.append(Fault("nonfinite", f"the {what} is non-finite (NaN or infinite)", norm))
        if self._config.on_nonfinite == "raise":
            raise NonFiniteError(
                f"The {what} is non-finite (NaN or infinite) at step {step}, and on_nonfinite='raise'."
            )
        return Verdict.NON_FINITE

    def _skips_spike(self, index: int, usual: float | None) -> bool:
        norm, skips = self._optimization.checked_norm, self._config.on_spike == "skip"
        cause = f"the {self._named('gradient', index)} has a norm of {norm:.3g}"
        cause += f", where the largest recent one was {usual:.3g}" if usual else ", and spikes on another process"
        self.faults.append(Fault("spike", cause, norm, skips))
        if skips:
            self._in_a_row[index] += 1
            self._last_kind = "spike"
        return skips

    def raise_if_diverged(self, step: int) -> None:
        if max(self._in_a_row) < MOST_IN_A_ROW:
            return
        self._in_a_row = [min(count, 1) for count in self._in_a_row]  # a continued run gets a new chance
        if self._last_kind == "spike":
            raise DivergenceError(
                f"{MOST_IN_A_ROW} updates in a row were skipped as spikes, up to step {step}. If the gradients have "
                'grown for good, as after a change of the loss, continue with on_spike="warn".'
            )
        raise NonFiniteError(
            f"{MOST_IN_A_ROW} updates in a row were non-finite (NaN or infinite), up to step {step}. None was "
            "applied. Check the data and the loss, or continue from a checkpoint with a lower lr or with grad_clip."
        )

    def state_dict(self) -> list[int]:
        return list(self._in_a_row)

    def load_state_dict(self, state: list[int]) -> None:
        self._in_a_row = list(state)
