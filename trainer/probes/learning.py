"""Whether the parameters that get a gradient move."""

import functools

import torch
from torch import Tensor, nn

from trainer.core.checksums import checksum, has_checksum
from trainer.core.weights import local_part, plain_parameters
from trainer.optim.master_weights import MASTER
from trainer.optim.optimization import Optimization
from trainer.parallel.processes import Processes


class LearningWatch:
    """A few updates may be too small to show in a float32 weight, so one counts as learning if its group does."""

    def __init__(self, modules: list[nn.Module], optimization: Optimization, processes: Processes) -> None:
        self._modules = modules
        self._optimization = optimization
        self._processes = processes
        self._watched: dict[str, tuple[Tensor, int]] = {}  # each with its first checksum
        self._with_gradient: set[str] = set()
        self._first_rates: list[float] | None = None

    def before_update(self) -> None:
        """A parameter may have been thawed, or have got its shape."""
        self._optimization.reached.look_again()
        self._first_rates = self._first_rates or self._optimization.rates()
        for place, module in enumerate(self._modules):
            for own, parameter in plain_parameters(module).items():
                name = f"{type(module).__name__}.{own}" if place else own
                if name not in self._watched and parameter.requires_grad and has_checksum(parameter):
                    self._watched[name] = (parameter, checksum(parameter))
                    parameter.register_post_accumulate_grad_hook(functools.partial(self._note_gradient, name))

    def _note_gradient(self, name: str, parameter: Tensor) -> None:
        if (
            name not in self._with_gradient
            and parameter.grad is not None
            and local_part(parameter.grad).to_dense().any()
        ):
            self._with_gradient.add(name)

    def finding(self) -> tuple[str | None, str] | None:
        """The first parameter that does not learn, and why. Every process must call it."""
        optimization = self._optimization
        reached = set().union(*self._processes.gather(self._with_gradient))
        moved = {id(each) for each, first in self._watched.values() if checksum(each) != first}
        groups = {
            id(each): (index, group)
            for index, optimizer in enumerate(optimization.optimizers)
            for group in optimizer.param_groups
            for each in group["params"]
        }
        is_warming = [now > first for now, first in zip(optimization.rates(), self._first_rates or (), strict=False)]
        for name, (parameter, _) in self._watched.items():
            if id(parameter) in moved or not (name in reached or parameter in optimization.reached):
                continue
            if id(parameter) not in groups:
                return name, "No optimizer has it: add it to one, or freeze it with requires_grad_(False)."
            index, group = groups[id(parameter)]
            if is_warming[index]:
                continue
            has_master = MASTER in getattr(optimization.optimizers[index], "state", {}).get(parameter, ())
            if parameter.dtype in (torch.float16, torch.bfloat16) and not has_master:
                return (
                    name,
                    f"Its updates are rounded away in {parameter.dtype}: load it in float32, with mixed_precision.",
                )
            is_adding_up = has_master and group.get("lr")  # in its float32 copy, until that shows in bf16
            if not (is_adding_up or any(id(each) in moved for each in group["params"])):
                return (
                    name,
                    f"Its rate is {float(group.get('lr') or 0):.3g}: check lr, the schedule and scheduler_after_epoch.",
                )
        if self._watched and not (moved or reached):
            return None, "No parameter gets a gradient: check that the loss depends on the model."
        return None
