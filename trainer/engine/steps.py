"""The default step of a plain module or a task, and steps that the user has written as functions."""

import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from trainer.core import batches
from trainer.core.methods import own_method, parameter_names, takes_positional
from trainer.core.one_or_many import OneOrMany
from trainer.core.state import StepContext
from trainer.engine import results
from trainer.engine.protocols import ModelAdapter, Result, StepFunction
from trainer.errors import SettingError
from trainer.tasks import Task, count_labels, logits_of

log = logging.getLogger("trainer")


class Defaults:
    """What the trainer's override points do unless they are overridden."""

    def __init__(self, model: nn.Module, call: Callable[..., Any], task: Task | None, criteria: OneOrMany) -> None:
        self._call = call
        self._task = task
        self._criteria = criteria
        self._model_loss = own_method(model, "compute_loss")
        self._weigh = own_method(model, "batch_weight") or own_method(task, "batch_weight")
        self.split = own_method(model, "split_batch") or own_method(task, "split_batch") or batches.split
        self._warned = False
        self._looks_left = 100
        parameters = inspect.signature(model.forward).parameters.values()
        self._keywords = parameter_names(model.forward)
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._required = [p.name for p in parameters if p.default is p.empty and p.name in self._keywords]

    def weigh(self, batch: Any) -> float:
        weight = self._weigh(batch) if self._weigh else None
        if weight is None and self._looks_left:
            self._look_for_ignored_labels(batch)
        weight = batches.size_of(batch) if weight is None else weight
        if weight is None and not self._warned:
            self._warned = True
            log.warning("A %s has no size, so each batch counts as 1. Override batch_weight.", type(batch).__name__)
        return 1 if weight is None else weight

    def _look_for_ignored_labels(self, batch: Any) -> None:
        self._looks_left -= 1
        labels = batches.labels_of(batch)
        if (
            torch.is_tensor(labels)
            and labels.dtype is torch.int64
            and labels.is_cpu
            and count_labels(labels) < labels.numel()
        ):
            self._looks_left = 0
            log.warning(
                "Some labels are -100, but batches are weighted by their samples, so accumulation and means are off. "
                "Pass task=LanguageModel() or task=Classifier(), or override batch_weight to count the labels."
            )

    def forward(self, batch: Any) -> Any:
        if isinstance(batch, list | tuple):
            return self._call(batch[0]) if len(batch) < 3 else self._call(*batch[: len(self._required) or 1])
        named = batches.named_parts(batch)
        if named is None:
            return self._call(batch)
        if "label" in named and "labels" not in named and "labels" in self._keywords:
            named = {"labels" if key == "label" else key: value for key, value in named.items()}
        given = {key: value for key, value in named.items() if self._takes_any or key in self._keywords}
        if self._task is not None and "labels" not in self._required:
            given.pop("labels", None)  # or a Hugging Face model would compute a loss that nobody uses
        if missing := [name for name in self._required if name not in given]:
            inputs = [value for key, value in named.items() if key not in ("labels", "label")]
            if len(inputs) == len(self._required) == 1:
                return self._call(inputs[0])
            raise ValueError(
                f"The model's forward needs {missing}, but the batch has the keys {list(named)}. "
                "Rename them, or override Trainer.forward."
            )
        return self._call(**given)

    def labels(self, batch: Any) -> Any:
        labels = self._task.labels(batch) if self._task is not None else None
        return batches.labels_of(batch, len(self._required) or 1) if labels is None else labels

    def loss(self, outputs: Any, labels: Any) -> Any:
        if self._task is not None:
            return self._task.compute_loss(outputs, labels)
        if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            return outputs["loss"]
        if self._model_loss is not None:
            return self._model_loss(outputs, labels)
        if not self._criteria:
            raise ValueError(
                "There is no loss: the model returned none. Pass task= (such as Classifier()), criterion= or "
                "train_step=, or override compute_loss. If you override training_step, override evaluation_step too."
            )
        if labels is None:
            raise ValueError("The criterion needs labels: a batch with the key 'labels', or (inputs, labels).")
        logits = logits_of(outputs) if isinstance(outputs, Mapping) else None
        takes_tensors = logits is not None and type(self._criteria[0]).__module__.startswith("torch.")
        return self._criteria[0](logits if takes_tensors else outputs, labels)


def forward_step(
    forward: Callable[[Any], Any], compute_loss: Callable[[Any, Any], Any], labels_of: Callable[[Any], Any]
) -> StepFunction:
    def step(batch: Any) -> Result:
        labels = labels_of(batch)  # first, in case `forward` takes them out of the batch
        outputs = forward(batch)
        loss = compute_loss(outputs, labels)
        if loss is None:
            raise ValueError("compute_loss returned None. It must return the batch's mean loss.")
        return {"loss": loss, "logits": logits_of(outputs), "labels": labels, "outputs": outputs}

    return step


def function_step(function: object, name: str, trainer: object) -> StepFunction:
    if not callable(function) or not takes_positional(function, 2):
        raise SettingError(f"{name} must be a function of (batch, trainer).")
    return lambda batch: results.from_step(function(batch, trainer), name)


def for_each_optimizer(step: StepFunction, count: int, context: StepContext, adapter: ModelAdapter) -> StepFunction:
    """For evaluation, where no optimizer steps between the calls."""

    def each_in_turn(batch: Any) -> Result:
        parts = []
        for index in range(count):
            context.optimizer_idx = index
            parts.append(step(batch))
        context.optimizer_idx = 0
        return results.merged(parts, adapter.merge_outputs)

    return step if count == 1 else each_in_turn
