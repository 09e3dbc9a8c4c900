"""Optimizers and schedulers by name."""

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import lr_scheduler

from trainer import schedulers
from trainer.core.methods import takes_positional
from trainer.core.one_or_many import OneOrMany
from trainer.core.weights import has_sparse_gradients
from trainer.errors import SettingError, listed, unknown
from trainer.settings.values import BOOLEANS, parse_number

log = logging.getLogger("trainer")

# Where a scheduler's constructor takes the length of the run.
LENGTH_ARGUMENTS = {
    "WarmupCosine": "total_steps",
    "WarmupLinear": "total_steps",
    "WarmupStableDecay": "total_steps",
    "WarmupConstant": "total_steps",
    "OneCycleLR": "total_steps",
    "CosineAnnealingLR": "T_max",
    "PolynomialLR": "total_iters",
}


# Hezar's. Most of its names are torch's without the LR.
_OTHER_NAMES = {"reduceonplateau": "reducelronplateau", "cosineanealing": "cosineannealinglr", "sdg": "sgd"}


def _find(kind: str, name: str, classes: Mapping[str, type]) -> type:
    word = name.lower().replace("_", "").replace("-", "")
    for known, cls in classes.items():
        if known.lower() in (word, f"{word}lr", _OTHER_NAMES.get(word)):
            return cls
    raise SettingError(unknown(kind, name, classes))


def _subclasses_in(module: Any, base: type) -> dict[str, type]:
    found = {name: each for name, each in vars(module).items() if isinstance(each, type) and issubclass(each, base)}
    return {name: each for name, each in found.items() if each is not base and not name.startswith("_")}


def optimizer_class(name: str) -> type:
    return _find("optimizer", name, _subclasses_in(torch.optim, torch.optim.Optimizer))


def scheduler_class(name: str) -> type:
    base = lr_scheduler.LRScheduler
    return _find("lr_scheduler", name, _subclasses_in(lr_scheduler, base) | _subclasses_in(schedulers, base))


def _read(value: Any, parameter: inspect.Parameter, setting: str) -> Any:
    """Text from a file or flag, as the constructor expects it. To Python, "no" would be true."""
    if type(value) in (list, tuple):
        return type(value)(parse_number(each) if isinstance(each, str) else each for each in value)
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if isinstance(parameter.default, tuple) and word[:1] + word[-1:] in ("()", "[]"):  # as Python writes one
        return tuple(parse_number(each) for each in word[1:-1].split(",") if each.strip())
    if parameter.default is None and word in ("none", "null"):
        return None
    if isinstance(parameter.default, bool) or "bool" in str(parameter.annotation):
        if word not in BOOLEANS:
            raise SettingError(f"{setting}: {parameter.name} must be true or false, not {value!r:.80}.")
        return BOOLEANS[word]
    number = value if isinstance(parameter.default, str) else parse_number(value)
    if isinstance(number, str) and parameter.name.endswith("_steps"):
        raise SettingError(f"{setting}: {parameter.name} must be a number, without a unit, not {value!r:.80}.")
    return number


def _construct(cls: type, first: Any, arguments: Mapping[str, Any], setting: str) -> Any:
    accepted = dict(list(inspect.signature(cls).parameters.items())[1:])
    for name in arguments.keys() - accepted:
        raise SettingError(f"{setting}: " + unknown(f"{cls.__name__} argument", name, accepted))
    arguments = {name: _read(value, accepted[name], setting) for name, value in arguments.items()}
    try:
        return cls(first, **arguments)
    except (TypeError, ValueError) as error:
        raise SettingError(f"{cls.__name__} cannot be built from {setting}={dict(arguments)}: {error}") from error


def make_optimizer(cls: type, arguments: Mapping[str, Any] | None, lr: float, parameters: Iterable[Any]) -> Any:
    arguments = {"lr": lr, **(arguments or {})}
    if isinstance(arguments.get("betas"), list):
        arguments["betas"] = tuple(float(beta) for beta in arguments["betas"])
    return _construct(cls, list(parameters), arguments, "optimizer_params")


def decaying_matrices_only(cls: type, arguments: Mapping[str, Any], lr: float, parameters: list[nn.Parameter]) -> Any:
    """An optimizer with two groups: the matrices, and the rest without weight decay."""
    if any(map(nn.parameter.is_lazy, parameters)):
        raise SettingError('weight_decay_on="matrices" needs the shapes of lazy layers. Run the model once first.')
    matrices, others = ([each for each in parameters if (each.ndim > 1) == wanted] for wanted in (True, False))
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
    optimizer = make_optimizer(cls, arguments, lr, [group for group in groups if group["params"]])
    if not optimizer.defaults.get("weight_decay"):
        log.warning("weight_decay_on has no effect, as the optimizer has no weight decay. Set it in optimizer_params.")
    return optimizer


