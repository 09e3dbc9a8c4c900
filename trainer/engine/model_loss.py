"""A task on a model that computes a loss of its own."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.problem import Problem, next_labels
from trainer.errors import SettingError
from trainer.huggingface.model_kinds import is_output_of_transformers, predicts_in_place
from trainer.tasks import Classifier, LanguageModel, Regressor, Seq2Seq, Task, logits_of, token_loss

_BUILT_IN_LOSSES = (Classifier.compute_loss, Regressor.compute_loss, LanguageModel.compute_loss, Seq2Seq.compute_loss)


class TaskLoss:
    """A loss that the model has computed from the labels stands, since it may hold more than the task knows of.

    Where the task is told to differ from it, as by class weights, the difference is added.
    """

    def __init__(self, task: Task, problem: Problem, model: nn.Module, names_labels: bool, refuses: bool) -> None:
        """Unless it `refuses` a job in which the model returns any other loss, that one is left out."""
        self._task = task
        self._problem = problem
        self.is_built_in = type(task).compute_loss in _BUILT_IN_LOSSES
        self._names_labels = names_labels  # `**kwargs` may only swallow them
        self._model_shifts: bool | None = False if predicts_in_place(model) else None
        self._has_compared = not refuses

    def compute(self, outputs: Any, labels: Any, gave_labels: bool) -> Any:
        task = self._task
        if not self.is_built_in or (isinstance(outputs, Tensor) and outputs.ndim):
            return task.compute_loss(outputs, labels)
        own = _loss_among(outputs)
        if own is None or not (gave_labels and (self._names_labels or is_output_of_transformers(outputs))):
            loss = task.compute_loss(outputs, labels)
            self._compare(loss, _scalar_after_logits(outputs) if own is None else own)
            return loss
        if isinstance(task, Classifier) and (task.label_smoothing or task.weight is not None):
            plain = copy.copy(task)
            plain.label_smoothing, plain.weight = 0.0, None
            return own + task.compute_loss(outputs, labels) - plain.compute_loss(outputs, labels)
        if not isinstance(task, LanguageModel):
            return own
        self._find_out_if_model_shifts(own, outputs, labels)
        if self._model_shifts in (None, self._problem.shifts):
            return own
        models_own_way = token_loss(logits_of(outputs), next_labels(labels) if self._model_shifts else labels)
        return task.compute_loss(outputs, labels) + (own - models_own_way)

    def _compare(self, loss: Tensor, other: Tensor | None) -> None:
        if not self._has_compared and other is not None and other.requires_grad and loss.isfinite():
            if not _are_close(loss, other):
                raise SettingError(
                    "The model returns a loss or another scalar that it has not made from `labels`, and the task does "
                    "not know whether to train on it. Subclass the task, and add it or leave it out in compute_loss."
                )
            self._has_compared = True

    def _find_out_if_model_shifts(self, own: Tensor, outputs: Any, labels: Tensor) -> None:
        """Most language models shift their labels. Some, such as Bart's decoder, expect them shifted."""
        logits = logits_of(outputs)
        if self._model_shifts is not None or not isinstance(logits, Tensor) or logits.shape[:-1] != labels.shape:
            return
        with torch.set_grad_enabled(own.requires_grad and not is_output_of_transformers(outputs)):
            probe = logits.detach().float().requires_grad_()
            shifted, unshifted = token_loss(probe, next_labels(labels)), token_loss(probe, labels)
        if _are_close(own, shifted) != _are_close(own, unshifted):
            self._model_shifts = _are_close(own, shifted)
        elif _are_close(own, shifted) or not own.isfinite():
            return  # this batch cannot tell
        elif is_output_of_transformers(outputs):
            # With further terms, or in half precision. Those that do not shift compute theirs in the logits' type.
            self._model_shifts = not _are_close(own, token_loss(logits.detach(), labels))
        elif shifted.requires_grad and logits.requires_grad:  # it has further terms, so only the gradient tells
            (gradient,) = torch.autograd.grad(own, logits, retain_graph=True, materialize_grads=True)
            gaps = [(torch.autograd.grad(each, probe)[0] - gradient).norm() for each in (shifted, unshifted)]
            self._model_shifts = bool(gaps[0] <= gaps[1]) if gradient.any() else self._problem.shifts


def _are_close(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one.detach().float(), other.detach().float(), rtol=1e-6, atol=0)


def _scalar(value: Any) -> Tensor | None:
    return value if isinstance(value, Tensor) and value.ndim == 0 else None


def _loss_among(outputs: Any) -> Tensor | None:
    """Under the name `loss`, or first of a tuple, or all that there is."""
    if isinstance(outputs, list | tuple) and not hasattr(outputs, "loss"):
        return _scalar(outputs[0]) if outputs else None
    return _scalar(outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", outputs))


def _scalar_after_logits(outputs: Any) -> Tensor | None:
    is_bare_tuple = type(outputs) in (list, tuple) and len(outputs) > 1
    scalar = _scalar(outputs[1]) if is_bare_tuple else None
    return scalar if scalar is not None and scalar.requires_grad else None
