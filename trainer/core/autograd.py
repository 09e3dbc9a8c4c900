"""Walking the graph of a loss."""

from typing import Any

from torch import Tensor


def nodes_behind(loss: Tensor) -> set[Any]:
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen
