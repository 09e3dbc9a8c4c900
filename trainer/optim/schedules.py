"""When each learning-rate schedule advances, and how long it runs."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch.optim import Optimizer, lr_scheduler

from trainer.config import TrainerConfig
from trainer.core import torch_internals
from trainer.core.methods import parameter_names, takes_positional
from trainer.core.one_or_many import OneOrMany
from trainer.errors import SettingError
from trainer.optim import factories, timm, units
from trainer.schedulers import WarmupConstant, WarmupLinear
from trainer.settings.values import parse_number

log = logging.getLogger("trainer")

NOT_YET_KNOWN = -1  # a run's length, which its batches will tell


class Length(Protocol):
    """What a schedule that spans the run needs to know of it."""

    def total(self, unit: str) -> int | None: ...

    def unit_to_fill_in(self) -> str: ...


@dataclass
class Schedule:
    """A scheduler, with the optimizer that it belongs to and the unit that it counts."""

    scheduler: Any
    optimizer_idx: int
    unit: str  # "update", "epoch" or "evaluation"
    is_unit_stated: bool  # by `scheduler_after_epoch`. If not, a continued run keeps the one that it began with.
    own_length: float | None = None  # set if that is what tells the unit
    length_argument: str | None = None  # set if the run filled in the length
    follows_run: bool = False  # it also advances while only other optimizers step
    planned: int | None = None
    remake: Callable[[], "Schedule"] | None = None  # for another length, before the run has begun
    warmup_share: float = 0.0  # of the length, where the warm-up was given so
    count: int = 0  # its steps so far, for one of timm, which keeps no position itself

    def position(self) -> Any:
        return getattr(self.scheduler, "last_epoch", None)

    def advance(self, *value: float) -> None:
        """One that follows the evaluations gets the target's `value`."""
        if timm.is_schedule(self.scheduler):
            self.count += 1
            timm.move_to(self.scheduler, self.count, *value)
            return
        # OneCycleLR raises when it is stepped past its end.
        length_argument = "total_steps" if isinstance(self.scheduler, lr_scheduler.OneCycleLR) else self.length_argument
        if not (length_argument and self.position() >= getattr(self.scheduler, length_argument)):
            self.scheduler.step(*value)

    def state_beside_scheduler(self) -> dict[str, Any]:
        plateau = timm.plateau_in(self.scheduler)
        return {"count": self.count, "plateau": plateau and plateau.state_dict()}

    def load_state_beside_scheduler(self, state: Mapping[str, Any]) -> None:
        self.count = state["count"]
        if state["plateau"] and (plateau := timm.plateau_in(self.scheduler)) is not None:
            plateau.load_state_dict(state["plateau"])

    def stretch(self, planned: int, remaining: int) -> None:
        """Make a filled-in length end with the run, after the run's length has changed."""
        if self.length_argument and planned != self.planned and not isinstance(self.scheduler, lr_scheduler.OneCycleLR):
            setattr(self.scheduler, self.length_argument, self.position() + remaining)
            self.recompute_rate()
            log.info("The schedule now ends after %d %ss.", self.position() + remaining, self.unit)
        self.planned = planned

    def resize(self, remaining: int) -> None:
        """Follow an estimate of the run's length. The first one also settles the warm-up."""
        if self.length_argument:
            setattr(self.scheduler, self.length_argument, self.position() + max(remaining, 1))
            if self.warmup_share and not self.position():
                self.scheduler.warmup_steps = round(self.warmup_share * remaining)
            self.recompute_rate()

    def recompute_rate(self) -> None:
        """Set the current rate anew, where the scheduler can tell it from its settings."""
        scheduler = self.scheduler
        if type(scheduler).__module__ == WarmupLinear.__module__:
            rates = scheduler.get_lr()
        else:
            rates = torch_internals.closed_form_rates(scheduler) if self.length_argument else None
        if rates is None:
            return
        for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        torch_internals.set_last_rates(scheduler, rates)


def _unit(cls: type, after_epoch: bool | None) -> str | None:
    """None if neither the setting nor the class tells it."""
    if issubclass(cls, lr_scheduler.ReduceLROnPlateau):
        return "evaluation"
    if after_epoch is None:
        return "update" if issubclass(cls, units.COUNTING_UPDATES) else None
    return "epoch" if after_epoch and not issubclass(cls, WarmupLinear) else "update"


def _with_own_unit(scheduler: Any, index: int, after_epoch: bool | None) -> Schedule:
    if timm.is_schedule(scheduler):
        return Schedule(scheduler, index, timm.unit_of(scheduler, after_epoch), is_unit_stated=True)
    unit = _unit(type(scheduler), after_epoch) or ("update" if units.counts_updates(scheduler) else None)
    length = None if unit else units.own_length(scheduler)
    return Schedule(scheduler, index, unit or ("update" if length else "epoch"), after_epoch is not None, length)


