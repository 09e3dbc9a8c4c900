"""A tensor in a file, of which only the rows that are needed get read."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(eq=False)
class StoredTensor:
    """`read` takes a slice of the first dimension, or `...` for the whole."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[Any], torch.Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: Any) -> torch.Tensor:
        return self.read(rows)


def whole(value: Any) -> Any:
    return value[...] if isinstance(value, StoredTensor) else value
