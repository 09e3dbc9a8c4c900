"""Deciding whether an optimizer's update is applied."""

import enum
import math
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from trainer.config import TrainerConfig
from trainer.core.buffers import BufferSnapshot
from trainer.core.table import Stateful
from trainer.errors import DivergenceError, NonFiniteError
from trainer.optim.optimization import Check, Optimization
from trainer.parallel.processes import Processes

_UPDATES_BEFORE = 64
_UPDATES_COMPARED = 1000
_FACTOR = 10
_MARGIN = 0.95
_GROWTH = 2  # of the limit, with each further spike in a row


class _Norms:
    """One optimizer's applied norms. Only those that no later one has exceeded can still be the largest."""

    __slots__ = ("count", "peaks", "tensors", "was_clipped")

    def __init__(self, count: int = 0, tensors: int = 0, peaks: Any = (), was_clipped: bool = False) -> None:
        self.count = count
        self.tensors = tensors  # the most that have had a gradient
        self.peaks: deque[tuple[int, float]] = deque(peaks)  # a count and its norm, falling
        self.was_clipped = was_clipped  # the last update, as a spike


class SpikeWatch(Stateful):
    """A spike is an unclipped norm above 10 times the largest of the last 1,000 applied ones, after 64 updates."""

    def __init__(self, optimizers: int) -> None:
        self._norms = [_Norms() for _ in range(optimizers)]

    def usual_limit(self, index: int, norm: float, tensors: int) -> float | None:
        """For a spike, the largest recent norm. Thawed layers make the earlier norms meaningless."""
        own = self._norms[index]
        if tensors > own.tensors:
            own = self._norms[index] = _Norms(tensors=tensors)
        if own.count >= _UPDATES_BEFORE and norm > _FACTOR * (largest := own.peaks[0][1]) > 0:
            return largest
        return None

    def safe_norm(self, index: int) -> float:
        """Below it there is no spike, however the norm is rounded."""
        own = self._norms[index]
        return _MARGIN * _FACTOR * own.peaks[0][1] if own.count >= _UPDATES_BEFORE else math.inf

    def add_clipped(self, index: int, limit: float) -> None:
        """A lone spike leaves the limit as it is. Spikes in a row raise it, until a lasting rise is no spike."""
        own = self._norms[index]
        self.add(index, limit * _GROWTH if own.was_clipped else 0.0)
        own.was_clipped = True

    def add(self, index: int, norm: float) -> None:
        own = self._norms[index]
        own.was_clipped = False
        peaks = own.peaks
        own.count += 1
        while peaks and peaks[-1][1] <= norm:
            peaks.pop()
        peaks.append((own.count, norm))
        if peaks[0][0] <= own.count - _UPDATES_COMPARED:
            peaks.popleft()

    def state_dict(self) -> list[dict[str, Any]]:
        return [
            {"count": each.count, "tensors": each.tensors, "peaks": list(each.peaks), "was_clipped": each.was_clipped}
            for each in self._norms
        ]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        self._norms = [_Norms(**each) for each in state]


MOST_IN_A_ROW = 20
_STRETCH = 80  # updates, among which that many non-finite ones end the run too


class UpdateStatus(enum.Enum):
    """What becomes of one optimizer's gradients."""

    APPLIED = enum.auto()
    NO_LOSS = enum.auto()  # no step gave one, or all weights were 0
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


class RankFlags(NamedTuple):
    """What one process adds to the message that settles the status."""

    with_loss: float = 1.0  # the weight of the batches whose step gave this optimizer a loss
    without_loss: float = 0.0
    dropped: bool = False
    split: bool = False
    may_have_requests: bool = True


class _Findings(NamedTuple):
    """What this process has read from the device."""

    bad_loss: bool = False
    bad_buffer: bool = False
    bad_gradient: bool = False
    status_flag: float = math.nan


_USUAL_FLAGS = RankFlags()
_ALL_FINITE = _Findings()


class RecentFailures(Stateful):
    """For each optimizer, how many updates ago its recent non-finite ones were."""

    def __init__(self, optimizers: int) -> None:
        self._ages: list[list[int]] = [[] for _ in range(optimizers)]

    @property
    def most(self) -> int:
        return max(map(len, self._ages))

    def add(self, index: int, has_failed: bool) -> None:
        if has_failed or self._ages[index]:
            self._ages[index] = [age + 1 for age in self._ages[index] if age + 1 < _STRETCH] + [0] * has_failed

    def reset(self) -> None:
        self._ages = [[] for _ in self._ages]

    def state_dict(self) -> list[list[int]]:
        return self._ages

    def load_state_dict(self, state: list[list[int]]) -> None:
        self._ages = list(state)


