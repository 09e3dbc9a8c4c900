"""What one of torch's own criteria divides its loss by."""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainer.metrics import IGNORED_LABEL
from trainer.tasks import count_labels


class TorchCriterion:
    """Reads the settings of a loss module or function of torch, as they are now. For a subclass they are a hint."""

    def __init__(self, criterion: object) -> None:
        self._criterion = criterion
        if isinstance(criterion, nn.Module):
            function: object = getattr(type(criterion), "forward", None)  # a scripted module's class has none
        else:
            function = criterion.func if isinstance(criterion, functools.partial) else criterion
        self.is_torchs = (getattr(function, "__module__", None) or "").startswith("torch.")
        is_function = function is functional.cross_entropy or function is functional.nll_loss
        self._is_over_classes = is_function or isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss)

    def _setting(self, name: str, default: Any) -> Any:
        if isinstance(self._criterion, functools.partial):
            return self._criterion.keywords.get(name, default)
        return getattr(self._criterion, name, default)

    @property
    def is_summed(self) -> bool:
        return self.is_torchs and self.may_be_summed

    @property
    def may_be_summed(self) -> bool:
        return bool(self._setting("reduction", "mean") == "sum") or self._setting("size_average", None) is False

    def count_items(self, labels: Any) -> float | None:
        """None if that is the batch's samples, or is not known."""
        if not self._is_over_classes or not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return None
        ignored, weight = self._setting("ignore_index", IGNORED_LABEL), self._setting("weight", None)
        if weight is None or self.is_summed:
            return count_labels(labels, ignored)
        counted = labels[labels != ignored].long()
        if counted.numel() and not 0 <= int(counted.min()) <= int(counted.max()) < len(weight):
            return None  # these are not yet the labels that the loss will get
        return float(weight.detach().to(labels.device)[counted].sum())
