"""Optimizers with a `train()` and an `eval()`, such as the schedule-free ones, which keep other weights for each."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from trainer.core.isolation import AttributeSnapshot
from trainer.core.weights import plain_parameters, values_kept


class OptimizerModes:
    """Reading the weights for evaluation leaves the optimizers and their parameters exactly as they were."""

    def __init__(self, optimizers: list[Any], model: nn.Module) -> None:
        self._model = model
        self._optimizers = [
            each for each in optimizers if all(callable(getattr(each, name, None)) for name in ("train", "eval"))
        ]

    def train(self) -> None:
        for each in self._optimizers:
            each.train()

    def eval(self) -> None:
        for each in self._optimizers:
            each.eval()

    def evaluation_weights(self) -> dict[str, torch.Tensor]:
        """The parameters that `eval()` would change, by name, with their new values."""
        if not self._optimizers:
            return {}
        trained = {id(p) for each in self._optimizers for group in each.param_groups for p in group["params"]}
        parameters = {name: p for name, p in plain_parameters(self._model).items() if id(p) in trained}
        with self._undone():
            self.eval()
            weights = {name: each.detach().clone() for name, each in parameters.items()}
        return {name: value for name, value in weights.items() if not torch.equal(value, parameters[name])}

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        groups = [(group, dict(group)) for each in self._optimizers for group in each.param_groups]
        attributes = AttributeSnapshot(self._optimizers)
        with values_kept([p for group, _ in groups for p in group["params"] if not nn.parameter.is_lazy(p)]):
            yield
            self.train()
        attributes.restore()  # the user may have had it in eval mode
        for group, before in groups:
            group.update(before)
