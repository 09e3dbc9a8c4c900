"""Precision, recall and F1 by name."""

from collections import Counter

from torch import Tensor

from trainer.core.problem import Problem
from trainer.errors import SettingError

NAMES = ("f1", "precision", "recall")


class ClassScore:
    """The plain mean over the tags, or over the classes that were labelled or predicted: scikit-learn's "macro"."""

    higher_is_better = True

    def __init__(self, name: str, problem: Problem) -> None:
        self._name = name
        self._problem = problem
        self.reset()

    def __deepcopy__(self, memo: object) -> "ClassScore":
        """Another count, for the same problem."""
        return ClassScore(self._name, self._problem)

    def reset(self) -> None:
        self._hits: Counter[int] = Counter()
        self._predicted: Counter[int] = Counter()
        self._labelled: Counter[int] = Counter()
        self._tags = 0

    def update(self, logits: Tensor, labels: Tensor) -> None:
        predicted, true, counted, has_tags = self._problem.decisions(logits, labels)
        if has_tags is None or (has_tags and self._tags not in (0, true.shape[1])):
            raise SettingError(
                f"{self._name} cannot tell whether outputs of shape {list(logits.shape)} have several tags, or one "
                "logit for each frame or pixel. For one logit, keep an axis of size 1 in them. For tags on the last "
                "axis, pass task=Classifier(multilabel=True)."
            )
        if has_tags:
            self._tags = true.shape[1]
            self._hits += _tags_in((true & predicted).bool() & counted)
            self._predicted += _tags_in(predicted.bool() & counted)
            self._labelled += _tags_in(true.bool() & counted)
        else:
            self._hits += _classes_in(true[(true == predicted) & counted])
            self._predicted += _classes_in(predicted[counted])
            self._labelled += _classes_in(true[counted])

    def compute(self) -> float:
        classes = range(self._tags) or sorted(self._predicted | self._labelled)
        return sum(map(self._of_class, classes)) / max(len(classes), 1)

    def _of_class(self, label: int) -> float:
        predicted, labelled = self._predicted[label], self._labelled[label]
        cases = {"precision": predicted, "recall": labelled, "f1": (predicted + labelled) / 2}[self._name]
        return self._hits[label] / cases if cases else 0.0


def _classes_in(classes: Tensor) -> Counter[int]:
    found, counts = classes.unique(return_counts=True)
    return Counter(dict(zip(found.tolist(), counts.tolist(), strict=True)))


def _tags_in(answers: Tensor) -> Counter[int]:
    return _classes_in(answers.nonzero()[:, 1])
