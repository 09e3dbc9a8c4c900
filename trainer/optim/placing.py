"""State that an optimizer had before its parameters were moved to the device."""

import functools
from typing import Any

import torch
from torch.optim import Optimizer

from trainer.core import batches


def move_state_to_parameters(optimizer: Any) -> None:
    """As `load_state_dict` would place it, and without changing any type."""
    for inner in (each for each in getattr(optimizer, "__dict__", {}).values() if isinstance(each, Optimizer)):
        move_state_to_parameters(inner)
    states = getattr(optimizer, "state", {})
    for group in optimizer.param_groups:
        counts_on_host = not (group.get("fused") or group.get("capturable"))
        for parameter in (each for each in group["params"] if not each.is_cpu and each in states):
            state, move = states[parameter], functools.partial(_moved, parameter.device)
            for name in (name for name in state if name != "step" or not counts_on_host):
                state[name] = batches.map_tensors(state[name], move)


def _moved(device: torch.device, leaf: Any) -> Any:
    return leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf
