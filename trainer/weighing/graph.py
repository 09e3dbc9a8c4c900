"""The operations behind a loss in training, from autograd's graph."""

import functools
import math
import re
from typing import Any

import torch

from trainer.core.torch_internals import saved_by
from trainer.weighing.terms import Number, Op, Term, terms_of

_NO_REDUCTION, _MEAN = 0, 1  # as ATen numbers them
_ALIASES = {"accumulategrad": "leaf", "logsigmoidforward": "logsigmoid"}
_LOSS_OVER_ROWS = ("multimarginloss", "multilabelmarginloss")


@functools.cache
def _name_of(node_class: str) -> str:
    name = re.sub(r"Backward\d*$", "", node_class).lower()
    return _ALIASES.get(name, name)


def as_number(value: Any) -> Number:
    """A float, unless reading it would make the host wait for a device."""
    return value.detach().float().reshape(()) if isinstance(value, torch.Tensor) and not value.is_cpu else float(value)


class GraphOp:
    """A node of the graph, as an `Op`. Read it before the backward pass, which frees what the node has saved."""

    def __init__(self, node: Any) -> None:
        self._node = node
        self._inputs: list[Op | None] | None = None  # `cached_property` takes a lock in Python 3.11
        self.kind = self.name = _name_of(type(node).__name__)
        if ("loss" in self.name or "entropy" in self.name) and saved_by(node, "reduction") not in (None, _NO_REDUCTION):
            self.name = "loss"

    @property
    def inputs(self) -> list[Op | None]:
        if self._inputs is None:
            self._inputs = [None if node is None else GraphOp(node) for node, _ in self._node.next_functions]
        return self._inputs

    @property
    def sizes(self) -> tuple[int, ...]:
        if self.name == "leaf":
            return tuple(self._node.variable.shape)
        sizes = saved_by(self._node, "self_sym_sizes")
        return tuple(getattr(saved_by(self._node, "self"), "shape", ()) if sizes is None else sizes)

    @property
    def axes(self) -> tuple[int, ...] | None:
        if (axes := saved_by(self._node, "dim")) in (None, ()):
            return None
        signed = (
            axis - (axis >> 63 << 64) if axis > 0 else axis for axis in (axes if isinstance(axes, tuple) else [axes])
        )
        return tuple(axis + len(self.sizes) if axis < 0 else axis for axis in signed)

    def count(self) -> Number | None:
        if self.name == "sum" or (self.name == "loss" and saved_by(self._node, "reduction") != _MEAN):
            return None
        if (weight := saved_by(self._node, "total_weight")) is not None:
            return as_number(weight)
        sizes = self.sizes
        if self.kind in _LOSS_OVER_ROWS:
            return float(math.prod(sizes[:-1]))
        axes = None if self.name == "loss" else self.axes
        return float(math.prod(sizes if axes is None else [sizes[axis] for axis in axes]))

    def operand(self, place: int) -> Number | None:
        if self.name not in ("mul", "div") or any(each is not None for each in self.inputs[place : place + 1]):
            return None
        value = saved_by(self._node, "other" if place else "self")
        is_number = value is not None and not (torch.is_tensor(value) and value.ndim)
        is_wanted = is_number and (self.name == "div" or getattr(value, "is_cpu", True))  # a factor is worth no kernel
        return as_number(value) if is_wanted else None

    def scale_gradient(self, factor: Number) -> None:
        """In the coming backward pass. A term without items is 0/0, and must pass on no NaN."""
        if isinstance(factor, float) and not factor:
            self._node.register_hook(lambda inputs, _: tuple(_zeros(each) for each in inputs))
        else:
            self._node.register_prehook(lambda outputs: tuple(each * factor for each in outputs))

    def stop_gradient_if(self, is_empty: torch.Tensor) -> None:
        """For a term whose count is on a device."""
        self._node.register_prehook(lambda outputs: tuple(_masked(each, is_empty) for each in outputs))


def _masked(gradient: torch.Tensor | None, mask: torch.Tensor) -> torch.Tensor | None:
    return None if gradient is None else gradient.masked_fill(mask, 0)


def _zeros(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)


def terms_in_graph(value: torch.Tensor, samples: int) -> list[Term]:
    """Empty if it has no graph, or the backward pass has freed that."""
    if value.grad_fn is None:
        return []
    try:
        return terms_of(GraphOp(value.grad_fn), samples)
    except RuntimeError:
        return []