def parameters_of_criteria(criteria: Iterable[nn.Module], model: nn.Module) -> list[nn.Parameter]:
    """Their own, such as class centres. A network inside one may be meant to learn, or to judge as it is."""
    in_model = set(model.parameters())
    found: dict[nn.Parameter, None] = {}
    for criterion in criteria:
        lists = [each for each in criterion.children() if isinstance(each, nn.ParameterList | nn.ParameterDict)]
        own = [each for holder in (criterion, *lists) for each in holder.parameters(recurse=False)]
        found |= dict.fromkeys(each for each in own if each not in in_model)
        named = criterion.named_parameters()
        if inner := [name for name, each in named if each.requires_grad and each not in found and each not in in_model]:
            raise SettingError(
                f"The criterion {type(criterion).__name__} has a module with trainable parameters: {listed(inner)}. "
                "Freeze it with requires_grad_(False), or pass an optimizer that has all that is to be trained."
            )
    return list(found)


def is_function(given: object) -> bool:
    return callable(given) and not (isinstance(given, type) or hasattr(given, "param_groups"))


def from_function(make: Callable[[nn.Module], Any], model: nn.Module) -> OneOrMany:
    try:
        return checked_optimizers(make(model))
    except TypeError as error:
        error.add_note("A function in optimizer= is called with the model: lambda model: AdamW(model.parameters())")
        raise


def fused_if_possible(cls: type, arguments: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """Add `fused=True` for Adam and AdamW, where it takes a third of the time, unless the user has chosen."""
    chosen = arguments.keys() & {"fused", "foreach", "differentiable", "capturable"}
    dense = not has_sparse_gradients(model)
    suited = all(p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in model.parameters())
    fusable = cls in (torch.optim.Adam, torch.optim.AdamW)
    return {**arguments, "fused": True} if fusable and dense and suited and not chosen else dict(arguments)


def single_value(setting: str, value: Any) -> Any:
    """The value of a setting that may be a list, for the one optimizer that the trainer can build."""
    if not isinstance(value, list):
        return value
    if len(value) > 1:
        raise SettingError(
            f"{setting} has {len(value)} values, but only the model knows which parameters each is for. "
            "Define get_optimizer on the model, or pass optimizer=[...]."
        )
    return value[0] if value else None


def checked_optimizers(given: Any) -> OneOrMany:
    optimizers = OneOrMany.of(given)
    for each in optimizers or [given]:
        if isinstance(each, type) or not all(hasattr(each, name) for name in ("param_groups", "step", "state_dict")):
            raise SettingError(
                f"optimizer must be a name, an optimizer, a list or a function of the model, not {each!r:.80}."
            )
    return optimizers


def refuse_other_protocols(optimizer: Any, steps_it: bool, saves_it: bool) -> None:
    """What would otherwise fail at the first step or save."""
    name = type(optimizer).__name__
    takes_two_passes = all(hasattr(optimizer, each) for each in ("first_step", "second_step"))
    step = getattr(type(optimizer), "step", None)  # a scheduler's wrapper on the object has another signature
    if steps_it and (takes_two_passes or (inspect.isfunction(step) and not takes_positional(step, 1))):
        raise SettingError(
            f"{name} evaluates the loss more than once in a step, so the trainer cannot step it. Run the cycle "
            "yourself, in TrainerModel.optimize."
        )
    if saves_it and hasattr(optimizer, "consolidate_state_dict"):
        raise SettingError(
            f"{name} spreads its state over the processes, so a checkpoint cannot hold it. Name a plain optimizer, and "
            'set sharding="fsdp" to spread its state.'
        )


def refuse_ambiguous_schedule(name: object, arguments: Mapping[str, Any] | None) -> None:
    if name == "linear" and not arguments:
        raise SettingError(
            "lr_scheduler='linear' is a decay to zero in Transformers, and a rise from a third of the rate in torch. "
            "Write 'WarmupLinear' for the first, or 'LinearLR' for the second."
        )


def make_scheduler(name: str, arguments: Mapping[str, Any] | None, optimizer: Any) -> Any:
    defaults = {"factor": 1.0} if name.lower() == "constant" else {}  # ConstantLR's own would start at a third
    return _construct(scheduler_class(name), optimizer, {**defaults, **(arguments or {})}, "lr_scheduler_params")
