"""Making the criteria, optimizers and schedules from the arguments, the model and the config, in that order."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainer.config import TrainerConfig
from trainer.coqui.adapters import NOT_GIVEN, Coqui04Adapter
from trainer.core.one_or_many import OneOrMany
from trainer.errors import SettingError
from trainer.optim import factories, schedules
from trainer.optim.schedules import Schedule

log = logging.getLogger("trainer")


def refuse_conflicts(**given: Any) -> None:
    groups = [(f"{kind}_dataset", f"{kind}_loader", f"{kind}_samples") for kind in ("train", "eval")]
    for group in [*groups, ("task", "train_step"), ("task", "criterion")]:
        if len(present := [name for name in group if given[name] is not None]) > 1:
            raise SettingError(f"{' and '.join(present)} conflict. Pass only one of them.")


def make_criteria(given: Any, conventions: Coqui04Adapter, device: torch.device) -> OneOrMany:
    given = conventions.ask("get_criterion") if given is None else given
    criteria = OneOrMany.of(None if given is NOT_GIVEN else given)
    for criterion in criteria:
        if isinstance(criterion, type) or not (criterion is None or callable(criterion)):
            raise SettingError(f"A criterion must be a loss object or a function, not {criterion!r:.80}.")
        if isinstance(criterion, nn.Module):
            criterion.to(device)
    return criteria


def _single(setting: str, value: Any) -> Any:
    if not isinstance(value, list):
        return value
    if len(value) > 1:
        raise SettingError(
            f"{setting} has {len(value)} values, but only the model knows which parameters each is for. "
            "Define get_optimizer on the model, or pass optimizer=[...]."
        )
    return value[0] if value else None


def make_optimizers(given: Any, conventions: Coqui04Adapter, config: TrainerConfig, default: str) -> OneOrMany:
    given = conventions.ask("get_optimizer") if given is None else given
    if isinstance(given, str) or given is NOT_GIVEN or given is None:
        name = given if isinstance(given, str) else _single("optimizer", config.optimizer) or default
        rate = conventions.ask("get_lr")
        rate = _single("lr", config.lr if rate is NOT_GIVEN or rate is None else rate)
        arguments = _single("optimizer_params", config.optimizer_params) or {}
        if not (parameters := list(conventions.model.parameters())):
            raise SettingError("The model has no parameters to train.")
        if config.sharding == "none":
            arguments = factories.fused_if_possible(name, arguments, conventions.model)
        given = factories.make_optimizer(name, arguments, rate, parameters)
    optimizers = OneOrMany.of(given)
    for each in optimizers or [given]:
        if isinstance(each, type) or not all(hasattr(each, name) for name in ("param_groups", "step", "state_dict")):
            raise SettingError(f"optimizer must be a name, an optimizer or a list of optimizers, not {each!r:.80}.")
    return optimizers


def make_schedules(
    given: Any,
    optimizers: OneOrMany,
    conventions: Coqui04Adapter,
    config: TrainerConfig,
    default: str | None,
    target_mode: str,
    run_length: Callable[[str], int | None],
) -> list[Schedule]:
    given = conventions.ask("get_scheduler", conventions.shaped(optimizers)) if given is None else given
    if isinstance(given, str) or given is NOT_GIVEN:
        names: Any = given if isinstance(given, str) else config.lr_scheduler or default
        names = names if isinstance(names, list) else [names] * len(optimizers)
        if len(names) != len(optimizers):
            raise SettingError(f"lr_scheduler has {len(names)} names, for {len(optimizers)} optimizer(s).")
        if config.lr_scheduler_params and not any(names):
            log.warning("lr_scheduler_params has no effect, because lr_scheduler is not set.")
        settings = (config.scheduler_after_epoch, target_mode, run_length)
        arguments = config.lr_scheduler_params or {}
        return [schedules.from_name(n, arguments, optimizers, i, *settings) for i, n in enumerate(names) if n]

    def is_maker(each: Any) -> bool:
        return callable(each) and not hasattr(each, "step")

    made = OneOrMany.of([given] * len(optimizers) if is_maker(given) else given)
    made[:] = [each(optimizers[min(i, len(optimizers) - 1)]) if is_maker(each) else each for i, each in enumerate(made)]
    return schedules.from_objects(made, optimizers, config.scheduler_after_epoch)


def public_schedulers(made: list[Schedule], optimizers: OneOrMany) -> OneOrMany:
    """An entry per optimizer, None where it has no schedule, so that the indices agree."""
    by_index = {schedule.optimizer_idx: schedule.scheduler for schedule in made}
    if not made or len(by_index) < len(made):
        return OneOrMany(schedule.scheduler for schedule in made)
    schedulers = OneOrMany(by_index.get(index) for index in range(len(optimizers)))
    schedulers.names = optimizers.names
    return schedulers
