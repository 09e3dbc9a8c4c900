"""Finding a batch's labels, and gathering what is known of the problem that they pose."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.core import batches
from trainer.core.methods import parameter_names
from trainer.core.problem import IGNORED_LABEL, Problem
from trainer.data.window import Window
from trainer.engine.criteria import TorchCriterion
from trainer.errors import SettingError
from trainer.huggingface import model_kinds
from trainer.parallel.processes import Processes
from trainer.tasks import TARGET_MASKS, Classifier, CountingTask, LanguageModel, Task

_ROWS_TO_TRUST = 256  # that must be one-hot before the labels are taken for classes and not for tags


class Labels:
    """The one way in which the loss, the batch's weight and the metrics find them."""

    def __init__(self, model: nn.Module, task: Task | None, has_old_maths: bool) -> None:
        names = parameter_names(model.forward)
        parameters = [each for each in inspect.signature(model.forward).parameters.values() if each.name in names]
        self.required_inputs = [each.name for each in parameters if each.default is each.empty]
        self._inputs = len(self.required_inputs) or 1
        self._optional_inputs = [each.name for each in parameters[self._inputs :] if each.default is None]
        self._model = model
        self._task = task
        self._task_comes_first = task is not None and getattr(task.labels, "__func__", None) not in (
            Task.labels,
            LanguageModel.labels,
        )
        self._has_checked_tuple = self._task_comes_first or has_old_maths
        self._has_old_maths = has_old_maths
        self._previewed: object = None  # the last loader
        self.problem = Problem()
        self.state_problem(TorchCriterion(None), gets_outputs=False)

    @property
    def are_in_usual_place(self) -> bool:
        return not self._task_comes_first

    def state_problem(self, criterion: TorchCriterion, gets_outputs: bool) -> None:
        """By the task's arguments, else the criterion, and then by the model for what those leave open."""
        model, task = self._model, self._task
        stated = task._stated() if isinstance(task, CountingTask) else criterion.stated(gets_outputs)
        multilabel = model_kinds.stated_multilabel(model)
        if stated.is_binary is None or (stated.multilabel is None and stated.is_binary is multilabel):
            stated = stated._replace(multilabel=multilabel, is_binary=multilabel)
        if gets_outputs and stated.gives_probabilities is None and model_kinds.ends_in_sigmoid(model):
            stated = stated._replace(gives_probabilities=True)
        if model_kinds.is_causal(model):
            stated = stated._replace(is_causal=True, is_shifted=None if task is None else stated.is_shifted)
        if self._has_old_maths and isinstance(task, Classifier) and stated.is_binary is None:
            stated = stated._replace(is_binary=False)
        if self._has_old_maths and stated.is_shifted is None:
            stated = stated._replace(is_shifted=model_kinds.is_encoder_decoder(model))
        if stated.is_shifted is None and model_kinds.predicts_in_place(model):
            stated = stated._replace(is_shifted=True)
        if model_kinds.predicts_in_place(model):
            stated = stated._replace(class_axis=-1)
        self.problem.stated = stated
        self._lend_problem()

    def _lend_problem(self) -> None:
        """At each use, since several trainers may share one task."""
        if isinstance(self._task, CountingTask) and self._task._problem is not self.problem:
            self._task._problem = self.problem

    def of(self, batch: Any, is_prepared: bool = False) -> Any:
        """What the user's own task says, else those in the usual place, else those that the task derives."""
        if self._task is not None:
            self._lend_problem()
        if isinstance(self._task, LanguageModel) and self.problem.stated.is_causal and _has_classes(batch):
            batch = {name: value for name, value in batch.items() if name != "label"}
        labels = batches.labels_of(batch, self._inputs)
        if self._task is not None and (labels is None or self._task_comes_first):
            own = self._task.labels(batch)
            labels = labels if own is None else own
        if not isinstance(labels, Tensor):
            return labels
        if self.problem.is_shift_open and (tokens := _tokens_beside(labels, batch)) is not None:
            self.problem.compare(tokens, labels, settles=is_prepared)
        is_masked = isinstance(self._task, LanguageModel) and not self._has_old_maths
        return self._masked(labels, batch) if is_masked else labels

    def to_count(self, batch: Any) -> Any:
        """A model of Transformers takes `shift_labels` in place of the labels. They are put back by one place."""
        shifted = batch.get("shift_labels") if self.problem.stated.is_causal and isinstance(batch, Mapping) else None
        if not isinstance(shifted, Tensor):
            return self.of(batch)
        return functional.pad(shifted, (int(self.problem.shifts), 0), value=IGNORED_LABEL)

    def _masked(self, labels: Tensor, batch: Any) -> Tensor:
        named = batches.named_parts(batch) or {}
        for name in (each for each in TARGET_MASKS if named.get(each) is not None):
            mask = named[name]
            if not isinstance(mask, Tensor) or mask.shape != labels.shape:
                raise SettingError(f"{name} must be a tensor with an entry for each token. Pad it as the labels are.")
            if self._are_next_tokens:  # the mask stands at the inputs
                mask = torch.cat([mask[..., 1:], mask[..., -1:]], dim=-1)
            labels = labels.masked_fill(mask == 0, IGNORED_LABEL)
        return labels

    @property
    def _are_next_tokens(self) -> bool:
        return not self.problem.shifts and not model_kinds.predicts_in_place(self._model)

    def for_loss(self, batch: Any) -> Any:
        """In the default step, which passes on a tuple's inputs and labels and nothing else of it."""
        labels = self.of(batch, is_prepared=True)
        if not self._has_checked_tuple and isinstance(batch, list | tuple) and len(batch) > self._inputs + 1:
            self._check_tuple(batch, labels)
            self._has_checked_tuple = True
        return labels

    def _check_tuple(self, batch: Any, labels: Any) -> None:
        """`(inputs, labels, index)` is in order. `(inputs, mask, labels)` would train on the mask."""
        is_tensor = [isinstance(each, Tensor) for each in batch]
        if not (is_tensor[0] and is_tensor[self._inputs] and any(is_tensor[self._inputs + 1 :])):
            return
        spans_inputs = labels.ndim > 1 and labels.shape == batch[0].shape[: labels.ndim]
        is_like_mask = spans_inputs and labels.ndim < 4 and bool(((labels == 0) | (labels == 1)).all())
        may_be_input = any(labels.ndim > 1 or "mask" in name or "len" in name for name in self._optional_inputs)
        if is_like_mask or may_be_input:
            raise SettingError(
                f"The batch is a tuple of {len(batch)}. The model would get its first {self._inputs}, the next would "
                "be taken for the labels, and nothing would read the rest. Make each sample a dict, with the names of "
                "forward's arguments and 'labels', or define labels(batch) on the task."
            )

    def preview(self, window: Window, processes: Processes) -> None:
        """Before any update, at each loader's first window. One-hot rows may be the luck of a few samples with tags."""
        source = window.source
        problem = self.problem
        if source.loader is self._previewed or not problem.may_yet_have_tags:
            return
        self._previewed = source.loader
        first = self.of(window.batches[0].raw if window.batches else window.lent)
        if not isinstance(first, Tensor) or first.ndim < 2 or 1 in (first.shape[1], first.shape[-1]):
            return
        has_tags = problem.shows_tags(first)
        if has_tags is None and (rows := first.numel() // int(min(first.shape[1:]))) < _ROWS_TO_TRUST:
            more = (self.of(each) for each in source.preview(_ROWS_TO_TRUST // rows))
            has_tags = any(problem.shows_tags(each) for each in more if isinstance(each, Tensor))
        if processes.any(bool(has_tags)):
            problem.take_as_tags()


def _has_classes(batch: Any) -> bool:
    """A table for classifying texts has a `label` for each row, which is none of a language model's."""
    return isinstance(batch, Mapping) and getattr(batch.get("label"), "ndim", None) == 1


def _tokens_beside(labels: Tensor, batch: Any) -> Tensor | None:
    """The batch's input tokens, if there is one for each label."""
    if (named := batches.named_parts(batch)) is None:
        candidates = [batch[0] if isinstance(batch, list | tuple) else batch]
    else:
        others = [value for name, value in named.items() if name not in ("labels", "label") and "mask" not in str(name)]
        candidates = [named["input_ids"]] if "input_ids" in named else others
    fitting = (each for each in candidates if isinstance(each, Tensor) and each.shape == labels.shape and each.ndim)
    return next((each for each in fitting if not each.is_floating_point()), None)
