"""Where the default step's loss comes from, and what that loss is a mean over."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from trainer.context import RunContext
from trainer.core import batches
from trainer.core.methods import own_method, parameter_names
from trainer.core.one_or_many import OneOrMany
from trainer.engine.criteria import TorchCriterion
from trainer.engine.labels import Labels
from trainer.engine.model_loss import TaskLoss
from trainer.huggingface import model_kinds
from trainer.tasks import CountingTask, LanguageModel, Seq2Seq, Task, logits_of
from trainer.weighing.reader import Reader

_NAMES_OF_LOGITS = ("logits", "input", "inputs", "pred", "preds", "prediction", "predictions", "y_pred", "y_hat", "x")


class Losses:
    """The losses of the task, the model and the criterion. The built-in ones can count their labels beforehand."""

    def __init__(
        self, run: RunContext, model: nn.Module, task: Task | None, criteria: OneOrMany, labels: Labels, reader: Reader
    ) -> None:
        self.reader = reader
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
        self.are_known = False  # the loss is that of a built-in task, or of a criterion of torch
        self.are_counted = False  # and no loss that the user's model makes from the labels can take its place
        self._may_have_own_loss = task is not None and model_kinds.takes_labels_in_own_code(model)
        self._criterion = TorchCriterion(None)
        self._criterions_first_argument: str | None = None
        self._count_items: Callable[[Any], float | None] | None = None

    def follow_criteria(self, criterion_wins: bool, step_uses_them: bool) -> None:
        """Read the criterion anew. Unless the `step_uses_them` through `compute_loss`, it is only a hint."""
        criterion = self._criteria[0] if self._criteria else None
        self.criterion_wins = criterion_wins
        self._criterion = TorchCriterion(criterion)
        self._criterions_first_argument = _first_argument(criterion)
        self._labels.state_problem(self._criterion, step_uses_them)
        is_the_loss = step_uses_them and self._task is None and (self._model_loss is None or criterion_wins)
        self.reader.is_known_loss_summed = is_the_loss and self._criterion.is_summed
        self.are_known = (is_the_loss and self._criterion.is_torchs) or bool(
            self._task_loss and self._task_loss.is_built_in
        )
        self.are_counted = self.are_known and not self._may_have_own_loss
        if isinstance(self._task, CountingTask):
            self._count_items = self._task.count_items
        elif is_the_loss and self._criterion.is_torchs:
            self._count_items = functools.partial(self._criterion.count_items, problem=self._labels.problem)
        else:
            self._count_items = None

    # The loss

    def of_task(self, outputs: Any, labels: Any) -> Any:
        loss = self._task_loss and self._task_loss.compute(outputs, labels, self.model_has_labels)
        self.reader.known_loss = loss if self.are_counted else None
        return loss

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
        self.reader.known_loss = loss if self.are_counted else None
        return loss

    def _criterion_takes_logits(self, outputs: Any) -> bool:
        """One of the user's own gets all outputs, unless the name of its argument asks for the logits."""
        names = _NAMES_OF_LOGITS if model_kinds.is_output_of_transformers(outputs) else ("logits",)
        return self._criterion.is_torchs or self._criterions_first_argument in names

    def takes_models_loss(self, is_shifted_alike: bool) -> bool:
        """Whether a loss among the model's outputs stands as it is, so that nobody needs the logits for it."""
        if self._task is None:
            return not self.criterion_wins
        is_of_tokens = isinstance(self._task, Seq2Seq) or (isinstance(self._task, LanguageModel) and is_shifted_alike)
        return self.are_known and is_of_tokens

    # What it is divided by

    def count_labels(self, batch: Any) -> float | None:
        """None unless the task or the criterion can count them."""
        return self._count_items(self._labels.to_count(batch)) if self._count_items else None


def _first_argument(criterion: Any) -> str | None:
    try:
        return next(iter(parameter_names(criterion.forward if isinstance(criterion, nn.Module) else criterion)), None)
    except ValueError:  # a scripted or built-in one has no signature
        return None
