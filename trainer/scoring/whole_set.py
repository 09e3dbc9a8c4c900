"""A plain function as a metric."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from trainer.core import batches, samples
from trainer.core.joining import Joiner
from trainer.core.methods import parameter_names

_NAMES_OF_LABELS = (["y_true"], ["labels"], ["target"], ["targets"], ["references"])


class WholeSetMetric:
    """Keeps each batch's predictions and labels on the CPU, and calls the function once with all of them."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self._function = function
        self._takes_labels_first = parameter_names(function)[:1] in _NAMES_OF_LABELS  # as scikit-learn's do
        self.higher_is_better = getattr(function, "higher_is_better", None)
        self._pairs: list[Any] = []

    def update(self, predictions: Any, labels: Any) -> None:
        if isinstance(predictions, Tensor) and isinstance(labels, Tensor) and predictions.shape == (*labels.shape, 1):
            predictions = predictions.squeeze(-1)  # or their difference would broadcast to a square
        self._pairs.append(batches.cloned(batches.to_cpu([_widened(predictions), _widened(labels)])))

    def compute(self) -> Any:
        if not self._pairs:
            return {}
        sizes = [
            len(labels) if isinstance(labels, list | tuple) else samples.count(labels).samples
            for _, labels in self._pairs
        ]
        predictions, labels = (_joined(column, sizes) for column in zip(*self._pairs, strict=True))
        return self._function(labels, predictions) if self._takes_labels_first else self._function(predictions, labels)

    def reset(self) -> None:
        self._pairs = []


def _widened(value: Any) -> Any:
    """NumPy has no bf16, and a sum over a whole set overflows fp16."""
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4 else value


def _joined(column: tuple[Any, ...], sizes: list[int]) -> Any:
    if all(batches.is_sequence(each) and len(each) == size for each, size in zip(column, sizes, strict=True)):
        return [sample for each in column for sample in each]
    return Joiner(sizes).join(column)
