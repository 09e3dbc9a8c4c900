"""Tasks: a loss, its metrics, and the number of items that the loss covers."""

import ctypes
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from trainer.core import batches
from trainer.metrics import IGNORED_LABEL, accuracy, class_axis, is_binary, perplexity, rmse

__all__ = ["Classifier", "LanguageModel", "Regressor", "Task"]

_FEW_BYTES = 4096


class Task:
    """Subclass it and define `compute_loss`. `batch_weight(batch)` and `split_batch(batch, parts)` are optional."""

    def compute_loss(self, outputs: Any, labels: Any) -> torch.Tensor:
        """The mean loss of a batch, from what the model returned."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_loss(outputs, labels).")

    def metrics(self) -> Mapping[str, Any]:
        """What to measure, in the form of the trainer's `metrics` argument."""
        return {}

    def labels(self, batch: Any) -> Any:
        """The labels in a batch, where they are not in the usual place. None leaves the choice to the trainer."""
        return None


def logits_of(outputs: Any) -> Any:
    """The predictions among a model's outputs."""
    if isinstance(outputs, torch.Tensor):
        return outputs
    if isinstance(outputs, tuple | list) and outputs and not hasattr(outputs, "logits"):
        return outputs[1] if len(outputs) > 1 and getattr(outputs[0], "ndim", None) == 0 else outputs[0]  # after a loss
    return outputs.get("logits") if isinstance(outputs, Mapping) else getattr(outputs, "logits", None)


def _required(task: Task, outputs: Any, labels: Any) -> torch.Tensor:
    logits = logits_of(outputs)
    if not isinstance(logits, torch.Tensor):
        raise ValueError(f"{type(task).__name__} needs the model to return a tensor, or a mapping with 'logits'.")
    if not isinstance(labels, torch.Tensor):
        raise ValueError(f"{type(task).__name__} needs labels: a batch with a 'labels' tensor, or (inputs, labels).")
    return logits


def _surely_lacks(labels: torch.Tensor, value: int) -> bool:
    """A search through a few labels' bytes. Starting a kernel for them costs a fiftieth of a small model's step."""
    is_plain = type(labels) is torch.Tensor and labels.is_cpu and labels.layout is torch.strided
    if not (is_plain and labels.dtype is torch.int64 and labels.nbytes <= _FEW_BYTES and labels.is_contiguous()):
        return False
    return int(value).to_bytes(8, sys.byteorder, signed=True) not in ctypes.string_at(labels.data_ptr(), labels.nbytes)


def count_labels(labels: torch.Tensor, ignored: int = IGNORED_LABEL) -> int:
    if _surely_lacks(labels, ignored):
        return labels.numel()
    if labels.is_cpu and labels.dtype is torch.int64 and not labels.is_pinned():
        return int(np.count_nonzero(np.from_dlpack(labels) != ignored))  # a third of torch's time, on so few values
    if labels.ndim == 1 and not labels.is_cpu and ignored == IGNORED_LABEL:
        return labels.numel()  # counting would wait for the device at each step, and a sample's label is seldom ignored
    return int((labels.to(torch.promote_types(labels.dtype, torch.int32)) != ignored).sum())


class CountingTask(Task):
    """A task whose loss is a mean over labels. The trainer finds them, for the loss, the weight and the metrics."""

    def count_items(self, labels: Any) -> float | None:
        """None leaves the batch to count for its samples."""
        raise NotImplementedError

    def batch_weight(self, batch: Any) -> float | None:
        labels = self.labels(batch)
        return self.count_items(batches.labels_of(batch) if labels is None else labels)


class Classifier(CountingTask):
    """Cross-entropy and accuracy. A single logit per sample means two classes; the label -100 is ignored."""

    def __init__(self, label_smoothing: float = 0.0) -> None:
        self.label_smoothing = label_smoothing

    def compute_loss(self, outputs: Any, labels: Any) -> torch.Tensor:
        logits = _required(self, outputs, labels)
        if is_binary(logits, labels):
            counted = (labels != IGNORED_LABEL).to(logits.dtype)
            targets = labels.to(logits.dtype) * counted * (1 - self.label_smoothing) + self.label_smoothing / 2
            mean = functional.binary_cross_entropy_with_logits(logits.reshape(labels.shape), targets, counted)
            return torch.div(mean, counted.mean(dtype=mean.dtype))
        if labels.shape != logits.shape:
            labels = labels if labels.dtype is torch.int64 else labels.long()
            logits = logits if class_axis(logits, labels) == 1 else logits.movedim(-1, 1)
        return functional.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)

    def metrics(self) -> Mapping[str, Any]:
        return {"accuracy": accuracy}

    def count_items(self, labels: Any) -> float | None:
        if not isinstance(labels, torch.Tensor) or not labels.ndim:
            return None
        has_probabilities = labels.is_floating_point() and labels.numel() != len(labels)
        return None if has_probabilities else count_labels(labels)


class Regressor(Task):
    """Mean squared error and its root."""

    def compute_loss(self, outputs: Any, labels: Any) -> torch.Tensor:
        predictions = _required(self, outputs, labels)
        if predictions.squeeze().shape != labels.squeeze().shape:
            raise ValueError(f"The predictions have shape {list(predictions.shape)}, the labels {list(labels.shape)}.")
        if not labels.is_floating_point() or labels.dtype is torch.float64:
            labels = labels.to(torch.promote_types(predictions.dtype, torch.float32))
        return functional.mse_loss(predictions.reshape(labels.shape), labels)

    def metrics(self) -> Mapping[str, Any]:
        return {"rmse": rmse}


class LanguageModel(CountingTask):
    """Next-token cross-entropy and perplexity. The labels are shifted here; without any, the inputs serve."""

    def labels(self, batch: Any) -> Any:
        labels, named = batches.labels_of(batch), batches.named_parts(batch)
        if labels is not None:
            return labels
        if named is None:
            return batch[0] if isinstance(batch, list | tuple) else batch
        tokens, mask = named.get("input_ids"), named.get("attention_mask")
        return tokens if tokens is None or mask is None else tokens.masked_fill(mask == 0, IGNORED_LABEL)

    def compute_loss(self, outputs: Any, labels: Any) -> torch.Tensor:
        logits = _required(self, outputs, labels)
        # Shifting the labels, and not the logits, saves a copy of the largest tensor in the step.
        following = functional.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL)
        return functional.cross_entropy(logits.flatten(0, -2), following.flatten().long(), ignore_index=IGNORED_LABEL)

    def metrics(self) -> Mapping[str, Any]:
        return {"perplexity": perplexity}

    def count_items(self, labels: Any) -> float | None:
        return None if labels is None else count_labels(torch.as_tensor(labels)[..., 1:])
