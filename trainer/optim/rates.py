"""Changing the learning rate of a run that is under way."""

from collections.abc import Iterator
from typing import Any

from trainer.core import torch_internals
from trainer.optim.optimization import Optimization

_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
_SCHEDULE_RATES = ("base_lrs", "max_lrs", "min_lrs", "eta_min", "learning_rates")


def base_rate(optimization: Optimization) -> float:
    """The first group's, before any schedule: what `config.lr` sets."""
    group = optimization.optimizers[0].param_groups[0]
    return float(group.get("max_lr") or group.get("initial_lr") or group["lr"])


def change_rate(optimization: Optimization, old: float, new: float) -> None:
    """Scale all rates from `old` to `new`. Groups keep their ratios, and schedules their shape."""

    def scaled(rate: Any) -> Any:
        return new * (rate / old) if old else new

    groups = optimization.optimizers[0].param_groups
    for group in groups:
        group.update({key: scaled(group[key]) for key in _GROUP_RATES if key in group})
    for scheduler in (inner for each in optimization.schedules for inner in _with_inner(each.scheduler)):
        for name in _SCHEDULE_RATES:
            if isinstance(rates := vars(scheduler).get(name), list | tuple):
                setattr(scheduler, name, type(rates)(map(scaled, rates)))
            elif isinstance(rates, float):
                setattr(scheduler, name, scaled(rates))
        torch_internals.set_last_rates(scheduler, [group["lr"] for group in groups])


def _with_inner(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for value in vars(scheduler).values():
        for each in value if isinstance(value, list | tuple) else [value]:
            if hasattr(each, "optimizer") and hasattr(each, "step") and each is not scheduler:
                yield from _with_inner(each)
