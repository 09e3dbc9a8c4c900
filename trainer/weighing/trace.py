"""The operations behind a step's scalars where there is no graph, as in an evaluation."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.weighing.graph import as_number
from trainer.weighing.terms import Number, Op, Term, terms_of

_ALIASES = {
    **dict.fromkeys(["to", "float", "double", "half", "bfloat16", "type", "typeas", "cpu", "data", "item"], "tocopy"),
    **dict.fromkeys(["add", "radd", "iadd"], "add"),
    **dict.fromkeys(["mul", "rmul", "imul", "multiply"], "mul"),
    **dict.fromkeys(["div", "idiv", "truediv", "itruediv", "divide", "truedivide"], "div"),
    **dict.fromkeys(["mm", "matmul"], "mm"),
    **{"isub": "sub", "nansum": "sum", "mt": "t", "concat": "cat", "getitem": "select", "iter": "unbind"},
}
_OVER_CLASSES = ("cross_entropy", "nll_loss")
_WITH_AXES = ("sum", "mean", "var", "std", "unbind")


@dataclass(eq=False, slots=True)
class TracedOp:
    """One call, as an `Op`. It keeps no tensor but scalars."""

    name: str
    inputs: list[Op | None] = field(default_factory=list)
    sizes: tuple[int, ...] = ()
    axes: tuple[int, ...] | None = None
    divisor: Number | None = None
    operands: tuple[Any, ...] = ()
    value: Any = None

    def count(self) -> Number | None:
        return self.divisor

    def operand(self, place: int) -> Number | None:
        return None if place >= len(self.operands) or self.operands[place] is None else as_number(self.operands[place])


@functools.cache
def _name_of(function: Callable[..., Any]) -> str:
    owner = getattr(function, "__self__", None) if function.__name__ == "__get__" else function  # as of `tensor.T`
    name = getattr(owner, "__name__", "").replace("_", "").lower()
    return _ALIASES.get(name, name)


class Trace(TorchFunctionMode):
    """`with Trace() as trace:` notes each operation on values that depend on parameters."""

    def __init__(self) -> None:
        super().__init__()
        self._ops: dict[int, tuple[Callable[[], object], TracedOp]] = {}  # by the id of what each has given
        self.shapes: list[torch.Size] = []  # of the results, in their order

    def op_of(self, value: object) -> TracedOp | None:
        if (known := self._ops.get(id(value))) is not None and known[0]() is value:
            return known[1]
        return TracedOp("leaf", sizes=tuple(value.size())) if isinstance(value, nn.Parameter) else None

    def terms_of(self, value: object, samples: int) -> list[Term]:
        """Call it after the block."""
        return [] if (op := self.op_of(value)) is None else terms_of(op, samples)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if not torch.compiler.is_compiling():
            with contextlib.suppress(LookupError, TypeError, AttributeError, RuntimeError):  # an odd call is opaque
                self._note_call(function, args, kwargs, result)
        return result

    def _note_call(self, function: Any, args: Any, kwargs: dict[str, Any], result: object) -> None:
        if isinstance(result, Tensor):
            if op := self._op_for(function, args, kwargs):
                self._note(result, op)
        elif type(result) is float and args and (op := self.op_of(args[0])):  # as from `item`
            self._ops[id(result)] = (lambda: result, op)
        elif isinstance(result, tuple) and result and isinstance(result[0], Tensor):
            op = self._op_for(function, args, kwargs)
            for each in result if op else ():
                if isinstance(each, Tensor) and op:
                    self._ops[id(each)] = (weakref.ref(each), op)

    def _note(self, result: Tensor, op: TracedOp) -> None:
        self._ops[id(result)] = (weakref.ref(result), op)
        if result.is_nested:
            return
        self.shapes.append(result.shape)
        if op.name in ("loss", "sum", "mean", "div", "mul") and result.numel() == 1:
            op.value = result.detach().clone().reshape(())  # `loss += ...` would change it

    def _op_for(self, function: Any, args: Any, kwargs: dict[str, Any]) -> TracedOp | None:
        is_listed = bool(args) and isinstance(args[0], list | tuple)
        operands = args[0] if is_listed else args or tuple(kwargs.values())
        inputs: list[Op | None] = [self.op_of(each) for each in operands]
        is_loss = kwargs.get("reduction", "none") != "none" and isinstance(operands[0], Tensor)
        if not (is_loss or any(inputs) or any(map(self.op_of, kwargs.values()))):
            return None
        op = TracedOp("loss" if is_loss else _name_of(function), inputs)
        if is_loss:
            op.sizes = tuple(operands[0].shape)
            op.divisor = _divisor_of(function, args, kwargs)
        elif op.name in ("mul", "div"):
            op.operands = tuple(None if isinstance(each, Tensor) and each.ndim else each for each in operands)
        elif op.name == "select":
            op.axes = (0,) if isinstance(args[1], int) and function.__name__ == "__getitem__" else ()
        elif op.name in _WITH_AXES and not operands[0].is_nested:
            op.sizes = sizes = tuple(operands[0].shape)
            axes = (
                args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0 if op.name == "unbind" else None))
            )
            if sizes and axes is not None and not isinstance(axes, bool):
                op.axes = tuple(axis % len(sizes) for axis in ([axes] if isinstance(axes, int) else axes))
            if op.name == "mean":
                op.divisor = float(math.prod(sizes if op.axes is None else [sizes[axis] for axis in op.axes]))
        return op


def _divisor_of(function: Any, args: Any, kwargs: dict[str, Any]) -> Number | None:
    """Of one of torch's loss functions, or a constant multiple of that."""
    outputs, reduction = args[0], kwargs["reduction"]
    if reduction == "sum" or kwargs.get("size_average") is False:
        return None
    if reduction == "batchmean":
        return float(len(outputs))
    if function.__name__ == "ctc_loss":
        return float(outputs.shape[1] if outputs.ndim == 3 else 1)
    if function.__name__ not in _OVER_CLASSES or (labels := args[1]).is_floating_point():
        return float(outputs.numel())
    is_counted, weight = labels != kwargs["ignore_index"], kwargs.get("weight")
    return as_number((is_counted if weight is None else weight[labels * is_counted] * is_counted).sum())
