"""timm's conventions: schedules that are told their position, and a layer decay that only those schedules apply."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

SCALE = "lr_scale"  # of a parameter group
RATES = ("base_values", "lr_min", "warmup_lr_init", "warmup_steps")  # of a schedule. The last are rates per step.


def is_schedule(scheduler: object) -> bool:
    return callable(getattr(scheduler, "step_update", None)) and hasattr(scheduler, "t_in_epochs")


def plateau_in(scheduler: object) -> Any:
    """The schedule of torch inside timm's `PlateauLRScheduler`, whose own state lacks the patience. Else None."""
    return getattr(scheduler, "lr_scheduler", None) if is_schedule(scheduler) else None


def unit_of(scheduler: Any, after_epoch: bool | None) -> str:
    if plateau_in(scheduler) is not None:
        return "evaluation"
    return "epoch" if (scheduler.t_in_epochs if after_epoch is None else after_epoch) else "update"


def move_to(scheduler: Any, position: int, *value: float) -> None:
    (scheduler.step if scheduler.t_in_epochs else scheduler.step_update)(position, *value)


def missing_scales(groups: list[dict[str, Any]]) -> list[float]:
    """A factor for each group. Groups whose scales differ and whose rates do not have yet to be scaled."""
    scaled = [group for group in groups if SCALE in group]
    is_missing = len({float(each["lr"]) for each in scaled}) == 1 and len({each[SCALE] for each in scaled}) > 1
    return [group.get(SCALE, 1.0) if is_missing else 1.0 for group in groups]


@contextlib.contextmanager
def with_layer_decay(optimizer: Optimizer, inner: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    """The rates are scaled only during a step, so schedules and flags find them as they have left them."""
    unscaled: list[tuple[dict[str, Any], Any]] = []

    def scale(*_: object) -> None:
        groups = optimizer.param_groups
        for group, factor in zip(groups, missing_scales(groups), strict=True):
            unscaled.append((group, group["lr"]))
            group["lr"] = group["lr"] * factor

    def put_back(*_: object) -> None:
        while unscaled:
            group, rate = unscaled.pop()
            group["lr"] = rate

    with inner, optimizer.register_step_pre_hook(scale), optimizer.register_step_post_hook(put_back):
        try:
            yield
        finally:
            put_back()
