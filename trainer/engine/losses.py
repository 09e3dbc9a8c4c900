"""Where the default step's loss comes from, and what that loss is a mean over."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from trainer.context import RunContext
from trainer.core import batches
from trainer.core.methods import own_method, parameter_names
from trainer.core.one_or_many import OneOrMany
from trainer.engine.criteria import TorchCriterion
from trainer.engine.labels import Labels
from trainer.engine.model_loss import TaskLoss
from trainer.huggingface import model_kinds
from trainer.tasks import CountingTask, Task, count_labels, logits_of

_BATCHES_TO_CHECK = 100
_NAMES_OF_LOGITS = ("logits", "input", "inputs", "pred", "preds", "prediction", "predictions", "y_pred", "y_hat", "x")


class Losses:
    """The losses of the task, the model and the criterion. Each can count the labels that it is divided by.

    Where that is not known, the first batches are checked for labels that would make their samples a wrong count.
    """

    def __init__(
        self, run: RunContext, model: nn.Module, task: Task | None, criteria: OneOrMany, labels: Labels
    ) -> None:
        self._run = run
        self._task = task
        self._criteria = criteria
        self._labels = labels
        self._model_loss = own_method(model, "compute_loss")
        loss_parameters = parameter_names(self._model_loss)
        self._loss_takes_logits = loss_parameters[:1] == ["logits"]  # as a Hezar model's does
        self.model_keywords = loss_parameters[2:] if self._loss_takes_logits else []
        self._task_loss = None
        if task is not None:
            names_labels = "labels" in parameter_names(model.forward)
            self._task_loss = TaskLoss(task, labels.problem, model, names_labels, not run.has_old_maths)
        self.model_has_labels = False  # it was given them in its last call
        self.criterion_wins = False  # over the model's own loss, as one that the script has given does
        self.may_be_summed = False  # the step's loss is the criterion's, which adds up over the items
        self._criterion = TorchCriterion(None)
        self._criterions_first_argument: str | None = None
        self._last_sum: object = None
        self._count_items: Callable[[Any], float | None] | None = None
        self._checks_left = 0
        self.late_checks_left = 0  # of labels that a raw batch did not have

    def follow_criteria(self, criterion_wins: bool, step_uses_them: bool) -> None:
        """Read the criterion anew. Unless the `step_uses_them` through `compute_loss`, it is only a hint."""
        criterion = self._criteria[0] if self._criteria else None
        self.criterion_wins = criterion_wins
        self._criterion = TorchCriterion(criterion)
        self._criterions_first_argument = _first_argument(criterion)
        self._checks_left = _BATCHES_TO_CHECK
        self._labels.state_problem(self._criterion, step_uses_them)
        is_the_loss = step_uses_them and self._task is None and (self._model_loss is None or criterion_wins)
        self.may_be_summed = is_the_loss and self._criterion.is_summed
        if isinstance(self._task, CountingTask):
            self._count_items = self._task.count_items
        elif is_the_loss and self._criterion.is_torchs:
            self._count_items = functools.partial(self._criterion.count_items, problem=self._labels.problem)
        else:
            self._count_items = None

    # The loss

    def of_task(self, outputs: Any, labels: Any) -> Any:
        return self._task_loss and self._task_loss.compute(outputs, labels, self.model_has_labels)

    def of_model(self, outputs: Any, labels: Any, others: Mapping[str, Any]) -> Any:
        """The `loss` among its outputs, else what its `compute_loss` gives, else None."""
        if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            return outputs["loss"]
        if self._model_loss is None:
            return None
        if not self._loss_takes_logits or (logits := logits_of(outputs)) is None:
            return self._model_loss(outputs, labels)
        known = {**(batches.named_parts(outputs) or {}), **others}
        return self._model_loss(logits, labels, **{name: known[name] for name in self.model_keywords if name in known})

    def of_criterion(self, outputs: Any, labels: Any) -> Any:
        if not self._criteria:
            raise ValueError(
                "There is no loss: the model returned none. Pass task= (such as Classifier()), criterion= or "
                "train_step=, or override compute_loss. If you override training_step, override evaluation_step too."
            )
        if labels is None:
            raise ValueError("The criterion needs labels: a batch with the key 'labels', or (inputs, labels).")
        if isinstance(outputs, Mapping) and self._criterion_takes_logits(outputs):
            outputs = outputs if (logits := logits_of(outputs)) is None else logits
        loss = self._criteria[0](*self._criterion.arguments(outputs, labels, self._labels.problem))
        self._last_sum = loss if self.may_be_summed else None
        return loss

    def _criterion_takes_logits(self, outputs: Any) -> bool:
        """One of the user's own gets all outputs, unless the name of its argument asks for the logits."""
        names = _NAMES_OF_LOGITS if model_kinds.is_output_of_transformers(outputs) else ("logits",)
        return self._criterion.is_torchs or self._criterions_first_argument in names

    # What it is divided by

    def is_sum(self, loss: object) -> bool:
        """Whether this is the criterion's last sum itself. An override may have made a mean of that."""
        last, self._last_sum = self._last_sum, None
        return loss is last

    def warn_if_sum_is_hidden(self) -> None:
        """For a job that spreads an update over several batches, and whose loss is not known to be summed."""
        if self._criterion.may_be_summed:
            self._run.notices.warn(
                "The criterion has reduction='sum', but the trainer cannot see that the step's loss is that sum. "
                "It takes it for a mean, so accumulation and several processes do not equal the large batch. "
                "Return a mean."
            )

    def count_labels(self, batch: Any) -> float | None:
        """None if the loss is a mean over the samples, or if nothing tells."""
        labels = self._labels.of(batch) if self._count_items or self._checks_left else None
        if self._count_items and (items := self._count_items(labels)) is not None:
            return items
        if self._checks_left:
            self._checks_left -= 1
            self.late_checks_left += labels is None
            self._check_labels(labels)
        return None

    def check_late(self, labels: Any) -> None:
        self.late_checks_left -= 1
        self._check_labels(labels.cpu() if isinstance(labels, torch.Tensor) else labels)

    def _check_labels(self, labels: Any) -> None:
        if not (isinstance(labels, torch.Tensor) and labels.dtype is torch.int64 and labels.is_cpu):
            return
        if count_labels(labels) < labels.numel():
            self._checks_left = self.late_checks_left = 0
            self._run.notices.warn(
                "Some labels are -100, but batches are weighted by their samples, so accumulation and means are off. "
                "Pass task=LanguageModel() or task=Classifier(), or override batch_weight to count the labels."
            )
        elif self._criterion.count_items(labels, self._labels.problem) not in (None, labels.numel()):
            self._checks_left = self.late_checks_left = 0
            self._run.notices.warn(
                "The criterion has class weights or ignores a label, but batches are weighted by their samples, so "
                "accumulation and means are off. Override batch_weight to return what the loss is divided by."
            )


def _first_argument(criterion: Any) -> str | None:
    try:
        return next(iter(parameter_names(criterion.forward if isinstance(criterion, nn.Module) else criterion)), None)
    except ValueError:  # a scripted or built-in one has no signature
        return None
