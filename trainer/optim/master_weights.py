"""Float32 copies of bf16 parameters. With 8 bits of precision, a weight would round most updates away."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

MASTER = "master_weights"  # the copy's key in the optimizer's state, with which it is saved


def is_torchs(optimizer: object) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def can_step_copies(optimizer: object) -> bool:
    """Other libraries' optimizers may keep their own."""
    return is_torchs(optimizer) and not isinstance(optimizer, torch.optim.LBFGS)


@contextlib.contextmanager
def stepping_copies(optimizer: Any) -> Iterator[None]:
    """In this block `optimizer.step()` steps the copies, whoever calls it, and the model gets them rounded."""
    swapped: list[tuple[list[Tensor], int, Tensor]] = []  # a group's parameters, a place in them, and its own

    def swap_in(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(args) > 1 or kwargs.get("closure"):  # it would give its gradients to the model's parameters
            return
        for parameters in (group["params"] for group in optimizer.param_groups):
            for place, parameter in enumerate(parameters):
                if parameter.dtype is torch.bfloat16 and parameter.grad is not None:
                    master = _master_of(parameter, parameter.grad, optimizer.state[parameter])
                    optimizer.state[master] = optimizer.state[parameter]
                    parameters[place] = master
                    swapped.append((parameters, place, parameter))

    def swap_out(*_: object) -> None:
        while swapped:
            parameters, place, parameter = swapped.pop()
            master, parameters[place] = parameters[place], parameter
            master.grad = None
            parameter.detach().copy_(master)
            if state := optimizer.state.pop(master):  # it is empty if the first step has failed
                state[MASTER] = master

    with optimizer.register_step_pre_hook(swap_in), optimizer.register_step_post_hook(swap_out):
        try:
            yield
        finally:
            swap_out()


def _master_of(parameter: Tensor, gradient: Tensor, state: dict[str, Any]) -> Tensor:
    """The copy with its gradient, taken out of `state`: an optimizer sets up only a state that is empty."""
    value, earlier = parameter.detach(), state.get(MASTER)
    if earlier is None or earlier.shape != value.shape:
        master = value.float()
    else:  # a value that was set since, as by clipping or loading weights, wins
        master = torch.where(earlier.to(value.dtype) == value, earlier, value)
    master.grad = gradient.float()
    state.pop(MASTER, None)
    state.update({name: each.float() for name, each in state.items() if getattr(each, "dtype", None) is value.dtype})
    return master
