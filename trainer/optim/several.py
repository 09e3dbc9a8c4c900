"""Several optimizers: each gets only the gradients of its own loss, and needs to know which parameters that reaches."""

from collections import Counter
from collections.abc import Callable

from torch import Tensor

from trainer.core.torch_internals import nodes_behind


class SharedGradients:
    """Holds each optimizer's gradients for such parameters while another one uses `.grad`. Empty between updates."""

    def __init__(self, parameters_of: Callable[[int], list[Tensor]], optimizers: int) -> None:
        self._parameters_of = parameters_of
        self._optimizers = optimizers
        self._sizes: list[int] = []
        self._shared: list[list[Tensor]] = [[]] * optimizers
        self._held: dict[int, list[Tensor | None]] = {}

    def swap(self, index: int) -> None:
        """Exchange `.grad` with this optimizer's own gradients."""
        if not (shared := self._shared[index]):
            return
        held = self._held.get(index) or [None] * len(shared)
        self._held[index] = [each.grad for each in shared]
        for parameter, gradient in zip(shared, held, strict=True):
            parameter.grad = gradient

    def held(self) -> list[Tensor | None]:
        return [each for own in self._held.values() for each in own]

    def clear(self) -> None:
        self._held.clear()

    def find(self) -> None:
        """Before an update, since an optimizer may have got more parameters."""
        everyones = [self._parameters_of(each) for each in range(self._optimizers)]
        if (sizes := [len(own) for own in everyones]) != self._sizes:
            owners = Counter(id(each) for own in everyones for each in own)
            self._shared = [[each for each in own if owners[id(each)] > 1] for own in everyones]
            self._sizes = sizes


class ReachedParameters:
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
