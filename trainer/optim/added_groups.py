"""Parameter groups that were added in mid-run, as when a backbone is thawed."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from trainer.optim.matching import Layout, parameters_by_name


def follow(optimizer: Any, built_with: int, saved: Layout, modules: Sequence[nn.Module]) -> None:
    """Give the optimizer the groups that it had at a checkpoint. Their settings come with its state."""
    del optimizer.param_groups[max(len(saved), built_with) :]
    parameters = parameters_by_name(modules)
    has_names = any("param_names" in group for group in optimizer.param_groups)
    for group in saved[len(optimizer.param_groups) :]:
        if missing := [name for name, _ in group if name not in parameters]:
            raise ValueError(f"a group that was added later has {missing[0] or 'a tensor outside the model'}")
        named = [(name, parameters[str(name)]) for name, _ in group]
        optimizer.add_param_group({"params": named if has_names else [each for _, each in named]})
    if len(saved) > built_with:
        vars(optimizer)["add_param_group"] = functools.partial(_add_unless_there, optimizer)


def drop_gradients(groups: Sequence[dict[str, Any]]) -> None:
    """Parameters that no optimizer had may have summed up those of all steps so far."""
    for group in groups:
        for parameter in group["params"]:
            parameter.grad = None


def lack_names(layout: Layout, built_with: Sequence[object]) -> bool:
    return any(name is None for group in layout[len(built_with) :] for name, _ in group)


def _add_unless_there(optimizer: Any, param_group: dict[str, Any]) -> None:
    """A continued run fires its opening events again, and so meets the code that has added a group."""
    given = param_group["params"]
    given = [given] if isinstance(given, Tensor) else list(given)
    wanted = [id(each[1] if isinstance(each, tuple) else each) for each in given]
    if not any(wanted == [id(each) for each in group["params"]] for group in optimizer.param_groups):
        type(optimizer).add_param_group(optimizer, param_group | {"params": given})