class Guard(Stateful):
    """Judges gradients, and counts each optimizer's non-finite or spiking updates in a row."""

    def __init__(self, optimization: Optimization, config: TrainerConfig, processes: Processes) -> None:
        self._optimization = optimization
        self._config = config
        self.processes = processes
        self._in_a_row = [0] * optimization.count
        self._last_kind = ""  # of fault that skipped an update
        self.spikes = SpikeWatch(optimization.count)
        self.failures = RecentFailures(optimization.count)
        self.faults: list[Fault] = []  # the same on all processes. Whoever reports them clears the list.
        self._queued: Check | None = None
        self.has_let_step_pass = False  # that was queued with the verdict which was read last
        # These ride on the same message as the status.
        self.saw_bad_loss = False  # or a bad buffer
        self.anyone_split = False
        self.anyone_may_have_requests = True  # to stop or to save at the coming boundary

    @property
    def is_on(self) -> bool:
        return self._config.on_nonfinite != "off"

    @property
    def failing_streak(self) -> int:
        return max(self._in_a_row)

    @staticmethod
    def status_flag(scalars: list[torch.Tensor], flags: RankFlags, may_be_edited: bool) -> torch.Tensor:
        """One number, whose mean over the processes spares a usual update the status's own message.

        It is NaN if that message is needed, else positive if there may be requests, else 0. The `scalars`
        are those that must be finite.
        """
        is_unusual = may_be_edited or flags.without_loss or flags.dropped or flags.split
        total = scalars[0] if len(scalars) == 1 else torch.stack(scalars).sum()
        return total * 0 + (math.nan if is_unusual else float(flags.may_have_requests))

    def queue(self, index: int, losses: list[torch.Tensor], buffers: BufferSnapshot) -> torch.Tensor:
        """Ahead of `judge`, without a wait: a tensor that is true unless the update is sure to be a usual one."""
        values, norms = self._optimization.queue_check(index, [*losses, *buffers.peaks()])
        most = math.inf if self._config.on_spike == "off" else self.spikes.safe_norm(index)
        is_unusual: torch.Tensor = ~(values.isfinite().all() & (torch.linalg.vector_norm(values[:norms]) < most))
        self._queued = Check(torch.cat([values, is_unusual[None].to(values.dtype)]), norms)
        return is_unusual

    def judge(
        self,
        index: int,
        losses: list[torch.Tensor],
        buffers: BufferSnapshot | None,
        step: int,
        flags: RankFlags = _USUAL_FLAGS,
        status_flag: torch.Tensor | None = None,
        blames_loss: bool = True,
    ) -> UpdateStatus:
        """All processes come to the same status. Unless it `blames_loss`, the losses are only looked at."""
        optimization, is_on, on_spike = self._optimization, self.is_on, self._config.on_spike
        optimization.spike_limit = 0.0
        self.has_let_step_pass = False
        found, usual = _ALL_FINITE, None
        is_watched = on_spike == "skip" or (is_on and on_spike != "off")  # the others are not worth a wait of their own
        if is_on or is_watched or optimization.scaler is not None:
            found = self._read(index, losses if is_on else [], buffers if is_on else None, status_flag)
            if is_watched and not found.bad_gradient:
                usual = self.spikes.usual_limit(index, optimization.checked_norm, optimization.gradient_count)
        elif optimization.wants_norms and not optimization.clip_limit(index):
            optimization.measure(index)
        bad_gradient = found.bad_gradient and (is_on or optimization.scaler is not None)
        own = (found.bad_loss, found.bad_buffer, bad_gradient)
        if not any(own) and found.status_flag >= 0:  # reduced gradients are the same everywhere
            sums: Sequence[float] = (*own, usual is not None, *RankFlags(may_have_requests=found.status_flag > 0))
        else:
            sums = self.processes.sum((*own, usual is not None, *flags))
        bad_loss, bad_buffer, bad_gradient, spike = map(bool, sums[:4])
        with_loss, without_loss, dropped, split, may_have_requests = sums[4:]
        self.anyone_split = bool(split)
        self.anyone_may_have_requests = bool(may_have_requests)
        self.saw_bad_loss = bad_loss or bad_buffer
        if dropped:
            return UpdateStatus.OUT_OF_MEMORY
        if bad_loss and blames_loss:
            return self._judge_non_finite(index, step, "loss")
        if bad_gradient or bad_buffer:
            return self._judge_non_finite(index, step, "value of a buffer" if bad_buffer else "gradient")
        if not with_loss:
            return UpdateStatus.NO_LOSS
        if without_loss:
            optimization.scale_own_gradients(index, (with_loss + without_loss) / with_loss)
        if spike and self._skips_spike(index, usual):
            return UpdateStatus.SPIKE
        if usual and on_spike == "clip":
            optimization.spike_limit = usual
            self.spikes.add_clipped(index, usual)
        elif is_watched and math.isfinite(norm := optimization.checked_norm):
            self.spikes.add(index, norm)
        self._in_a_row[index] = 0
        self.failures.add(index, has_failed=False)
        return UpdateStatus.APPLIED

    def _read(
        self, index: int, losses: list[torch.Tensor], buffers: BufferSnapshot | None, status_flag: torch.Tensor | None
    ) -> _Findings:
        """One read from the device, unless a buffer holds a NaN or plus infinity."""
        check, self._queued = self._queued, None
        was_queued = check is not None
        if check is None:
            peaks = [] if buffers is None else buffers.peaks()
            scalars = [*losses, *peaks, *([] if status_flag is None else [status_flag])]
            check = self._optimization.queue_check(index, scalars)
        is_finite, numbers = self._optimization.read_check(index, check)
        self.has_let_step_pass = was_queued and not numbers.pop()
        heard = math.nan if status_flag is None else numbers.pop()
        bad_buffer = buffers is not None and not math.isfinite(sum(numbers[len(losses) :])) and buffers.has_gone_bad()
        return _Findings(not math.isfinite(sum(numbers[: len(losses)])), bad_buffer, not is_finite, heard)

    def forget_queued(self) -> None:
        self._queued = None

    def _named(self, what: str, index: int) -> str:
        return what + (f" of optimizer {index}" if self._optimization.count > 1 else "")

    def _judge_non_finite(self, index: int, step: int, culprit: str) -> UpdateStatus:
        norm = self._optimization.checked_norm
        if culprit == "gradient" and (self._optimization.can_back_off() or not self.is_on):
            self.faults.append(Fault("nonfinite", "the loss scale was too high", norm, is_routine=True))
            return UpdateStatus.OVERFLOW
        self._in_a_row[index] += 1
        self.failures.add(index, has_failed=True)
        self._last_kind = "nonfinite"
        what = self._named(culprit, index)
        self.faults.append(Fault("nonfinite", f"the {what} is non-finite (NaN or infinite)", norm))
        if self._config.on_nonfinite == "raise":
            raise NonFiniteError(
                f"The {what} is non-finite (NaN or infinite) at step {step}, and on_nonfinite='raise'."
            )
        return UpdateStatus.NON_FINITE

    def _skips_spike(self, index: int, usual: float | None) -> bool:
        norm, skips = self._optimization.checked_norm, self._config.on_spike == "skip"
        cause = f"the {self._named('gradient', index)} has a norm of {norm:.3g}"
        cause += f", where the largest recent one was {usual:.3g}" if usual else ", and spikes on another process"
        cause += ". It is clipped to that" if usual and self._config.on_spike == "clip" else ""
        self.faults.append(Fault("spike", cause, norm, skips))
        if skips:
            self._in_a_row[index] += 1
            self._last_kind = "spike"
        return skips

    def raise_if_diverged(self, step: int) -> None:
        is_streak = self.failing_streak >= MOST_IN_A_ROW
        if not is_streak and self.failures.most < MOST_IN_A_ROW:
            return
        self._in_a_row = [min(count, 1) for count in self._in_a_row]  # a continued run gets a new chance
        self.failures.reset()
        if self._last_kind == "spike":
            raise DivergenceError(
                f"{MOST_IN_A_ROW} updates in a row were skipped as spikes, up to step {step}. If the gradients have "
                'grown for good, as after a change of the loss, continue with on_spike="clip".'
            )
        raise NonFiniteError(
            f"{MOST_IN_A_ROW} {'updates in a row' if is_streak else f'of the last {_STRETCH} updates'} were non-finite "
            f"(NaN or infinite), up to step {step}. None of them was applied. Check the data and the loss, or continue "
            "from a checkpoint with a lower lr or with grad_clip."
        )

    def state_dict(self) -> list[int]:
        return list(self._in_a_row)

    def load_state_dict(self, state: list[int]) -> None:
        self._in_a_row = list(state)
