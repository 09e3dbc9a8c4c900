"""What one of torch's own criteria says of the problem, how it wants its arguments, and what it divides by."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.core.one_or_many import OneOrMany
from trainer.core.problem import IGNORED_LABEL, Problem, Stated, in_one_shape, next_labels
from trainer.errors import SettingError
from trainer.tasks import count_classes

_OVER_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss, functional.cross_entropy, functional.nll_loss)
_ON_PROBABILITIES = (nn.BCELoss, functional.binary_cross_entropy)
_ON_LOGITS = (
    *(nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits),
    *(nn.MultiLabelSoftMarginLoss, functional.multilabel_soft_margin_loss),
)
_ON_VALUES = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss),
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
)


def checked_criteria(given: Any) -> OneOrMany:
    criteria = OneOrMany.of(given)
    for each in criteria:
        if each is not None and (not callable(each) or isinstance(each, type)):
            raise SettingError(f"A criterion must be a loss object or a function, not {each!r:.80}.")
    return criteria


class TorchCriterion:
    """Reads the settings of a loss module or function of torch, as they are now. For a subclass they are a hint."""

    def __init__(self, criterion: Any) -> None:
        self._criterion = criterion
        if isinstance(criterion, nn.Module):
            function: object = getattr(type(criterion), "forward", None)  # a scripted module's class has none
        else:
            function = criterion.func if isinstance(criterion, functools.partial) else criterion
        self.is_torchs = (getattr(function, "__module__", None) or "").startswith("torch.")
        ancestry = (function, *type(criterion).__mro__)
        families = (_OVER_CLASSES, _ON_PROBABILITIES, _ON_LOGITS, _ON_VALUES)
        self._family = next((each for each in families if any(one in each for one in ancestry)), None)
        self.may_be_summed = self._setting("reduction", "mean") == "sum" or self._setting("size_average", None) is False
        self.is_summed = self.is_torchs and self.may_be_summed

    def _setting(self, name: str, default: Any) -> Any:
        if isinstance(self._criterion, functools.partial):
            return self._criterion.keywords.get(name, default)
        return getattr(self._criterion, name, default)

    def stated(self, gets_outputs: bool) -> Stated:
        """Unless it `gets_outputs` as they are, a step of the user's may give it others than the metrics get."""
        ignored = self._setting("ignore_index", None)
        stated = Stated(ignore_index=ignored if isinstance(ignored, int) else IGNORED_LABEL)
        is_direct = gets_outputs and self.is_torchs
        if self._family is _OVER_CLASSES:
            return stated._replace(is_binary=False, class_axis=1 if is_direct else None)
        if self._family is not None and self._family is not _ON_VALUES:
            stated = stated._replace(is_binary=True)
        if self._family is not None and is_direct:
            stated = stated._replace(gives_probabilities=self._family is not _ON_LOGITS)
        return stated

    def arguments(self, outputs: Any, labels: Any, problem: Problem) -> tuple[Any, Any]:
        """The pair in the shapes and types that it takes."""
        if not (self.is_torchs and self._family and isinstance(outputs, Tensor) and isinstance(labels, Tensor)):
            return outputs, labels
        if self._family is not _OVER_CLASSES:
            outputs, labels = in_one_shape(outputs, labels)
            if self._family is not _ON_VALUES:
                problem.check_answers(outputs, labels)
            is_castable = not labels.is_floating_point() or labels.dtype is torch.float64
            return outputs, labels.to(torch.promote_types(outputs.dtype, torch.float32)) if is_castable else labels
        if problem.shifts:
            return outputs.flatten(0, -2), next_labels(labels, problem.stated.ignore_index).flatten().long()
        pair = problem.arrange(outputs, labels)
        if pair.is_binary:
            raise SettingError(
                f"Outputs of shape {list(outputs.shape)} have one logit for each label, on which a loss over classes "
                "is always 0. Use nn.BCEWithLogitsLoss, or give the model an output for each class."
            )
        return pair.outputs, pair.labels

    def count_items(self, labels: Any, problem: Problem) -> float | None:
        """None if that is the batch's samples, or is not known."""
        if self._family is not _OVER_CLASSES or not isinstance(labels, Tensor):
            return None
        weight = None if self.is_summed else self._setting("weight", None)
        targets = labels[..., 1:] if problem.shifts else labels
        return count_classes(targets, self._setting("ignore_index", IGNORED_LABEL), weight, problem)
