"""A model's `optimize`, `train_step` and `eval_step`, which return `(outputs, losses)`, as steps of the engine."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from trainer.core.methods import own_method, parameter_names, takes_positional
from trainer.core.one_or_many import OneOrMany
from trainer.core.state import StepContext
from trainer.engine.results import Result
from trainer.engine.steps import Step, StepFunction, for_each_optimizer
from trainer.errors import SettingError

if TYPE_CHECKING:
    from trainer.coqui.adapters import Coqui04Adapter


class ModelSteps:
    """Binds the model's step methods to their criteria. A method with the wrong signature is refused at once."""

    def __init__(self, adapter: "Coqui04Adapter", criteria: OneOrMany, optimizers: int, context: StepContext) -> None:
        self._adapter = adapter
        self._criteria = criteria
        self._optimizers = optimizers
        self._context = context

    def step(self) -> Step | None:
        """None if the model does not say how it is trained."""
        optimize = own_method(self._adapter.model, "optimize")
        train_step = own_method(self._adapter.model, "train_step")
        if optimize is not None:
            evaluate = self.evaluation(train_step)
            return Step(self._with_trainer(optimize), evaluate, "the model's optimize", is_manual=True)
        if train_step is not None:
            evaluate = self.evaluation(train_step)
            return Step(self._with_criterion(train_step), evaluate, "the model's train_step")
        return None

    def evaluation(self, fallback: Callable[..., Any] | None = None) -> StepFunction | None:
        method = own_method(self._adapter.model, "eval_step") or fallback
        if method is None:
            return None
        if parameter_names(method)[1:] == ["trainer"]:
            return self._with_trainer(method)
        if takes_positional(method, 3):
            return for_each_optimizer(self._with_criterion(method), self._optimizers, self._context, self._adapter)
        return self._with_criterion(method, once=True)

    def _with_trainer(self, method: Callable[..., Any]) -> StepFunction:
        return lambda batch: _as_result(method(batch, self._adapter.trainer), method.__name__)

    def _with_criterion(self, method: Callable[..., Any], once: bool = False) -> StepFunction:
        name = getattr(method, "__name__", "The step")
        several = self._optimizers > 1 and not once
        indexed = several or not takes_positional(method, 2)
        if not takes_positional(method, 3 if indexed else 2):
            raise SettingError(f"The model's {name} must take (batch, criterion{', optimizer_idx' * several}).")

        def step(batch: Any) -> Result:
            index = self._context.optimizer_idx
            criterion = self._adapter.criterion(self._criteria, index if several else None)
            return _as_result(method(batch, criterion, index) if indexed else method(batch, criterion), name)

        return step


def _as_result(returned: Any, source: str) -> Result:
    """A model's `(outputs, losses)`, as a result. Empty losses mean that this step has none."""
    if not (isinstance(returned, tuple | list) and len(returned) == 2 and isinstance(returned[1], Mapping | None)):
        raise TypeError(f"{source} must return (outputs, losses), where losses is a dict such as {{'loss': loss}}.")
    outputs, losses = returned
    result = {name: _squeezed(value) for name, value in losses.items()} if losses else {"loss": None}
    result["outputs"] = outputs
    return result


def _squeezed(value: Any) -> Any:
    return value.reshape(()) if isinstance(value, torch.Tensor) and value.ndim and value.numel() == 1 else value
