"""Which parameters a loss depends on."""

from torch import Tensor

from trainer.core.autograd import nodes_behind


class Reach:
    """With several optimizers, backward fills only one's gradients. The graph tells which others it would have."""

    def __init__(self) -> None:
        self._found: set[int] = set()
        self._seen: set[int] | None = None  # the optimizers whose loss has been looked at; None if none need be

    def look_again(self) -> None:
        self._seen = set()

    def look_at(self, loss: Tensor, optimizer_idx: int) -> None:
        if self._seen is not None and optimizer_idx not in self._seen:
            self._seen.add(optimizer_idx)
            self._found |= {id(node.variable) for node in nodes_behind(loss) if hasattr(node, "variable")}

    def __contains__(self, parameter: Tensor) -> bool:
        return id(parameter) in self._found
