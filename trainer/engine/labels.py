"""Finding a batch's labels."""

import inspect
from typing import Any

from torch import nn

from trainer.core import batches
from trainer.core.methods import parameter_names
from trainer.tasks import LanguageModel, Task


class Labels:
    """The one way in which the loss, the batch's weight and the metrics find them."""

    def __init__(self, model: nn.Module, task: Task | None) -> None:
        names = parameter_names(model.forward)
        parameters = inspect.signature(model.forward).parameters.values()
        self.required_inputs = [each.name for each in parameters if each.default is each.empty and each.name in names]
        self._task = task
        self._task_comes_first = task is not None and getattr(task.labels, "__func__", None) not in (
            Task.labels,
            LanguageModel.labels,
        )

    def of(self, batch: Any) -> Any:
        """What the user's own task says, else those in the usual place, else those that the task derives."""
        usual = batches.labels_of(batch, len(self.required_inputs) or 1)
        if self._task is None or (usual is not None and not self._task_comes_first):
            return usual
        own = self._task.labels(batch)
        return usual if own is None else own
