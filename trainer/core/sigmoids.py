"""Telling probabilities from logits by where they come from. Their values cannot: logits may lie between 0 and 1."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SIGMOIDS = (torch.sigmoid, Tensor.sigmoid, Tensor.sigmoid_, torch.special.expit, torch.nn.functional.sigmoid)

# The operations through which a sigmoid's outputs stay probabilities
_RESHAPING = (
    "View",
    "UnsafeView",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Select",
    "Permute",
    "Transpose",
    "Clamp",
    "ToCopy",
)


class SigmoidWatch(TorchFunctionMode):
    """The graph tells. For outputs that have none, as in an evaluation, a step is watched for its last sigmoid."""

    def __init__(self) -> None:
        super().__init__()
        self._last: Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in _SIGMOIDS:
            self._last = result.detach()
        return result

    def over_first_call(self, step: Callable[..., Any], is_needed: Callable[[], bool]) -> Callable[..., Any]:
        is_first = True

        def watched(*arguments: Any) -> Any:
            nonlocal is_first
            was_first, is_first, self._last = is_first, False, None
            if not (was_first and is_needed()):
                return step(*arguments)
            with self:
                return step(*arguments)

        return watched

    def has_given(self, outputs: Tensor) -> bool | None:
        """None if nothing tells."""
        if (node := outputs.grad_fn) is not None:
            while node is not None and node.name().startswith(_RESHAPING):
                node = node.next_functions[0][0]
            return node is not None and node.name().startswith("Sigmoid")
        if self._last is None or self._last.numel() != outputs.numel():
            return None
        return torch.equal(self._last.flatten().to(outputs), outputs.flatten()) or None
