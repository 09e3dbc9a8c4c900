"""Whether a schedule counts updates or epochs, where `scheduler_after_epoch` does not say, and whether it fits."""

import logging
from collections.abc import Iterator
from typing import Any

from torch.optim import lr_scheduler

from trainer.errors import SettingError
from trainer.schedulers import WarmupLinear

log = logging.getLogger("trainer")

COUNTING_UPDATES = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR, WarmupLinear)
_LIBRARIES_COUNTING_UPDATES = ("transformers", "diffusers")
LENGTHS = ("T_max", "total_iters", "total_steps", "num_training_steps", "max_steps")
_REMEDY = "Set scheduler_after_epoch=False if it counts updates, or True if it counts epochs."


def with_inner(scheduler: Any) -> Iterator[Any]:
    """The scheduler, and those that it is made of."""
    yield scheduler
    for value in getattr(scheduler, "__dict__", {}).values():
        for each in value if isinstance(value, list | tuple) else [value]:
            if hasattr(each, "optimizer") and hasattr(each, "step") and each is not scheduler:
                yield from with_inner(each)


def counts_updates(scheduler: Any) -> bool:
    """By its kind. Transformers' schedules are a `LambdaLR` around one of its functions."""
    parts = list(with_inner(scheduler))
    functions = [getattr(each, "func", each) for part in parts for each in getattr(part, "lr_lambdas", ())]
    libraries = {str(getattr(each, "__module__", "")).partition(".")[0] for each in (*parts, *functions)}
    is_known_class = any(isinstance(each, COUNTING_UPDATES) for each in parts)
    return is_known_class or not libraries.isdisjoint(_LIBRARIES_COUNTING_UPDATES)


def _warm_up_of(part: Any) -> float:
    is_rising = isinstance(part, lr_scheduler.LinearLR) and part.start_factor < part.end_factor
    if is_rising or (isinstance(part, lr_scheduler.ConstantLR) and part.factor < 1):
        return float(part.total_iters)
    steps = getattr(part, "warmup_steps", 0)
    return float(steps) if isinstance(steps, int | float) else 0.0


def own_length(scheduler: Any) -> float | None:
    """The steps that it was built to span. A warm-up is part of a length, but none by itself."""
    total, has_end = 0.0, False
    for part in with_inner(scheduler):
        lengths = (getattr(part, name, None) for name in LENGTHS)
        length = next((each for each in lengths if isinstance(each, int | float)), 0)
        total += length
        has_end |= length > _warm_up_of(part) and not isinstance(part, lr_scheduler.ConstantLR)
    return total if has_end else None


def nearer_unit(scheduler: Any, length: float, epochs: int | None, updates: int | None) -> str:
    """The unit in which the run is nearer to `length`, by ratio. None stands for a count that is not known."""
    if updates is not None:
        return "update" if epochs is None or (updates > epochs and length * length > updates * epochs) else "epoch"
    if epochs is not None and length <= epochs:
        return "epoch"
    raise SettingError(
        f"The {type(scheduler).__name__} spans {length:g} steps, and the run's number of updates is not known, so that "
        f"does not tell its unit. {_REMEDY}"
    )


def check_fit(scheduler: Any, unit: str, is_unit_stated: bool, length: int | None, epochs: int | None) -> None:
    """Before the first update. `length` is the run's, in the schedule's `unit`."""
    name = type(scheduler).__name__
    warm_up = max(map(_warm_up_of, with_inner(scheduler)))
    if length is not None and warm_up > length:
        log.warning(
            "The warm-up of %d %ss is longer than the run's %d, so the peak rate is never reached. %s",
            warm_up,
            unit,
            length,
            "Set scheduler_after_epoch=False to count updates." if unit == "epoch" else "Shorten it.",
        )
    elif unit == "epoch" and not (is_unit_stated or warm_up) and _never_warms_up(scheduler, epochs):
        raise SettingError(
            f"The {name} starts with a warm-up. Advanced per epoch, it would hold the rate at 0 for an epoch, or not "
            f"reach its peak in this run. {_REMEDY}"
        )
    rounding = epochs or 0  # a length that is worked out from the samples may leave out each epoch's short last batch
    if isinstance(scheduler, lr_scheduler.OneCycleLR) and scheduler.total_steps + rounding < (length or 0):
        raise SettingError(
            f"The OneCycleLR ends after {scheduler.total_steps} of the run's {length} {unit}s, and the rest would "
            "train at its last rate. Raise total_steps, or end the run with it by max_updates or epochs."
        )


def _never_warms_up(scheduler: Any, epochs: int | None) -> bool:
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
    if not groups or not all(group["lr"] < group.get("initial_lr", 0) for group in groups):
        return False
    if not any(group["lr"] for group in groups) or epochs is None or epochs <= 1:
        return True
    return any(
        factor(epochs - 1) < factor(epochs) < factor(epochs + 1) for factor in getattr(scheduler, "lr_lambdas", ())
    )