def _from_objects(schedulers: OneOrMany, optimizers: OneOrMany, after_epoch: bool | None) -> list[Schedule]:
    schedules = []
    for place, scheduler in enumerate(schedulers):
        if scheduler is None:
            continue
        if not callable(getattr(scheduler, "step", None)) or isinstance(scheduler, type):
            raise SettingError(f"lr_scheduler must be a scheduler or a function that makes one, not {scheduler!r:.80}.")
        own = getattr(scheduler, "optimizer", None)
        matches = [index for index, optimizer in enumerate(optimizers) if optimizer is own]
        if not matches and isinstance(own, Optimizer) and all(isinstance(each, Optimizer) for each in optimizers):
            raise SettingError(
                f"The {type(scheduler).__name__} belongs to an optimizer that the trainer does not use. "
                "Pass that optimizer too, or pass lr_scheduler=lambda optimizer: ..."
            )
        index = matches[0] if matches else min(place, len(optimizers) - 1)
        schedules.append(_with_own_unit(scheduler, index, after_epoch))
        is_known = schedules[-1].unit == "evaluation" or timm.is_schedule(scheduler)
        if not (is_known or takes_positional(scheduler.step, 0)):
            raise SettingError(
                f"{type(scheduler).__name__}.step needs {parameter_names(scheduler.step)[0]!r}, which the trainer does "
                "not know how to give. Leave lr_scheduler out, and step it from a hook that saves its state."
            )
    return schedules


def _from_name(
    name: str,
    arguments: Mapping[str, Any],
    optimizers: OneOrMany,
    index: int,
    after_epoch: bool | None,
    target_mode: str,
    run_length: Length,
) -> Schedule:
    cls, arguments = factories.scheduler_class(name), dict(arguments)
    unit = _unit(cls, after_epoch)
    if unit == "evaluation":
        arguments.setdefault("mode", target_mode)
    missing = factories.LENGTH_ARGUMENTS.get(cls.__name__)
    warm_up = parse_number(str(arguments.get("warmup_steps", 0)))
    share = warm_up if isinstance(warm_up, float) and warm_up < 1 else 0.0
    if missing is None or arguments.keys() & {missing, "steps_per_epoch"} or (cls is WarmupConstant and not share):
        return _with_own_unit(factories.make_scheduler(name, arguments, optimizers[index]), index, after_epoch)
    unit = unit or run_length.unit_to_fill_in()
    length = run_length.total(unit)
    if length is None:
        raise SettingError(
            f"{cls.__name__} needs the run's length in {unit}s, which a time or data with no length does not tell. "
            f"Set max_updates or epochs, train_for in another unit, or {missing!r} in lr_scheduler_params."
        )
    if length == NOT_YET_KNOWN and cls is lr_scheduler.OneCycleLR:
        raise SettingError(
            "OneCycleLR needs the number of updates beforehand, and only the batches tell how many train_for takes. "
            "Set 'total_steps' in lr_scheduler_params, or choose WarmupCosine."
        )
    groups = [dict(group) for group in optimizers[index].param_groups]

    def remake() -> Schedule:
        for group, before in zip(optimizers[index].param_groups, groups, strict=True):
            group.clear()
            group.update(before)
        return _from_name(name, arguments, optimizers, index, after_epoch, target_mode, run_length)

    scheduler = factories.make_scheduler(name, {**arguments, missing: max(length, 1)}, optimizers[index])
    return Schedule(
        scheduler,
        index,
        unit,
        is_unit_stated=after_epoch is not None,
        length_argument=missing,
        follows_run=True,
        planned=length,
        remake=remake,
        warmup_share=share,
    )


def make_schedules(given: Any, optimizers: OneOrMany, config: TrainerConfig) -> list[Schedule]:
    """From schedulers, or from functions that make one of an optimizer."""

    def is_maker(each: Any) -> bool:
        return callable(each) and not hasattr(each, "step") and not isinstance(each, list)

    made = OneOrMany.of([given] * len(optimizers) if is_maker(given) else given)
    made[:] = [each(optimizers[min(i, len(optimizers) - 1)]) if is_maker(each) else each for i, each in enumerate(made)]
    return _from_objects(made, optimizers, config.scheduler_after_epoch)


def make_named_schedules(
    names: str | list[str] | None,
    optimizers: OneOrMany,
    config: TrainerConfig,
    target_mode: str,
    run_length: Length,
) -> list[Schedule]:
    each_name = names if isinstance(names, list) else [names or ""] * len(optimizers)
    if len(each_name) != len(optimizers):
        raise SettingError(f"lr_scheduler has {len(each_name)} names, for {len(optimizers)} optimizer(s).")
    if config.lr_scheduler_params and not any(each_name):
        log.warning("lr_scheduler_params has no effect, because lr_scheduler is not set.")
    settings = (config.scheduler_after_epoch, target_mode, run_length)
    arguments = config.lr_scheduler_params or {}
    return [_from_name(name, arguments, optimizers, index, *settings) for index, name in enumerate(each_name) if name]


def public_schedulers(made: list[Schedule], optimizers: OneOrMany) -> OneOrMany:
    """An entry per optimizer, None where it has no schedule, so that the indices agree."""
    by_index = {schedule.optimizer_idx: schedule.scheduler for schedule in made}
    if not made or len(by_index) < len(made):
        schedulers = OneOrMany(schedule.scheduler for schedule in made)
    else:
        schedulers = OneOrMany(by_index.get(index) for index in range(len(optimizers)))
        schedulers.names = optimizers.names
    schedulers.remedy = "Pass lr_scheduler= to the constructor, or override get_scheduler."
    return schedulers
