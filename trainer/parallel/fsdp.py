"""Sharding a model over the processes with FSDP2."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainer.errors import SettingError
from trainer.parallel.reducers import Reducer


def refuse(reasons: dict[str, Any]) -> None:
    for reason, applies in reasons.items():
        if applies:
            raise SettingError(f'sharding="fsdp" cannot be combined with {reason}.')


def shard(model: nn.Module, device: torch.device, processes: int) -> Any:
    """Shard each repeated block on its own, and the rest with the model. Returns the device mesh."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    refuse({"a parameter without dimensions (give it the shape [1])": any(p.ndim == 0 for p in model.parameters())})
    mesh = init_device_mesh(device.type, (processes,))
    owners: dict[int, int] = {}
    for _, parameter in model.named_parameters(remove_duplicate=False):
        owners[id(parameter)] = owners.get(id(parameter), 0) + 1
    for block in _blocks(model):
        if all(owners[id(each)] == 1 for each in block.parameters()):  # tied weights must stay in one unit
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    # FSDP gathers the weights when the model is called. A step that bypasses `forward` is run through this instead.
    vars(model)["_run_gathered"] = lambda step, *args: step(*args)
    register_fsdp_forward_method(model, "_run_gathered")
    return mesh


def _blocks(module: nn.Module) -> list[nn.Module]:
    found = []
    for child in module.children():
        callable_block = type(child).forward is not nn.Module.forward and any(True for _ in child.parameters())
        found += [child] if isinstance(module, nn.ModuleList | nn.Sequential) and callable_block else _blocks(child)
    return found


def gathered(model: nn.Module, step: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: vars(model)["_run_gathered"](step, *args)


def reshard(model: nn.Module) -> None:
    """Undo the gathering that a forward pass without a backward pass leaves behind."""
    for module in model.modules():
        if callable(method := getattr(type(module), "reshard", None)):
            method(module)


class Sharded(Reducer):
    """FSDP reduces in every backward pass by itself."""

    in_flight = True
    needs_padding = True
