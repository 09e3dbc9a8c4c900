"""Checking that a run trains what it seems to. The checks run after an epoch's first update, and at its end."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from trainer.core.notices import Notices
from trainer.core.state import RunState
from trainer.core.weights import local_part, plain_name
from trainer.optim.optimization import Optimization

_MOST_NAMES = 5


class Audit:
    """Warns, once each, of parameters, optimizers and rates that leave the model as it was. It changes nothing."""

    def __init__(self, modules: list[nn.Module], optimization: Optimization, state: RunState, is_manual: bool) -> None:
        self._modules = modules
        self._optimization = optimization
        self._state = state
        self._is_manual = is_manual
        self._notices = Notices()
        self.is_due = False  # after the next applied update
        self._sums: dict[int, float] = {}  # of each parameter without an optimizer, at the epoch's start
        self._zero_since: dict[int, int] = {}  # by optimizer: the update at which its rate was first seen at 0
        self._change: tuple[float, float] | None = None  # the rate before and after, until an update has used it

    def start_epoch(self) -> None:
        self._sums = {id(each): _sum(each) for each in self._without_optimizer().values()}
        self._optimization.reached.look_again(wanted=bool(self._sums))
        self.is_due = True

    def after_update(self) -> None:
        self.is_due = False
        if not any(self._optimization.had_gradients):
            self._check_optimizers()
        if not self._is_manual:  # a model that accumulates by itself may not have stepped all that it will
            self._check_parameters()
        self.check_rates()
        self._check_change()

    @contextlib.contextmanager
    def changing_rate(self) -> Iterator[None]:
        before = self._rate()
        yield
        if not self._optimization.schedules:  # which would move it on
            self._change, self.is_due = (before, self._rate()), True

    def _rate(self) -> float:
        return float(self._optimization.optimizers[0].param_groups[0]["lr"])

    def _check_change(self) -> None:
        change, self._change = self._change, None
        if change and abs(self._rate() - change[0]) < abs(self._rate() - change[1]):
            self._notices.warn(
                "The learning rate was changed to %.3g, and your own code has set it back to %.3g. Let that code scale "
                "the optimizer's current rate, or use an lr_scheduler.",
                change[1],
                self._rate(),
            )

    def end_epoch(self) -> None:
        self._check_optimizers()
        self._check_parameters()
        self.check_rates()
        state = self._state
        if self._is_manual and state.batch_idx > 1 and not (state.updates_done or state.skipped_in_epoch):
            self._notices.warn(
                "optimize has not called step() on any of the trainer's optimizers, so no update is counted. "
                "max_updates, schedules, clipping and the finite check all wait for that call."
            )

    def _without_optimizer(self) -> dict[str, Tensor]:
        optimized = {id(each) for each in self._optimization.all_parameters()}
        found: dict[str, Tensor] = {}
        for place, module in enumerate(self._modules):
            for name, each in module.named_parameters():
                if each.requires_grad and id(each) not in optimized and not nn.parameter.is_lazy(each):
                    found[f"{type(module).__name__}.{name}" if place else plain_name(module, name)] = each
        return found

    def _check_parameters(self) -> None:
        """One that has moved is trained by an optimizer of the user's own."""
        reached = self._optimization.reached
        names = [
            name
            for name, each in self._without_optimizer().items()
            if (each.grad is not None or each in reached) and self._sums.get(id(each), _sum(each)) == _sum(each)
        ]
        if names:
            self._notices.warn(
                "%s get(s) a gradient, but no optimizer has it, so it is not trained. Pass an optimizer that has it, "
                "built after any change to the model, or freeze it with requires_grad_(False).",
                ", ".join(names[:_MOST_NAMES]) + (f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)),
            )

    def _check_optimizers(self) -> None:
        optimization = self._optimization
        for index, optimizer in enumerate(optimization.optimizers):
            is_frozen = not any(each.requires_grad for each in optimization.parameters(index))
            if optimization.was_asked[index] and not (optimization.had_gradients[index] or is_frozen):
                self._notices.warn(
                    f"No parameter of optimizer {index} (%s) has had a gradient, so it trains nothing. Was it built "
                    "for another copy of the model?",
                    type(optimizer).__name__,
                )

    def check_rates(self) -> None:
        updates = self._state.updates_done
        for index, optimizer in enumerate(self._optimization.optimizers):
            if not all(group.get("lr") == 0 for group in optimizer.param_groups):
                self._zero_since.pop(index, None)
            elif updates > self._zero_since.setdefault(index, updates) + 1:
                units = {each.unit for each in self._optimization.schedules if each.optimizer_idx == index}
                self._notices.warn(
                    f"The learning rate of optimizer {index} has been 0 for %d updates, so it trains nothing. %s",
                    updates - self._zero_since[index],
                    "Its schedule advances once per epoch: set scheduler_after_epoch=False to count updates."
                    if "epoch" in units
                    else "Check lr, and the length of its schedule.",
                )


def _sum(parameter: Tensor) -> float:
    return float(local_part(parameter.detach()).sum(dtype=torch.float32))
