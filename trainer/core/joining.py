"""Joining the outputs of batches into those of the whole set."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainer.core.batches import ARRAYS, children_of, named_children, rebuild


class Joiner:
    """Joins each output along the axis that, in every batch, is as long as that batch had samples.

    The last `probes` outputs only help to find that axis, and are left out.
    """

    def __init__(self, sizes: Sequence[int], probes: int = 0) -> None:
        self._sizes = sizes
        self._kept = len(sizes) - probes
        self.is_ambiguous = False  # some output had several such axes
        self.without_axis: list[str] = []

    def join(self, outputs: Sequence[Any], path: str = "outputs") -> Any:
        first = outputs[0]
        if isinstance(first, ARRAYS):
            return self._join_arrays(outputs, path)
        if isinstance(first, Mapping):
            return {name: self.join([each[name] for each in outputs], f"{path}[{name!r}]") for name in first}
        if isinstance(first, list | tuple) and not hasattr(first, "_fields") and not self._has_columns(outputs):
            return [sample for each in outputs[: self._kept] for sample in each]
        if (children := named_children(first)) is None:
            return None if first is None else list(outputs[: self._kept])
        columns = zip(*(children_of(each) or () for each in outputs), strict=True)
        joined = [self.join(column, f"{path}[{name!r}]") for (name, _), column in zip(children, columns, strict=True)]
        return tuple(joined) if isinstance(first, list) else rebuild(first, joined)

    def _has_columns(self, outputs: Sequence[Any]) -> bool:
        """Whether these lists or tuples have an entry for each of several outputs, and not for each sample."""
        if len({len(each) for each in outputs}) > 1:
            return False
        if isinstance(outputs[0], tuple):
            return True
        pairs = list(zip(outputs, self._sizes, strict=True))
        if not all(len(each) == size for each, size in pairs):
            return any(isinstance(item, ARRAYS) or children_of(item) is not None for item in outputs[0])
        fits = all(isinstance(item, ARRAYS) and item.shape[:1] == (size,) for each, size in pairs for item in each)
        self.is_ambiguous |= fits
        return fits

    def _join_arrays(self, outputs: Sequence[Any], path: str) -> Any:
        kept = list(outputs[: self._kept])
        library: Any = np if isinstance(outputs[0], np.ndarray) else torch
        if not outputs[0].ndim:
            return library.stack(kept)
        pairs = list(zip(outputs, self._sizes, strict=True))
        axes = [axis for axis in range(outputs[0].ndim) if all(x.shape[axis : axis + 1] == (n,) for x, n in pairs)]
        self.is_ambiguous |= len(axes) > 1
        if not axes and len(kept) > 1:
            self.without_axis.append(path)
        axis = axes[0] if axes else 0
        if len({(*each.shape[:axis], *each.shape[axis + 1 :]) for each in kept}) > 1:
            return [sample for each in kept for sample in library.moveaxis(each, axis, 0)]
        return library.concatenate(kept, axis)
