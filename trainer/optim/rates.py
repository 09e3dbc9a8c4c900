"""Changing the learning rate of optimizers that are already built."""

from collections.abc import Iterable
from typing import Any

from trainer.core import torch_internals
from trainer.optim import timm
from trainer.optim.optimization import Optimization
from trainer.optim.units import with_inner

_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
_SCHEDULE_RATES = ("base_lrs", "max_lrs", "min_lrs", "eta_min", "learning_rates")


def base_rates(optimizers: Iterable[Any]) -> list[float]:
    """Of each group, before any schedule."""
    groups = (group for each in optimizers for group in each.param_groups)
    return [float(group.get("max_lr") or group.get("initial_lr") or group.get("lr") or 0) for group in groups]


def base_rate(optimization: Optimization) -> float:
    """That of the first optimizer's first group: what `config.lr` sets."""
    return base_rates(optimization.optimizers)[0]


def change_rate(optimization: Optimization, rate: float | list[float]) -> None:
    """Give the first group this base rate, or each optimizer's first group its own from a list.

    The other groups keep their ratios to it, and schedules their shape.
    """
    first = base_rate(optimization)
    for index, optimizer in enumerate(optimization.optimizers):
        if not isinstance(rate, list):
            _scale(optimization, index, first, rate)
        elif index < len(rate):
            _scale(optimization, index, base_rates([optimizer])[0], rate[index])


def _scale(optimization: Optimization, index: int, old: float, new: float) -> None:
    def scaled(rate: Any) -> Any:
        return new * (rate / old) if old else new

    groups = optimization.optimizers[index].param_groups
    for group in groups:
        group.update({key: scaled(group[key]) for key in _GROUP_RATES if key in group})
    own = (each.scheduler for each in optimization.schedules if each.optimizer_idx == index)
    for scheduler in (inner for each in own for inner in with_inner(each)):
        for name in timm.RATES if timm.is_schedule(scheduler) else _SCHEDULE_RATES:
            if isinstance(rates := vars(scheduler).get(name), list | tuple):
                setattr(scheduler, name, type(rates)(map(scaled, rates)))
            elif isinstance(rates, float):
                setattr(scheduler, name, scaled(rates))
        torch_internals.set_last_rates(scheduler, [group["lr"] for group in groups])
