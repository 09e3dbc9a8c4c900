"""What the trainer's override points do unless they are overridden."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from trainer.core import batches
from trainer.core.methods import own_method, parameter_names
from trainer.core.notices import Notices
from trainer.core.one_or_many import OneOrMany
from trainer.core.state import StepContext
from trainer.data.counter import SampleCounter
from trainer.engine import model_kinds
from trainer.engine.criteria import TorchCriterion
from trainer.engine.labels import Labels
from trainer.engine.model_loss import TaskLoss
from trainer.engine.packing import Packing
from trainer.errors import SettingError
from trainer.tasks import TARGET_MASKS, CountingTask, LanguageModel, Task, count_input_ids, count_labels, logits_of

_BATCHES_TO_CHECK = 100
_NAMES_OF_LOGITS = ("logits", "input", "inputs", "pred", "preds", "prediction", "predictions", "y_pred", "y_hat", "x")


class Defaults:
    """Calls the model, computes its loss, and weighs a batch by what that loss is divided by.

    Where it cannot know that, it weighs by samples, and checks the first batches for labels that say otherwise.
    """

    def __init__(
        self,
        model: nn.Module,
        call: Callable[..., Any],
        task: Task | None,
        criteria: OneOrMany,
        labels: Labels,
        counter: SampleCounter,
        context: StepContext,
        has_old_maths: bool,
    ) -> None:
        self._call = call
        self._task = task
        self._criteria = criteria
        self._labels = labels
        self._counter = counter
        self._context = context
        self._notices = Notices()
        self.criterion_wins = False  # over the model's own loss, as one that the script has given does
        self.follow_criteria()
        self._model_loss = own_method(model, "compute_loss")
        loss_parameters = parameter_names(self._model_loss)
        self._loss_takes_logits = loss_parameters[:1] == ["logits"]  # as a Hezar model's does
        self.loss_keywords = loss_parameters[2:] if self._loss_takes_logits else []
        self._model_weigh = own_method(model, "batch_weight")
        self._task_weigh = own_method(task, "batch_weight")
        self.split = own_method(model, "split_batch") or own_method(task, "split_batch") or counter.split
        self._own_token_counts = [each for owner in (model, task) if (each := own_method(owner, "count_tokens"))]
        self._keywords = parameter_names(model.forward)
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(model.forward).parameters.values())
        self._is_encoder_decoder = model_kinds.is_encoder_decoder(model)
        self._task_loss = None
        if task is not None:
            self._task_loss = TaskLoss(task, labels.problem, model, "labels" in self._keywords, not has_old_maths)
        self._guesses_its_loss = model_kinds.guesses_its_loss(model)
        self.packing = Packing(model, model_kinds.base_of(model))
        self._count_items: Callable[[Any], float | None] | None = None
        if isinstance(task, CountingTask) and getattr(self._task_weigh, "__func__", None) is CountingTask.batch_weight:
            self._task_weigh = None
            self._count_items = task.count_items
        self.loss_is_summed = False
        self._gave_labels = False  # to the model, in the last call
        self._late_checks_left = 0  # of labels that a raw batch did not have

    def follow_criteria(self) -> None:
        """After the list has been changed."""
        criterion = self._criteria[0] if self._criteria else None
        self.criterion = TorchCriterion(criterion)
        self._criterions_first_argument = _first_argument(criterion)
        self._checks_left = _BATCHES_TO_CHECK

    def take_charge_of_loss(self) -> None:
        """No user code stands between the criterion and the backward pass."""
        if self._task is None and (self._model_loss is None or self.criterion_wins):
            self._count_items = self._count_for_criterion if self.criterion.is_torchs else None
            self.loss_is_summed = self.criterion.is_summed
        if len(self._criteria) > 1 and self.criterion_wins:
            raise SettingError(
                f"There are {len(self._criteria)} criteria, and the default step has one loss. Combine them in one "
                "function, or write the step."
            )

    def _count_for_criterion(self, labels: Any) -> float | None:
        return self.criterion.count_items(labels, self._labels.problem)

    def check_summing(self) -> None:
        """For a job that spreads an update over several batches."""
        if self.criterion.may_be_summed and not self.loss_is_summed:
            self._notices.warn(
                "The criterion has reduction='sum', but the trainer cannot see that the step's loss is that sum. "
                "It takes it for a mean, so accumulation and several processes do not equal the large batch. "
                "Return a mean."
            )

    # The weight

    def weigh(self, batch: Any) -> float:
        for own in (self._model_weigh, self._task_weigh):
            if own is not None and (given := own(batch)) is not None:
                weight: float = given
                return weight
        labels = self._labels.of(batch) if self._count_items or self._checks_left else None
        if self._count_items and (items := self._count_items(labels)) is not None:
            return items
        if self._checks_left:
            self._checks_left -= 1
            self._late_checks_left += labels is None
            self._check_labels(labels)
        return self._counter.count(batch)

    def _check_labels(self, labels: Any) -> None:
        if not (isinstance(labels, torch.Tensor) and labels.dtype is torch.int64 and labels.is_cpu):
            return
        if count_labels(labels) < labels.numel():
            self._checks_left = self._late_checks_left = 0
            self._notices.warn(
                "Some labels are -100, but batches are weighted by their samples, so accumulation and means are off. "
                "Pass task=LanguageModel() or task=Classifier(), or override batch_weight to count the labels."
            )
        elif self._count_for_criterion(labels) not in (None, labels.numel()):
            self._checks_left = self._late_checks_left = 0
            self._notices.warn(
                "The criterion has class weights or ignores a label, but batches are weighted by their samples, so "
                "accumulation and means are off. Override batch_weight to return what the loss is divided by."
            )

    def count_tokens(self, batch: Any) -> int | None:
        for own in self._own_token_counts:
            if (given := own(batch)) is not None:
                count: int = given
                return count
        return None if type(batch) is list else count_input_ids(batch)

    # The model

    def forward(self, batch: Any) -> Any:
        required, named = self._labels.required_inputs, None
        self._gave_labels = False
        if isinstance(batch, list | tuple):
            inputs = batch[:1] if len(batch) < 3 else batch[: len(required) or 1]
        elif (named := batches.named_parts(batch)) is None:
            inputs = [batch]
        if named is None:
            return self._call(*inputs, **self._derived_labels(batch, len(inputs)))
        if "label" in named and "labels" not in named and "labels" in self._keywords:
            named = {"labels" if key == "label" else key: value for key, value in named.items()}
        given = {key: value for key, value in named.items() if self._takes_any or key in self._keywords}
        if self._withholds_labels():
            given.pop("labels", None)
        elif isinstance(self._task, LanguageModel):
            given = {key: value for key, value in given.items() if key in self._keywords or key not in TARGET_MASKS}
            given |= {"labels": self._labels.of(batch)} if "labels" in given else self._derived_labels(batch, 0)
        if missing := [name for name in required if name not in given]:
            inputs = [value for key, value in named.items() if key not in ("labels", "label")]
            if len(inputs) == len(required) == 1:
                self._gave_labels = "labels" in given and "labels" in self._keywords
                return self._call(inputs[0], **({"labels": given["labels"]} if self._gave_labels else {}))
            raise ValueError(
                f"The model's forward needs {missing}, but the batch has the keys {list(named)}. "
                "Rename them, or override Trainer.forward."
            )
        self._gave_labels = "labels" in given
        outputs = self._call(**given | self.packing.keywords_for(given))
        if not self._context.training:  # training has a watch of its own, which also sees the user's calls
            self.packing.warn_if_mixed(named)
        return outputs

    def _withholds_labels(self) -> bool:
        """Only where the model would use them for nothing but a loss that is not wanted."""
        if self._task is None:
            return self.criterion_wins and (self._guesses_its_loss or self._labels.problem.stated.is_causal)
        if "labels" in self._labels.required_inputs or self._is_encoder_decoder:
            return self._guesses_its_loss
        return self._guesses_its_loss or self._context.is_predicting

    def _derived_labels(self, batch: Any, positional: int) -> dict[str, Any]:
        """A language model adds its auxiliary losses only if it is given labels."""
        if not isinstance(self._task, LanguageModel) or "labels" not in self._keywords[positional:]:
            return {}
        labels = None if self._withholds_labels() else self._labels.of(batch)
        self._gave_labels = labels is not None
        return {"labels": labels} if self._gave_labels else {}

    # The loss

    def loss(self, outputs: Any, labels: Any, others: Mapping[str, Any]) -> Any:
        """`others` has further entries of the batch."""
        if self._late_checks_left:
            self._late_checks_left -= 1
            self._check_labels(labels.cpu() if isinstance(labels, torch.Tensor) else labels)
        if self._task_loss is not None:
            return self._task_loss.compute(outputs, labels, self._gave_labels)
        if not self.criterion_wins and isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            return outputs["loss"]
        if not self.criterion_wins and self._model_loss is not None:
            return self._call_model_loss(self._model_loss, outputs, labels, others)
        return self._criterion_loss(outputs, labels)

    def _call_model_loss(self, loss: Callable[..., Any], outputs: Any, labels: Any, others: Mapping[str, Any]) -> Any:
        if not self._loss_takes_logits or (logits := logits_of(outputs)) is None:
            return loss(outputs, labels)
        known = {**(batches.named_parts(outputs) or {}), **others}
        return loss(logits, labels, **{name: known[name] for name in self.loss_keywords if name in known})

    def _criterion_loss(self, outputs: Any, labels: Any) -> Any:
        if not self._criteria:
            raise ValueError(
                "There is no loss: the model returned none. Pass task= (such as Classifier()), criterion= or "
                "train_step=, or override compute_loss. If you override training_step, override evaluation_step too."
            )
        if labels is None:
            raise ValueError("The criterion needs labels: a batch with the key 'labels', or (inputs, labels).")
        if isinstance(outputs, Mapping) and self._criterion_takes_logits(outputs):
            outputs = outputs if (logits := logits_of(outputs)) is None else logits
        return self._criteria[0](*self.criterion.arguments(outputs, labels, self._labels.problem))

    def _criterion_takes_logits(self, outputs: Any) -> bool:
        """One of the user's own gets all outputs, unless the name of its argument asks for the logits."""
        names = _NAMES_OF_LOGITS if model_kinds.is_output_of_transformers(outputs) else ("logits",)
        return self.criterion.is_torchs or self._criterions_first_argument in names


def _first_argument(criterion: Any) -> str | None:
    try:
        return next(iter(parameter_names(criterion.forward if isinstance(criterion, nn.Module) else criterion)), None)
    except ValueError:  # a scripted or built-in one has no signature
        return None
