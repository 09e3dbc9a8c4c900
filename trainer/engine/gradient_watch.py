"""Noticing that a step written by the user does the trainer's part: `loss.backward()`, `step()` or `zero_grad()`."""

import operator

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from trainer.core.torch_internals import version_of
from trainer.engine.attempt import Attempt
from trainer.optim.optimization import Optimization

FOREIGN_GRADIENTS = (
    "Gradients arrived through a backward pass that the trainer did not see, so it cannot weight, unscale or share "
    "them. Call {} instead of loss.backward()."
)
_gradient_of = operator.attrgetter("grad")


class GradientWatch:
    """Between `note` and `check`, the gradients must stay as they are. Its hooks exist only during an update."""

    def __init__(self, optimization: Optimization) -> None:
        self._optimization = optimization
        self._parameters: list[Tensor] = []
        self._noted: list[tuple[int, int] | None] = []
        self._handles: list[RemovableHandle] = []

    def begin(self, attempt: Attempt) -> None:
        def refuse_early_step(*_: object) -> None:
            if not attempt.is_stepping:
                raise RuntimeError(
                    "The step called optimizer.step(), which the trainer does as well. Leave it out, override "
                    "optimization_step, or run the whole cycle in TrainerModel.optimize."
                )

        self._parameters = self._optimization.all_parameters()
        optimizers = [each for each in self._optimization.optimizers if isinstance(each, Optimizer)]
        self._handles = [each.register_step_pre_hook(refuse_early_step) for each in optimizers]

    def end(self) -> None:
        while self._handles:
            self._handles.pop().remove()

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
