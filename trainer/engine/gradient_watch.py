"""Noticing that a step written by the user does the trainer's part: `loss.backward()`, `step()` or `zero_grad()`."""

import operator

from torch.optim import Optimizer

from trainer.core.torch_internals import version_of
from trainer.optim.optimization import Optimization

FOREIGN_GRADIENTS = (
    "Gradients arrived through a backward pass that the trainer did not see, so it cannot weight, unscale or share "
    "them. Call {} instead of loss.backward()."
)
_gradient_of = operator.attrgetter("grad")


class GradientWatch:
    """Between `note` and `check`, the gradients must stay as they are. Its hooks exist only during an update."""

    def __init__(self, optimization: Optimization) -> None:
        self.allows_steps = False
        self._parameters = optimization.all_parameters()
        self._noted: list[tuple[int, int] | None] = []
        optimizers = [each for each in optimization.optimizers if isinstance(each, Optimizer)]
        self._handles = [each.register_step_pre_hook(self._refuse_early_step) for each in optimizers]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _refuse_early_step(self, *arguments: object) -> None:
        if not self.allows_steps:
            raise RuntimeError(
                "The step called optimizer.step(), which the trainer does as well. Leave it out, override "
                "optimization_step, or run the whole cycle in TrainerModel.optimize."
            )

    def note(self) -> None:
        self._noted = self._stamps()

    def check(self, may_add: bool) -> None:
        """`may_add` says that further gradients need no weighting, unscaling or sharing."""
        if (stamps := self._stamps()) == self._noted:
            return
        if any(now is None and before is not None for now, before in zip(stamps, self._noted, strict=False)):
            raise RuntimeError("The step cleared gradients that this update needs. Leave zero_grad to the trainer.")
        if not may_add:
            raise RuntimeError(FOREIGN_GRADIENTS.format("trainer.backward(loss), or just return the loss,"))

    def _stamps(self) -> list[tuple[int, int] | None]:
        return [None if each is None else (id(each), version_of(each)) for each in map(_gradient_of, self._parameters)]
