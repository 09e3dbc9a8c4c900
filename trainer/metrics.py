"""The metrics that tasks bring. For any other, pass an object with `update`, `compute` and `reset`."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from trainer.core.problem import Problem, in_one_shape

__all__ = ["MeanMetric", "accuracy", "perplexity", "rmse"]


@dataclass(frozen=True)
class MeanMetric:
    """A function of a mean over items. Being sums, these are exact over batches and processes, in training too.

    Args:
        terms: From the predictions and the labels to a sum and a count. None stands for the loss.
        finish: From the mean to the metric's value.
        higher_is_better: The direction in which it picks a best model. None leaves that to its name or `target_mode`.
    """

    terms: Callable[[Any, Any], tuple[Any, Any]] | None  # (predictions, labels) to (sum, count); None: the loss
    finish: Callable[[float], float] = float
    higher_is_better: bool | None = None


def _hits(problem: Problem | None, logits: torch.Tensor, labels: torch.Tensor) -> tuple[Any, Any]:
    predicted, true, counted, _ = (problem or Problem()).decisions(logits, labels)
    return ((predicted == true) & counted).sum(), counted.sum()


def accuracy_in(problem: Problem | None) -> MeanMetric:
    """The accuracy as a run has it. Without a `problem`, each batch is judged by itself."""
    return MeanMetric(functools.partial(_hits, problem), higher_is_better=True)


def _squared_errors(predictions: torch.Tensor, labels: torch.Tensor) -> tuple[Any, Any]:
    predictions, labels = in_one_shape(predictions, labels)
    return (
        predictions.float() - (labels if labels.is_floating_point() else labels.float())
    ).square().sum(), labels.numel()


accuracy = accuracy_in(None)
rmse = MeanMetric(_squared_errors, math.sqrt, higher_is_better=False)
perplexity = MeanMetric(None, lambda loss: math.inf if loss > 700 else math.exp(loss), higher_is_better=False)

BY_NAME = {"accuracy": accuracy, "rmse": rmse, "perplexity": perplexity}
