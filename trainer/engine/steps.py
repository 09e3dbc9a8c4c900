"""The ways to write a step, resolved once into one small object."""

import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainer.coqui.adapters import Coqui04Adapter, own_method, parameter_names, takes_positional
from trainer.core import batches
from trainer.core.one_or_many import OneOrMany
from trainer.core.state import StepContext
from trainer.engine import results
from trainer.errors import SettingError
from trainer.tasks import Task, count_labels, logits_of

log = logging.getLogger("trainer")

StepFunction = Callable[[Any], dict[str, Any]]


class Defaults:
    """What the trainer's override points do unless they are overridden."""

    def __init__(
        self, model: nn.Module, call: Callable[..., Any], task: Task | None, criteria: OneOrMany, device: torch.device
    ) -> None:
        self._call = call
        self._task = task
        self._criteria = criteria
        self._device = device
        self._model_loss = own_method(model, "compute_loss")
        self._format = own_method(model, "format_batch")
        self._format_on_device = own_method(model, "format_batch_on_device")
        self._weigh = own_method(model, "batch_weight") or own_method(task, "batch_weight")
        self.split = own_method(model, "split_batch") or own_method(task, "split_batch") or batches.split
        self._warned = False
        self._looks_left = 100
        parameters = inspect.signature(model.forward).parameters.values()
        self._keywords = parameter_names(model.forward)
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._required = [p.name for p in parameters if p.default is p.empty and p.name in self._keywords]

    def prepare(self, batch: Any) -> Any:
        batch = batches.to_device(self._format(batch) if self._format else batch, self._device)
        return self._format_on_device(batch) if self._format_on_device else batch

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


@dataclass
class Step:
    train: StepFunction
    evaluate: StepFunction | None
    source: str  # for the start-up summary
    owns_update: bool = False  # a custom `optimize`
    calls_forward: bool = False


def forward_step(
    forward: Callable[[Any], Any], compute_loss: Callable[[Any, Any], Any], labels_of: Callable[[Any], Any]
) -> StepFunction:
    def step(batch: Any) -> dict[str, Any]:
        labels = labels_of(batch)  # first, in case `forward` takes them out of the batch
        outputs = forward(batch)
        loss = compute_loss(outputs, labels)
        if loss is None:
            raise ValueError("compute_loss returned None. It must return the batch's mean loss.")
        return {"loss": loss, "logits": logits_of(outputs), "labels": labels, "outputs": outputs}

    return step


class StepResolver:
    def __init__(
        self, trainer: Any, conventions: Coqui04Adapter, criteria: OneOrMany, optimizers: int, current: StepContext
    ):
        self._trainer = trainer  # only ever handed on to the user's code
        self._conventions = conventions
        self._criteria = criteria
        self._optimizers = optimizers
        self._current = current

    def resolve(self, plain: StepFunction, overridden: bool, train_step: Any, eval_step: Any, plain_name: str) -> Step:
        """`overridden` says that the trainer has its own `forward` or `compute_loss`."""
        model = self._conventions.model
        own_train, own_eval = own_method(model, "train_step"), own_method(model, "eval_step")
        optimize = own_method(model, "optimize")
        if overridden:
            step = Step(plain, plain, "the trainer's overrides", calls_forward=True)
        elif train_step is not None:
            train = self._function(train_step, "train_step")
            step = Step(train, self._per_optimizer(train), "a function")
        elif optimize is not None or own_train is not None:
            evaluate = self._model_evaluation(own_eval or own_train) if own_eval or own_train else None
            if optimize is not None:
                step = Step(self._with_trainer(optimize), evaluate, "the model's optimize", owns_update=True)
            else:
                step = Step(self._method(own_train), evaluate, "the model's train_step")
        else:
            step = Step(plain, self._model_evaluation(own_eval) if own_eval else plain, plain_name, calls_forward=True)
        if eval_step is not None:
            step.evaluate = self._function(eval_step, "eval_step")
        return step

    def _function(self, function: Any, name: str) -> StepFunction:
        if not callable(function) or not takes_positional(function, 2):
            raise SettingError(f"{name} must be a function of (batch, trainer).")
        return lambda batch: results.from_step(function(batch, self._trainer), name)

    def _with_trainer(self, method: Any) -> StepFunction:
        return lambda batch: results.from_model(method(batch, self._trainer), method.__name__)

    def _method(self, method: Any, once: bool = False) -> StepFunction:
        several, name = self._optimizers > 1 and not once, getattr(method, "__name__", "The step")
        indexed = several or not takes_positional(method, 2)
        if not takes_positional(method, 3 if indexed else 2):
            raise SettingError(f"The model's {name} must take (batch, criterion{', optimizer_idx' * several}).")

        def step(batch: Any) -> dict[str, Any]:
            index = self._current.optimizer_idx
            criterion = self._conventions.criterion(self._criteria, index if several else None)
            return results.from_model(method(batch, criterion, index) if indexed else method(batch, criterion), name)

        return step

    def _model_evaluation(self, method: Any) -> StepFunction:
        if parameter_names(method)[1:] == ["trainer"]:
            return self._with_trainer(method)
        if takes_positional(method, 3):
            return self._per_optimizer(self._method(method))
        return self._method(method, once=True)

    def _per_optimizer(self, step: StepFunction) -> StepFunction:
        def each_in_turn(batch: Any) -> dict[str, Any]:
            parts = []
            for index in range(self._optimizers):
                self._current.optimizer_idx = index
                parts.append(step(batch))
            self._current.optimizer_idx = 0
            return results.merged(parts, self._conventions.merge_outputs)

        return step if self._optimizers == 1 else each_in_turn
