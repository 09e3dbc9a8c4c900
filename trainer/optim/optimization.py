"""The optimizers with their schedules, clipping and precision."""

import contextlib
import functools
import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from trainer.config import TrainerConfig, autocast_precision
from trainer.core import torch_internals
from trainer.core.methods import weakly
from trainer.core.one_or_many import OneOrMany
from trainer.core.weights import by_kind, is_sharded, kind_of
from trainer.errors import SettingError
from trainer.optim import master_weights, timm
from trainer.optim.schedules import Schedule
from trainer.optim.several import ReachedParameters, SharedGradients

_NOTHING = contextlib.nullcontext()
_ROUNDING = 1e-4  # by which the norm of a clipped gradient may seem to exceed the limit


class Check(NamedTuple):
    """Numbers on the device: some norms that make up the gradient's, and then the scalars that were asked for."""

    values: torch.Tensor
    norms: int


class Optimization:
    """The optimizers, by index, with their schedules and the one loss scaler that they share."""

    def __init__(
        self, optimizers: OneOrMany, schedules: list[Schedule], config: TrainerConfig, device: torch.device
    ) -> None:
        self.optimizers = optimizers
        self.schedules = schedules
        self.count = len(optimizers)
        self.each = list(optimizers)  # a plain list is quicker to index
        self._config = config
        self.device = device
        self.dtype = {"fp16": torch.float16, "bf16": torch.bfloat16, None: None}[autocast_precision(config)]
        self._steps_copies = [config.master_weights and master_weights.can_step_copies(each) for each in optimizers]
        scaled = config.use_grad_scaler or self.dtype is torch.float16
        self.scaler = torch.amp.GradScaler(device.type) if scaled else None
        self._scaler_has_news = False
        if scaled:
            _refuse_half_weights(self.all_parameters(), device)
        if isinstance(config.grad_clip, list) and len(config.grad_clip) not in (0, 1, self.count):
            raise SettingError(f"grad_clip has {len(config.grad_clip)} values, for {self.count} optimizer(s).")
        self.norms: dict[int, torch.Tensor | float] = {}  # of each optimizer's last measured gradient, unclipped
        self.spike_limit = 0.0  # to which the gradient that was judged last is clipped, if it is a spike
        self.checked_norm = 0.0  # as the last check read it
        self.gradient_count = 0  # at that check
        self.wants_norms = False  # measure them even if no check or clipping does
        self.shared_gradients = SharedGradients(weakly(self.parameters), self.count)
        self.stepped_in_epoch = [False] * self.count
        self.applies_layer_decay = True
        self.holds_schedules = False  # in trial updates, which are no part of the run that the schedules count
        self.reached = ReachedParameters()
        self._zero_directly = [type(each).zero_grad is Optimizer.zero_grad for each in optimizers]

    def parameters(self, index: int) -> list[torch.Tensor]:
        groups = self.each[index].param_groups
        parameters: list[torch.Tensor] = groups[0]["params"]
        return parameters if len(groups) == 1 else [each for group in groups for each in group["params"]]

    def all_parameters(self) -> list[torch.Tensor]:
        if self.count == 1:
            return self.parameters(0)
        joined = list(itertools.chain.from_iterable(map(self.parameters, range(self.count))))
        return list(dict(zip(map(id, joined), joined, strict=True)).values())

    def gradients(self, index: int) -> list[torch.Tensor]:
        return [gradient for each in self.parameters(index) if (gradient := each.grad) is not None]

    def with_master_weights(self, index: int) -> list[torch.Tensor]:
        """The parameters that get a float32 copy at their first update."""
        if not self._steps_copies[index]:
            return []
        return [each for each in self.parameters(index) if each.dtype is torch.bfloat16]

    @property
    def has_master_weights(self) -> bool:
        return any(each.requires_grad for index in range(self.count) for each in self.with_master_weights(index))

    @property
    def has_half_precision(self) -> bool:
        """In its steps, or in any of its parameters."""
        return self.dtype is not None or any(each.itemsize < 4 for each in self.all_parameters())

    def have_parameters_in_common(self) -> bool:
        return len(self.all_parameters()) < sum(len(self.parameters(index)) for index in range(self.count))

    def rates(self, unscheduled: bool = False) -> list[float]:
        groups = [each.param_groups[0] for each in self.each]
        return [float((unscheduled and group.get("initial_lr")) or group.get("lr") or 0.0) for group in groups]

    def autocast(self, cache: bool = True) -> contextlib.AbstractContextManager[Any]:
        if self.dtype is None:
            return _NOTHING
        return torch.autocast(self.device.type, self.dtype, cache_enabled=cache)

    def without_autocast(self) -> contextlib.AbstractContextManager[Any]:
        return _NOTHING if self.dtype is None else torch.autocast(self.device.type, enabled=False)

    def unscale(self, holder: Any) -> None:
        """Unscale the gradients of anything with `param_groups`. The scaler tells holders apart by identity."""
        if self.scaler is not None and any(p.grad is not None for g in holder.param_groups for p in g["params"]):
            self.scaler.scale(torch.ones((), device=self.device.type))  # it has no scale before its first loss
            self.scaler.unscale_(holder)
            self._scaler_has_news = True

    def update_scale(self, keep: bool) -> None:
        """Once per update, however many optimizers share the scaler.

        `keep` is for a fault that is not the scale's: halving it for each bad sample would end at zero.
        """
        if self.scaler is not None and self._scaler_has_news:
            self.scaler.update(self.scaler.get_scale() if keep else None)
            self._scaler_has_news = False

    def can_back_off(self) -> bool:
        """Whether an overflow may be the scale's fault."""
        return self.scaler is not None and self.scaler.get_scale() > 1

    def clip_limit(self, index: int) -> float:
        limit = self._config.grad_clip
        if isinstance(limit, list):
            limit = limit[min(index, len(limit) - 1)] if limit else 0.0
        return limit if limit and limit > 0 else 0.0

    def _norm(self, index: int) -> torch.Tensor:
        """The gradient's norm, on the device, computed as `clip_grad_norm_` does."""
        gradients = [each.coalesce().values() if each.is_sparse else each for each in self.gradients(index)]
        norm = torch.nn.utils.get_total_norm(gradients)
        return norm.full_tensor() if is_sharded(norm) else norm  # type: ignore[attr-defined]

    def measure(self, index: int) -> torch.Tensor:
        self.norms[index] = norm = self._norm(index)
        return norm

    def queue_check(self, index: int, scalars: list[torch.Tensor]) -> Check:
        """Have the device compute what `read_check` reads."""
        gradients = self.gradients(index)
        self.gradient_count = len(gradients)
        if not gradients:
            norms = []
        elif self.clip_limit(index) or type(gradients[0]) is not torch.Tensor:
            norms = [self.measure(index)]
        else:
            try:
                norms = [norm for alike in by_kind(gradients) for norm in torch_internals.norm_of_each(alike)]
            except NotImplementedError:  # sparse
                norms = [self.measure(index)]
        return Check(_stacked(norms + scalars), len(norms))

    def read_check(self, index: int, check: Check) -> tuple[bool, list[float]]:
        """Whether the gradients are finite, and the values of the scalars, in one read from the device."""
        numbers = check.values.tolist()
        self.checked_norm = norm = math.hypot(*numbers[: check.norms])
        if numbers and not self.clip_limit(index):
            self.norms[index] = norm
        # The norm can overflow although every element is finite.
        finite = math.isfinite(norm) or (math.isinf(norm) and all(map(_is_finite, self.gradients(index))))
        return finite, numbers[check.norms :]

    def stepping(self, index: int) -> contextlib.AbstractContextManager[None]:
        """A block in which the optimizer's `step` goes through its master weights, and has its layer decay."""
        optimizer = self.each[index]
        through_copies = master_weights.stepping_copies(optimizer) if self.with_master_weights(index) else _NOTHING
        if self.applies_layer_decay and timm.SCALE in optimizer.param_groups[0] and isinstance(optimizer, Optimizer):
            return timm.with_layer_decay(optimizer, through_copies)
        return through_copies

    def group_rates(self, index: int) -> list[float]:
        """Those that the optimizer's next step will use."""
        groups = self.each[index].param_groups
        factors = timm.missing_scales(groups) if self.applies_layer_decay else [1.0] * len(groups)
        return [float(group.get("lr") or 0.0) * factor for group, factor in zip(groups, factors, strict=True)]

    @property
    def can_step_on_condition(self) -> bool:
        """Fused SGD cannot: a first step that it leaves out would still start its momentum."""
        optimizer = self.each[0]
        is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        is_plain = self.count == 1 and self.scaler is None
        return is_plain and is_adam and all(group["fused"] for group in optimizer.param_groups)

    def step_unless(self, index: int, is_held_back: torch.Tensor) -> None:
        """Queue the clipping and the step, which the device leaves out on that condition. The gradients stay."""
        optimizer = self.each[index]
        if limit := self.clip_limit(index):
            norm = torch.as_tensor(self.norms[index]).masked_fill(is_held_back, 0)
            torch.nn.utils.clip_grads_with_norm_(self.parameters(index), limit, norm)
        optimizer.found_inf = is_held_back.float()  # as a `GradScaler` tells it
        try:
            with self.stepping(index):
                optimizer.step()
        finally:
            del optimizer.found_inf

    def clip(self, index: int, norm_is_fresh: bool) -> None:
        if limit := min(filter(None, (self.clip_limit(index), self.spike_limit)), default=0.0):
            norm = self.norms[index] if norm_is_fresh and index in self.norms else self.measure(index)
            torch.nn.utils.clip_grads_with_norm_(self.parameters(index), limit, torch.as_tensor(norm))

    def clip_again(self, index: int) -> None:
        """After user code has had the clipped gradients. Those that it has not raised keep their bits."""
        if limit := self.clip_limit(index):
            norm = self._norm(index)
            is_above = norm > limit * (1 + max(_ROUNDING, 4 * torch.finfo(norm.dtype).eps))
            torch.nn.utils.clip_grads_with_norm_(self.parameters(index), limit, norm * is_above)

    def scale_gradients(self, factor: Any, parameters: list[torch.Tensor] | None = None) -> None:
        """Of the `parameters`, or else all, with those that are held for another optimizer's turn."""
        gradients = [each.grad for each in (self.all_parameters() if parameters is None else parameters)]
        for gradient in [*gradients, *self.shared_gradients.held()] if parameters is None else gradients:
            if gradient is not None:
                (gradient.to_local() if is_sharded(gradient) else gradient).mul_(factor)  # type: ignore[attr-defined]

    def scale_own_gradients(self, index: int, factor: float) -> None:
        """Of one optimizer, with the norms that were taken of them."""
        for gradient in self.gradients(index):
            gradient.mul_(factor)
        self.checked_norm *= factor
        if index in self.norms:
            self.norms[index] = self.norms[index] * factor

    def zero(self, index: int) -> None:
        if not self._zero_directly[index]:
            self.each[index].zero_grad()
        for parameter in self.parameters(index):
            parameter.grad = None

    def zero_all(self) -> None:
        for index in range(self.count):
            self.zero(index)
        self.shared_gradients.clear()

    def positions(self) -> list[Any]:
        return [schedule.position() for schedule in self.schedules]

    def advance(self, index: int, positions_before: list[Any] | None = None) -> None:
        """After an applied update. A schedule that has moved since `positions_before` was stepped by user code."""
        self.stepped_in_epoch[index] = True
        if self.holds_schedules:
            return
        for place, schedule in enumerate(self.schedules):
            mine = schedule.unit == "update" and schedule.optimizer_idx == index
            if mine and (positions_before is None or positions_before[place] == schedule.position()):
                schedule.advance()

    def advance_idle(self, stepped: Collection[int], unit: str = "update") -> None:
        """After only these optimizers have stepped. A schedule that is to end with the run advances all the same."""
        for schedule in self.schedules if stepped and not self.holds_schedules else ():
            if schedule.follows_run and schedule.unit == unit and schedule.optimizer_idx not in stepped:
                torch_internals.mark_as_stepped(self.each[schedule.optimizer_idx])
                schedule.advance()

    def advance_after_epoch(self) -> None:
        stepped = [index for index in range(self.count) if self.stepped_in_epoch[index]]
        for schedule in self.schedules:
            if schedule.unit == "epoch" and schedule.optimizer_idx in stepped:
                schedule.advance()
        self.advance_idle(stepped, "epoch")
        self.stepped_in_epoch = [False] * self.count

    def feed_plateaus(self, value: float | None) -> None:
        for schedule in self.schedules:
            if schedule.unit == "evaluation" and value is not None:
                schedule.advance(value)


