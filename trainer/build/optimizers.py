"""The optimizers and their schedules: from the argument, else from the model, else from the config."""

import logging
import weakref
from typing import Any

from trainer.core.one_or_many import OneOrMany
from trainer.engine.adapter import NOT_GIVEN
from trainer.errors import SettingError
from trainer.optim import factories, schedules
from trainer.optim.optimization import Optimization
from trainer.optim.optimizer_state import move_state_to_parameters
from trainer.parallel.strategy import Feature
from trainer.parts import Parts
from trainer.run.given_rate import RateFlag
from trainer.run.unused_flags import UnreadSettings

log = logging.getLogger("trainer")

_OPTIMIZER_SETTINGS = ("optimizer", "optimizer_params")
_SCHEDULE_SETTINGS = ("lr_scheduler", "lr_scheduler_params")


def make_optimizers(parts: Parts, given: Any, unread: UnreadSettings) -> RateFlag:
    """Returns what brings `--config.lr` to them, once their schedules are made too."""
    is_ready_made = not (isinstance(given, str | None) or factories.is_function(given))
    rate_flag = RateFlag(parts.launch)
    parts.has_given_optimizer = given is not None
    parts.has_named_optimizer = False
    parts.optimizers = optimizers = rate_flag.build(lambda: _optimizers_for(parts, given), is_ready_made)
    optimizers.remedy = "Pass optimizer= to the constructor, or override get_optimizer."
    if is_ready_made:
        unread.passed_by |= dict.fromkeys(_OPTIMIZER_SETTINGS, "the script has built the optimizer")
    elif isinstance(given, str):
        unread.passed_by["optimizer"] = "the script has named the optimizer"
    elif not parts.has_named_optimizer:
        unread.left_to_user_code |= dict.fromkeys(_OPTIMIZER_SETTINGS, "the optimizer was built without it")
    if parts.run.config.weight_decay_on != "all" and not parts.has_named_optimizer:
        unread.passed_by["weight_decay_on"] = "the script or the model has built the optimizer"
        log.warning("weight_decay_on has no effect on an optimizer that the script or the model has built.")
    for each in optimizers:
        move_state_to_parameters(each)
    if len(optimizers) > 1:
        parts.strategy.require(Feature.SEVERAL_OPTIMIZERS)
    return rate_flag


def _optimizers_for(parts: Parts, given: Any) -> OneOrMany:
    if factories.is_function(given):
        return factories.from_function(given, parts.model)
    if given is None:
        given = parts.run.trainer()._make_part("get_optimizer", lambda: default_optimizers(parts))
    return _optimizers_from(parts, given)


def default_optimizers(parts: Parts) -> OneOrMany:
    return _optimizers_from(parts, parts.adapter.ask("get_optimizer"))


def _optimizers_from(parts: Parts, given: Any) -> OneOrMany:
    if given is None or given is NOT_GIVEN:
        given = factories.single_value("optimizer", parts.run.config.optimizer) or parts.run.trainer().default_optimizer
    return factories.checked_optimizers(_named_optimizer(parts, given) if isinstance(given, str) else given)


def _named_optimizer(parts: Parts, name: str) -> object:
    config, model = parts.run.config, parts.model
    rate = parts.adapter.ask("get_lr")
    rate = factories.single_value("lr", config.lr if rate is NOT_GIVEN or rate is None else rate)
    arguments = factories.single_value("optimizer_params", config.optimizer_params) or {}
    of_criteria = [] if parts.run.has_old_maths else factories.parameters_of_criteria(parts.modules[1:], model)
    if of_criteria := [each for each in of_criteria if each.requires_grad]:
        parts.strategy.require(Feature.TRAINED_CRITERION)
    if not (parameters := [*model.parameters(), *of_criteria]):
        raise SettingError("The model has no parameters to train.")
    cls = parts.adapter.optimizer_class(name)
    arguments = factories.fused_if_possible(cls, arguments, model)
    parts.has_named_optimizer = True
    if config.weight_decay_on == "matrices":
        return factories.decaying_matrices_only(cls, arguments, rate, parameters)
    return factories.make_optimizer(cls, arguments, rate, parameters)


def make_optimization(parts: Parts, given: Any, unread: UnreadSettings) -> None:
    if isinstance(given, str):
        unread.passed_by["lr_scheduler"] = "the script has named the schedule"
    elif hasattr(given, "step"):
        unread.passed_by |= dict.fromkeys(_SCHEDULE_SETTINGS, "the script has built the schedule")
    else:
        unread.left_to_user_code["lr_scheduler"] = "the schedule was built without it"
    made = _schedules_of_trainer(parts) if given is None else _schedules_from(parts, given)
    parts.optimization = Optimization(parts.optimizers, made, parts.run.config, parts.run.device)
    parts.optimization.applies_layer_decay = not parts.run.has_old_maths
    parts.length.schedules = made


def _schedules_of_trainer(parts: Parts) -> list[schedules.Schedule]:
    """Those of ours that an override has handed on still know their length."""
    ours: list[schedules.Schedule] = []
    handed_out = OneOrMany()

    def default() -> OneOrMany:
        nonlocal handed_out
        ours[:] = default_schedules(parts)
        handed_out = as_schedulers(parts, ours)
        return handed_out

    answer = parts.run.trainer()._make_part("get_scheduler", default, optimizer=parts.adapter.shaped(parts.optimizers))
    if answer is handed_out and list(answer) == list(as_schedulers(parts, ours)):
        return ours
    by_id = {id(each.scheduler): each for each in ours}
    return [by_id.get(id(each.scheduler), each) for each in _schedules_from(parts, answer)]


def default_schedules(parts: Parts) -> list[schedules.Schedule]:
    return _schedules_from(parts, parts.adapter.ask("get_scheduler", parts.adapter.shaped(parts.optimizers)))


def as_schedulers(parts: Parts, made: list[schedules.Schedule]) -> OneOrMany:
    return OneOrMany.of(schedules.public_schedulers(made, parts.optimizers) or [None])


def _schedules_from(parts: Parts, given: Any) -> list[schedules.Schedule]:
    config, optimizers = parts.run.config, parts.optimizers
    if not (isinstance(given, str) or given is NOT_GIVEN):
        return schedules.make_schedules(given, optimizers, config)
    names = given if isinstance(given, str) else config.lr_scheduler or parts.run.trainer().default_lr_scheduler
    if not parts.run.has_old_maths:
        factories.refuse_ambiguous_schedule(names, config.lr_scheduler_params)
    length = weakref.proxy(parts.length)  # it holds the schedules
    return schedules.make_named_schedules(names, optimizers, config, parts.target.mode, length)
