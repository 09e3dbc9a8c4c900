"""The metrics that tasks bring. For any other, pass an object with `update`, `compute` and `reset`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

__all__ = ["MeanMetric", "accuracy", "perplexity", "rmse"]

IGNORED_LABEL = -100
_FEW = 1024  # on so few values, the cost of a call decides, and NumPy's is lower


@dataclass(frozen=True)
class MeanMetric:
    """A function of a mean over items. Being sums, these are exact over batches and processes, in training too.

    Args:
        terms: From the predictions and the labels to a sum and a count. None stands for the loss.
        finish: From the mean to the metric's value.
        higher_is_better: The direction in which it picks a best model.
    """

    terms: Callable[[Any, Any], tuple[Any, Any]] | None  # (predictions, labels) to (sum, count); None: the loss
    finish: Callable[[float], float] = float
    higher_is_better: bool = False


def _hits(logits: torch.Tensor, labels: torch.Tensor) -> tuple[Any, Any]:
    if is_binary(logits, labels):
        counted = labels != IGNORED_LABEL
        return (((logits.reshape(labels.shape) > 0) == (labels > 0.5)) & counted).sum(), counted.sum()
    if labels.shape == logits.shape:  # class probabilities
        labels = labels.argmax(1)
    if logits.is_cpu and logits.dtype is torch.float32 and labels.dtype is torch.int64 and labels.numel() <= _FEW:
        classes = np.from_dlpack(labels)
        hits = np.from_dlpack(logits).argmax(class_axis(logits, labels)) == classes
        return int(np.count_nonzero(hits)), int(np.count_nonzero(classes != IGNORED_LABEL))
    return (logits.argmax(class_axis(logits, labels)) == labels).sum(), (labels != IGNORED_LABEL).sum()


def is_binary(logits: torch.Tensor, labels: torch.Tensor) -> bool:
    """Whether there is one logit per sample."""
    return logits.numel() == labels.numel() and (logits.ndim == 1 or logits.shape[1:] == (1,))


def class_axis(logits: torch.Tensor, labels: torch.Tensor) -> int:
    """The axis that the labels lack. Where both would fit: the last for a sequence, and 1 for an image."""
    if logits.ndim == 3:
        return -1 if logits.shape[:-1] == labels.shape else 1
    return 1 if logits.ndim == 2 or logits.shape[2:] == labels.shape[1:] else -1


def _squared_errors(predictions: torch.Tensor, labels: torch.Tensor) -> tuple[Any, Any]:
    return (predictions.reshape(labels.shape).float() - labels).square().sum(), labels.numel()


accuracy = MeanMetric(_hits, higher_is_better=True)
rmse = MeanMetric(_squared_errors, math.sqrt)
perplexity = MeanMetric(None, lambda loss: math.inf if loss > 700 else math.exp(loss))

BY_NAME = {"accuracy": accuracy, "rmse": rmse, "perplexity": perplexity}
