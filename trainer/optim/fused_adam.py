"""Calling the kernel of torch's fused Adam directly, on a CPU.

`Adam.step` sorts and checks its tensors at each call, which takes a tenth of a small model's step.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW

from trainer.core import torch_internals

_IS_TESTED_TORCH = torch.__version__ < "2.14"  # a later one may have options that this file would ignore
_TORCHS_FILES = {inspect.getfile(each) for each in (torch.optim.Optimizer, Adam, AdamW)}


def step(optimizer: Any) -> bool:
    """Do what the optimizer's own `step` would, bit for bit. Returns False, with nothing done, for any unusual case.

    The caller must have ruled out step hooks and a `step` set on the instance, as `torch_internals.step` does.
    """
    kind = type(optimizer)
    if not (_IS_TESTED_TORCH and (kind is Adam or kind is AdamW) and _is_torchs_own(kind.step)):
        return False
    if hasattr(optimizer, "grad_scale") or hasattr(optimizer, "found_inf"):  # a gradient scaler's instructions
        return False
    groups = optimizer.param_groups
    work = [_parameters_and_states(group, optimizer.state) for group in groups]
    if None in work:
        return False
    with torch.no_grad():
        for group, own in zip(groups, work, strict=True):
            if own and own[0]:
                torch_internals.fused_adam(*own, group, group.get("decoupled_weight_decay", kind is AdamW))
    return True


@functools.cache
def _is_torchs_own(method: Callable[..., Any]) -> bool:
    """Whether nobody has replaced or wrapped it."""
    inner = getattr(method, "__wrapped__", None)
    file = getattr(getattr(method, "__code__", None), "co_filename", None)
    return file in _TORCHS_FILES and (inner is None or _is_torchs_own(inner))


def _parameters_and_states(
    group: dict[str, Any], state: dict[Tensor, dict[str, Tensor]]
) -> tuple[list[Tensor], list[dict[str, Tensor]]] | None:
    """Of those with a gradient. None if one of them has no state yet, or the group is unusual."""
    settings = (group["lr"], *group["betas"])
    if not group["fused"] or group["amsgrad"] or group["differentiable"] or Tensor in map(type, settings):
        return None
    parameters: list[Tensor] = []
    states = []
    for each in group["params"]:
        if (gradient := each.grad) is not None:
            own = state.get(each)
            if not own or type(each) is not nn.Parameter or not each.is_cpu or gradient.is_sparse:
                return None
            parameters.append(each)
            states.append(own)
    return parameters, states
