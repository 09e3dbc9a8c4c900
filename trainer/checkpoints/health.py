"""Finding the values in a checkpoint that training has made non-finite."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.core.batches import named_children
from trainer.core.weights import local_part, plain_parameters

_LEARNED_KEYS = ("model", "criteria", "optimizer", "outside_parameters")


class Findings(NamedTuple):
    """The names of the tensors that have gone bad."""

    weights: list[str]  # that are trained: no run can go on from them
    others: list[str]  # buffers, frozen weights and the optimizers' state


class HealthCheck:
    """Tells overflow from design. A tensor may keep the kind of non-finite value that it began with.

    One that is not trained may also come to hold minus infinity, as a mask does.
    """

    def __init__(self) -> None:
        self.by_design: dict[str, str] | None = None  # by name, "nan" or "inf": what it held as the run began
        self._trained: set[str] = set()

    def watch(self, model: nn.Module, state: Mapping[str, Any], gather: Callable[[Any], list[Any]]) -> None:
        """As a `fit` begins. A continued run knows already what is by design. `gather` joins the shards' parts."""
        self._trained = {f"model.{name}" for name, each in plain_parameters(model).items() if each.requires_grad}
        if self.by_design is None:
            found = _non_finite({**state, "optimizer": None})
            own = {name: "nan" if each.isnan().any() else "inf" for name, each in found}
            self.by_design = {name: kind for part in gather(own) for name, kind in part.items()}

    def examine(self, state: Mapping[str, Any]) -> Findings:
        """Of sharded tensors it sees this process's parts."""
        findings = Findings([], [])
        if self.by_design is None:  # nothing has been trained yet
            return findings
        for name, tensor in _non_finite(state):
            allowed, is_trained = self.by_design.get(name), name in self._trained
            if allowed == "nan":
                continue
            if tensor.isnan().any() or (allowed is None and (is_trained or tensor.isposinf().any())):
                (findings.weights if is_trained else findings.others).append(name)
        return findings


def _non_finite(state: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for key in _LEARNED_KEYS:
        for name, tensor in _tensors(state.get(key), key):
            part = local_part(tensor.detach())
            # A sum needs no temporary of the tensor's size, and is finite in nearly every healthy case.
            if not (math.isfinite(part.sum()) or part.isfinite().all()):
                yield name, part


def _tensors(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if not isinstance(value, Tensor):
        for key, child in named_children(value) or ():
            yield from _tensors(child, f"{path}.{key}")
    elif _can_be_summed(value):
        yield path, value


def _can_be_summed(tensor: Tensor) -> bool:
    has_values = not (nn.parameter.is_lazy(tensor) or tensor.is_meta)
    return has_values and tensor.is_floating_point() and tensor.layout == torch.strided and tensor.itemsize > 1
