"""`compile=True`: kernels made for the run's first few batch shapes, and one set for all others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainer.core import batches, torch_internals
from trainer.core.state import StepContext
from trainer.core.table import Stateful

_STATIC_SHAPES = 4
_MOST_COMPILATIONS = 64  # of one function. Past its limit, which is 8, torch runs it uncompiled.


class Compiler(Stateful):
    """torch would choose by the shapes that this launch has seen. These are the run's, so a continued run agrees."""

    def __init__(self, context: StepContext) -> None:
        self._context = context
        self._static: list[list[list[int]]] = []

    def function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        torch_internals.allow_compilations(_MOST_COMPILATIONS)
        static, dynamic = (torch.compile(function, dynamic=each) for each in (False, True))
        return lambda *arguments, **keywords: (static if self._is_static() else dynamic)(*arguments, **keywords)

    def module(self, module: nn.Module) -> None:
        """In place, as `Module.compile` does it."""
        torch_internals.compile_call(module, self.function)

    def _is_static(self) -> bool:
        context = self._context
        shapes = [list(each.shape) for each in batches.leaves(context.batch) if isinstance(each, torch.Tensor)]
        is_new = context.training and context.batch is not None and shapes not in self._static
        if is_new and len(self._static) < _STATIC_SHAPES:
            self._static = [*self._static, shapes]
        return shapes in self._static

    def state_dict(self) -> list[list[list[int]]]:
        return self._static

    def load_state_dict(self, state: list[list[list[int]]]) -> None:
        self._static = state
