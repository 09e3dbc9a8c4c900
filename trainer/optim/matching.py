"""Matching saved optimizer state to parameters by name. torch matches by place, and checks no shape."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from trainer.core.weights import laid_out_like, plain_parameters
from trainer.optim.master_weights import MASTER, is_torchs

Layout = list[list[tuple[str | None, list[int] | None]]]  # by group: each parameter's name and shape, where it has them

_SHAPED_LIKE_PARAMETER = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")


def parameters_by_name(modules: Sequence[nn.Module]) -> dict[str, nn.Parameter]:
    """`modules` are the model, then the criteria."""
    return {
        f"criterion {place}.{name}" if place else name: parameter
        for place, module in enumerate(modules)
        for name, parameter in plain_parameters(module).items()
    }


def layouts_of(optimizers: Sequence[Any], modules: Sequence[nn.Module]) -> list[Layout]:
    names = {id(parameter): name for name, parameter in parameters_by_name(modules).items()}

    def describe(parameter: torch.Tensor) -> tuple[str | None, list[int] | None]:
        return names.get(id(parameter)), None if nn.parameter.is_lazy(parameter) else list(parameter.shape)

    return [[[describe(each) for each in group["params"]] for group in own.param_groups] for own in optimizers]


def places_in(saved: Layout, own: Layout) -> list[list[int]]:
    """By group, where each of our parameters stood in the saved one. Raises a ValueError if they are others."""
    if [len(group) for group in saved] != [len(group) for group in own]:
        raise ValueError(
            f"the groups had {[len(each) for each in saved]} parameters, and have {[len(each) for each in own]}"
        )
    places = []
    for before, now in zip(saved, own, strict=True):
        by_name = {name: place for place, (name, _) in enumerate(before) if name is not None}
        named = {name for name, _ in now}
        unnamed = iter(place for place, (name, _) in enumerate(before) if name is None or name not in named)
        places.append([by_name[name] if name in by_name else next(unnamed) for name, _ in now])
        for (name, shape), place in zip(now, places[-1], strict=True):
            earlier_name, earlier_shape = before[place]
            if name and earlier_name and name != earlier_name:
                raise ValueError(f"a group that had {earlier_name} now has {name}")
            if None not in (shape, earlier_shape) and shape != earlier_shape:
                raise ValueError(
                    f"{name or 'a tensor outside the model'} had the shape {earlier_shape}, and has {shape}"
                )
    return places


def reordered(state: Any, places: list[list[int]]) -> Any:
    """An optimizer's state, with each group's parameters in our order."""
    if all(own == sorted(own) for own in places):
        return state
    if not isinstance(state, Mapping) or "param_groups" not in state:
        raise ValueError("its parameters are in another order, and its state has a form of its own")
    groups = [
        {**group, **{key: [group[key][place] for place in own] for key in ("params", "param_names") if key in group}}
        for group, own in zip(state["param_groups"], places, strict=True)
    ]
    return {**state, "param_groups": groups}


def check_moments(optimizer: Any) -> None:
    """For a checkpoint without names. A fused kernel would write past the end of a moment that is too small."""
    if is_torchs(optimizer):
        for parameter, moments in optimizer.state.items():
            for name in _SHAPED_LIKE_PARAMETER if not nn.parameter.is_lazy(parameter) else ():
                if isinstance(value := moments.get(name), torch.Tensor) and value.shape != parameter.shape:
                    raise ValueError(
                        f"a parameter of shape {list(parameter.shape)} would get {name} of {list(value.shape)}"
                    )


def restore_precision(optimizer: Any, state: Any, with_masters: Sequence[torch.Tensor]) -> None:
    """torch casts each tensor that it loads to its parameter's type. A master copy or 8-bit state has its own.

    In torch's optimizers, only the parameters `with_masters` have such state.
    """
    if not (isinstance(state, Mapping) and "param_groups" in state and isinstance(optimizer, torch.optim.Optimizer)):
        return
    wanted = {id(each) for each in with_masters}
    for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
        for parameter, key in zip(group["params"], saved["params"], strict=False):
            moments = optimizer.state.get(parameter, {})
            if is_torchs(optimizer) and not (id(parameter) in wanted and MASTER in moments):
                moments.pop(MASTER, None)
                continue
            for name, value in state.get("state", {}).get(key, {}).items():
                loaded = moments.get(name)
                if isinstance(value, torch.Tensor) and isinstance(loaded, torch.Tensor) and loaded.dtype != value.dtype:
                    moments[name] = laid_out_like(loaded, value).clone()
