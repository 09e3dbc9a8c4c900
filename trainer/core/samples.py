"""Where the samples are in a batch: counting them, and cutting a batch between them."""

import enum
import numbers
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from trainer.core.batches import ARRAYS, children_of, is_sequence, leaves, named_children, rebuild

_SCALARS = (type(None), str, bytes, numbers.Number, enum.Enum, os.PathLike, torch.dtype, torch.device)


class Count(NamedTuple):
    """The number of samples in a batch. Unless it `is_settled`, it is a guess."""

    samples: int
    is_settled: bool


def count(batch: Any, loader_samples: int | None = None) -> Count:
    """A collator may have dropped or added some of the `loader_samples`, so a field must bear that number out."""
    if type(batch) is list and batch and type(batch[0]) is torch.Tensor and batch[0].shape[:1] == (loader_samples,):
        return Count(batch[0].shape[0], True)
    fields = list(_lengths(batch))
    if loader_samples is not None and (
        any(loader_samples in each for each in fields) or _is_list_of_samples(batch, loader_samples)
    ):
        return Count(loader_samples, True)
    if loader_samples is not None and {leaf.shape[1:2] for leaf in _arrays(batch)} == {(loader_samples,)}:
        return Count(loader_samples, True)  # time comes first
    if not fields:
        size = len(batch) if is_sequence(batch) else loader_samples or getattr(batch, "num_graphs", None)
        return Count(size or 1, size is not None)
    (first, votes), *others = Counter(length for each in fields for length in each).most_common(2)
    if votes < len(fields) and _is_list_of_samples(batch, len(batch) if type(batch) is list else 0) and len(batch) > 2:
        return Count(len(batch), True)
    return Count(first, votes == len(fields) or votes > others[0][1])


def _arrays(batch: Any) -> list[Any]:
    return [leaf for leaf in leaves(batch) if isinstance(leaf, ARRAYS) and leaf.ndim]


def _lengths(value: Any, is_top: bool = True) -> Iterator[tuple[int, ...]]:
    """For each field, the numbers of samples that it could hold, the likelier first."""
    if isinstance(value, PackedSequence):
        yield (int(value.batch_sizes[0]),)
    elif isinstance(value, ARRAYS):
        if value.ndim:
            yield (len(value),)
    elif is_sequence(value) and not is_top:  # of samples, or of columns
        inner = [each for child in value for each in _lengths(child, False)]
        common = [length for length in (inner[0] if inner else ()) if all(length in each for each in inner)]
        if value:
            yield tuple(dict.fromkeys([*common, len(value)] if _arrays(value) else [len(value), *common]))
    else:
        for child in children_of(value) or ():
            yield from _lengths(child, False)


def _is_list_of_samples(value: Any, size: int) -> bool:
    """Unlike the columns of a batch, samples are all of one kind."""
    if not is_sequence(value) or len(value) != size:
        return False
    return len({(type(each), getattr(each, "dtype", None), getattr(each, "ndim", None)) for each in value}) == 1


def other_fields(batch: Any, size: int, doubtful: Collection[str] = ()) -> dict[str, Any]:
    """The fields that are neither per sample nor plainly the same for all samples, by their path in the batch."""
    found: dict[str, Any] = {}
    _cut(batch, size, slice(0), found.__setitem__, doubtful)
    second_axes = {leaf.shape[1] for leaf in _arrays(batch) if leaf.ndim > 1 and len(leaf) == size}

    def is_broadcast(value: Any) -> bool:
        return isinstance(value, ARRAYS) and value.ndim > 1 and len(value) == 1 and value.shape[1] in second_axes

    return {path: value for path, value in found.items() if not is_broadcast(value)}


def piece_sizes(size: int, parts: int) -> list[int]:
    return [-(-size * (part + 1) // parts) + size * part // -parts for part in range(parts)]


def split(batch: Any, size: int, parts: int, shared: Collection[str] = ()) -> list[Any]:
    """Cut a batch into nearly equal pieces. What has no entry per sample, or is `shared`, goes to each piece whole."""
    pieces, start = [], 0
    for each in piece_sizes(size, parts):
        pieces.append(_cut(batch, size, slice(start, start + each), lambda path, value: None, shared))
        start += each
    return pieces


def _cut(
    value: Any,
    size: int,
    samples: slice,
    found: Callable[[str, Any], None],
    whole: Collection[str],
    path: str = "batch",
) -> Any:
    """`found` is told of each field that is passed on whole, and is no scalar."""

    def per_sample(leaf: Any) -> bool:
        is_dense = isinstance(leaf, ARRAYS) and getattr(leaf, "layout", torch.strided) == torch.strided
        return is_dense and leaf.ndim > 0 and len(leaf) == size

    if isinstance(value, _SCALARS) or getattr(value, "ndim", None) == 0 or (is_sequence(value) and not value):
        return value
    if path not in whole:
        if per_sample(value):
            return value[samples]
        if is_sequence(value) and len(value) == size:
            # Two samples in a list look much like a pair of columns.
            if path == "batch":
                is_columns = not _is_list_of_samples(value, size) or all(size in each for each in _lengths(value))
                is_columns = is_columns and any(size in each for each in _lengths(value))
            else:
                is_columns = all(map(per_sample, leaves(value)))
            if not is_columns:
                return value[samples]
        is_flat_list = is_sequence(value) and path != "batch" and all(isinstance(each, _SCALARS) for each in value)
        if not (isinstance(value, PackedSequence) or is_flat_list) and (children := named_children(value)) is not None:
            cut = [_cut(child, size, samples, found, whole, f"{path}[{name!r}]") for name, child in children]
            return rebuild(value, cut)
    found(path, value)
    return value
