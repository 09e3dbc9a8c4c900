"""Parameters that several optimizers have, each of which must get only the gradients of its own loss."""

from collections import Counter
from collections.abc import Callable

from torch import Tensor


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
