"""A task on a model that computes a loss of its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.core.notices import Notices
from trainer.tasks import Classifier, LanguageModel, Regressor, Seq2Seq, Task, logits_of

_BUILT_IN_LOSSES = (Classifier.compute_loss, Regressor.compute_loss, LanguageModel.compute_loss, Seq2Seq.compute_loss)


class TaskLoss:
    """A loss that the model has computed from the labels stands, since it may hold more than the task knows of.

    Any other scalar that may be meant as a loss is compared with the task's once, and named if it is left out.
    """

    def __init__(self, task: Task, names_labels: bool, is_encoder_decoder: bool) -> None:
        self._task = task
        self._is_built_in = type(task).compute_loss in _BUILT_IN_LOSSES
        self._names_labels = names_labels  # `**kwargs` may only swallow them
        self._model_shifts: bool | None = None if isinstance(task, LanguageModel) and not is_encoder_decoder else True
        self._has_compared = False
        self._notices = Notices()

    def compute(self, outputs: Any, labels: Any, gave_labels: bool) -> Any:
        task = self._task
        if not self._is_built_in or (isinstance(outputs, Tensor) and outputs.ndim):
            return task.compute_loss(outputs, labels)
        own = _loss_among(outputs)
        if own is None or not (gave_labels and (self._names_labels or _is_of_transformers(outputs))):
            loss = task.compute_loss(outputs, labels)
            self._compare(loss, _scalar_after_logits(outputs) if own is None else own)
            return loss
        if isinstance(task, Classifier) and task.label_smoothing:
            return own + task.compute_loss(outputs, labels) - Classifier().compute_loss(outputs, labels)
        if self._shifts(own, outputs, labels):
            return own
        return task.compute_loss(outputs, labels) + (own - _unshifted_loss(logits_of(outputs), labels))

    def _compare(self, loss: Tensor, other: Tensor | None) -> None:
        if other is not None and not self._has_compared:
            self._has_compared = True
            if not _are_close(loss, other):
                self._notices.warn(
                    "The model returns a loss or another scalar that it has not made from `labels`, so the task's loss "
                    "is trained on and the model's is not. To add them, subclass the task and override compute_loss."
                )

    def _shifts(self, own: Tensor, outputs: Any, labels: Tensor) -> bool:
        """Some language models, such as Bart's decoder, expect shifted labels. On ours they would learn to copy."""
        logits = logits_of(outputs)
        if self._model_shifts is not None or not isinstance(logits, Tensor) or logits.shape[:-1] != labels.shape:
            return self._model_shifts is not False
        with torch.set_grad_enabled(own.requires_grad and not _is_of_transformers(outputs)):
            probe = logits.detach().float().requires_grad_()
            shifted, unshifted = LanguageModel().compute_loss(probe, labels), _unshifted_loss(probe, labels)
        if _are_close(own, shifted) != _are_close(own, unshifted):
            self._model_shifts = _are_close(own, shifted)
        elif _are_close(own, shifted) or not own.isfinite():
            return True  # this batch cannot tell
        elif _is_of_transformers(outputs):
            # With further terms, or in half precision. Those that do not shift compute theirs in the logits' type.
            self._model_shifts = not _are_close(own, _unshifted_loss(logits.detach(), labels))
        elif shifted.requires_grad and logits.requires_grad:  # it has further terms, so only the gradient tells
            (gradient,) = torch.autograd.grad(own, logits, retain_graph=True, materialize_grads=True)
            gaps = [(torch.autograd.grad(each, probe)[0] - gradient).norm() for each in (shifted, unshifted)]
            self._model_shifts = not gradient.any() or bool(gaps[0] <= gaps[1])
        return self._model_shifts is not False


def _unshifted_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten().long())


def _are_close(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one.detach().float(), other.detach().float(), rtol=1e-6, atol=0)


def _is_of_transformers(outputs: Any) -> bool:
    return type(outputs).__module__.startswith("transformers.")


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