def _stacked(scalars: list[torch.Tensor]) -> torch.Tensor:
    """In their order. Only a list of one type takes one kernel, and a model may be spread over devices."""
    runs = [torch.stack(list(run)) for _, run in itertools.groupby(scalars, kind_of)]
    if len(runs) < 2:
        return runs[0] if runs else torch.empty(0, device="cpu")
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in runs))
    return torch.cat([each.to(runs[0].device, dtype) for each in runs])


def _refuse_half_weights(parameters: list[torch.Tensor], device: torch.device) -> None:
    """The scaler unscales no fp16 gradient, and bf16 ones only on a CPU."""
    refused = (torch.float16,) if device.type == "cpu" else (torch.float16, torch.bfloat16)
    if found := [each.dtype for each in parameters if each.requires_grad and each.dtype in refused]:
        raise SettingError(
            f"The trained weights are {found[0]}, whose gradients the loss scaler of fp16 cannot unscale. Load the "
            "model in float32, or set precision='bf16' and leave use_grad_scaler off."
        )


def _is_finite(gradient: torch.Tensor) -> bool:
    finite: Any = (gradient.coalesce().values() if gradient.is_sparse else gradient).isfinite().all()
    return bool(finite.full_tensor() if is_sharded(finite) else finite)


@contextlib.contextmanager
def gradients_set_aside(parameters: list[torch.Tensor]) -> Iterator[None]:
    """Let a block start from no gradients, and add the earlier ones to what it leaves."""
    earlier = [(each, each.grad) for each in parameters if each.grad is not None]
    for parameter, _ in earlier:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in earlier:
            parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)
