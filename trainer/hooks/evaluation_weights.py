"""The weights that are measured and shipped, where those are not the ones being trained."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from trainer.core.modes import taking_trained_state, trained_state
from trainer.core.weights import laid_out_like, load_plain_state, plain_tensors, with_averages
from trainer.hooks.dispatcher import Dispatcher
from trainer.optim.modes import OptimizerModes


class EvaluationWeights:
    """A hook's average if there is one, else what the optimizers' `eval()` gives. Reading them changes nothing."""

    def __init__(self, model: nn.Module, hooks: Dispatcher, optimizer_modes: OptimizerModes) -> None:
        self._model = model
        self._hooks = hooks
        self._optimizer_modes = optimizer_modes
        self.best_restored_at: int | None = None  # the step at which the best model's weights were last loaded

    def overrides(self) -> Mapping[str, Tensor]:
        """The parameters that differ, by name."""
        return self._hooks.averaged_weights() or self._optimizer_modes.evaluation_weights()

    def model_state(self) -> dict[str, Any]:
        return with_averages(self._model, trained_state(self._model), self.overrides())

    def load(self, weights: Mapping[str, Any]) -> None:
        """Make these the model's weights, and those that are measured and shipped."""
        self._optimizer_modes.eval()
        with taking_trained_state(self._model):
            load_plain_state(self._model, weights)
        parameters = plain_tensors(self._model)
        for name, average in (self._hooks.averaged_weights() or {}).items():
            average.copy_(laid_out_like(average, weights.get(name, parameters[name].detach())))
