"""Precision, recall and F1 by name."""

from collections import Counter

from torch import Tensor

from trainer.metrics import IGNORED_LABEL, class_axis, is_binary

NAMES = ("f1", "precision", "recall")


class ClassScore:
    """The plain mean over the classes that were labelled or predicted: scikit-learn's `average="macro"`."""

    higher_is_better = True

    def __init__(self, name: str) -> None:
        self._name = name
        self.reset()

    def reset(self) -> None:
        self._hits: Counter[int] = Counter()
        self._predicted: Counter[int] = Counter()
        self._labelled: Counter[int] = Counter()

    def update(self, logits: Tensor, labels: Tensor) -> None:
        if is_binary(logits, labels):
            predictions = (logits.reshape(labels.shape) > 0).long()
            labels = labels.round().long() if labels.is_floating_point() else labels
        else:
            labels = labels.argmax(1) if labels.shape == logits.shape else labels  # class probabilities
            predictions = logits.argmax(class_axis(logits, labels))
        counted = labels.long() != IGNORED_LABEL
        predictions, labels = predictions[counted], labels[counted].long()
        self._hits.update(labels[predictions == labels].tolist())
        self._predicted.update(predictions.tolist())
        self._labelled.update(labels.tolist())

    def compute(self) -> float:
        scores = [self._of_class(each) for each in sorted(self._predicted | self._labelled)]
        return sum(scores) / max(len(scores), 1)

    def _of_class(self, label: int) -> float:
        predicted, labelled = self._predicted[label], self._labelled[label]
        cases = {"precision": predicted, "recall": labelled, "f1": (predicted + labelled) / 2}[self._name]
        return self._hits[label] / cases if cases else 0.0
