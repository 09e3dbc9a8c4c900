"""When each learning-rate schedule advances, and how long it runs."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from trainer.config import TrainerConfig
from trainer.core import torch_internals
from trainer.core.methods import parameter_names, takes_positional
from trainer.core.one_or_many import OneOrMany
from trainer.errors import SettingError
from trainer.optim import factories
from trainer.schedulers import WarmupConstant, WarmupLinear
from trainer.settings.values import parse_number

log = logging.getLogger("trainer")

NOT_YET_KNOWN = -1  # a run's length, which its batches will tell


@dataclass
class Schedule:
    """A scheduler, with the optimizer that it belongs to and the unit that it counts."""

    scheduler: Any
    optimizer_idx: int
    unit: str  # "update", "epoch" or "evaluation"
    length_argument: str | None = None  # set if the run filled in the length
    planned: int | None = None
    remake: Callable[[], "Schedule"] | None = None  # for another length, before the run has begun
    warmup_share: float = 0.0  # of the length, where the warm-up was given so

    def position(self) -> Any:
        return getattr(self.scheduler, "last_epoch", None)

    def advance(self) -> None:
        # OneCycleLR raises when it is stepped past its end.
        length_argument = "total_steps" if isinstance(self.scheduler, lr_scheduler.OneCycleLR) else self.length_argument
        if not (length_argument and self.position() >= getattr(self.scheduler, length_argument)):
            self.scheduler.step()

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


def _unit(cls: type, after_epoch: bool) -> str:
    if issubclass(cls, lr_scheduler.ReduceLROnPlateau):
        return "evaluation"
    return "epoch" if after_epoch and not issubclass(cls, WarmupLinear) else "update"


def _from_objects(schedulers: OneOrMany, optimizers: OneOrMany, after_epoch: bool) -> list[Schedule]:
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
        unit = _unit(type(scheduler), after_epoch)
        if unit != "evaluation" and not takes_positional(scheduler.step, 0):
            raise SettingError(
                f"{type(scheduler).__name__}.step needs {parameter_names(scheduler.step)[0]!r}, which the trainer does "
                "not know how to give. Leave lr_scheduler out, and step it from a hook that saves its state."
            )
        schedules.append(Schedule(scheduler, index, unit))
    return schedules


def _from_name(
    name: str,
    arguments: Mapping[str, Any],
    optimizers: OneOrMany,
    index: int,
    after_epoch: bool,
    target_mode: str,
    run_length: Callable[[str], int | None],
) -> Schedule:
    cls, arguments = factories.scheduler_class(name), dict(arguments)
    unit = _unit(cls, after_epoch)
    if unit == "evaluation":
        arguments.setdefault("mode", target_mode)
    missing = factories.LENGTH_ARGUMENTS.get(cls.__name__)
    warm_up = parse_number(str(arguments.get("warmup_steps", 0)))
    share = warm_up if isinstance(warm_up, float) and warm_up < 1 else 0.0
    if missing is None or arguments.keys() & {missing, "steps_per_epoch"} or (cls is WarmupConstant and not share):
        return Schedule(factories.make_scheduler(name, arguments, optimizers[index]), index, unit)
    length = run_length(unit)
    if length is None:
        raise SettingError(
            f"{cls.__name__} needs the length of the run, but the data has no length. "
            f"Set max_updates or train_for, or {missing!r} in lr_scheduler_params."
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
    return Schedule(scheduler, index, unit, missing, length, remake, share)


def warn_of_misfit(schedule: Schedule, length: int) -> None:
    """`length` is the run's, in the schedule's unit."""
    scheduler = schedule.scheduler
    warm_up = getattr(scheduler, "warmup_steps", 0)
    if isinstance(scheduler, lr_scheduler.LinearLR) and scheduler.start_factor < scheduler.end_factor:
        warm_up = scheduler.total_iters
    if isinstance(warm_up, int | float) and warm_up > length:
        log.warning(
            "The warm-up of %d %ss is longer than the run's %d, so the peak rate is never reached. %s",
            warm_up,
            schedule.unit,
            length,
            "Set scheduler_after_epoch=False to count updates."
            if schedule.unit == "epoch"
            else "Shorten it: scheduler_after_epoch does not apply, as this schedule already counts updates.",
        )
    elif schedule.unit == "epoch" and length == 1:
        log.warning(
            "The %s advances once per epoch, and the run ends within its first, so the rate never changes. Set "
            "scheduler_after_epoch=False to count updates.",
            type(scheduler).__name__,
        )
    elif isinstance(scheduler, lr_scheduler.OneCycleLR) and scheduler.total_steps < length:
        log.warning(
            "The OneCycleLR ends after %d of the run's %d %ss, and its last rate then stays. Raise total_steps.",
            scheduler.total_steps,
            length,
            schedule.unit,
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
    run_length: Callable[[str], int | None],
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
