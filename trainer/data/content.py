"""A checksum of what a dataset holds, from whatever in it has an entry per sample. It loads no sample."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from trainer.core import batches

_ENTRIES = 16
_DEEPEST = 6
_MOST_COLUMNS = 64


def length_of(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except (TypeError, NotImplementedError):  # a DataLoader over a stream has a `__len__` that fails
        return None


def content_of(dataset: Any) -> int:
    size = length_of(dataset) or 0
    return batches.fingerprint([size, *_entries_in(dataset, size, 0)])


def _entries_in(thing: Any, size: int, depth: int) -> Iterator[Any]:
    if depth > _DEEPEST or isinstance(thing, str | bytes):
        return
    if (entries := _rows_of(thing, size)) is not None:
        yield entries
    elif depth == 0 or isinstance(thing, Dataset):
        own_size = length_of(thing) or 0
        for value in getattr(thing, "__dict__", {}).values():
            yield from _entries_in(value, own_size, depth + 1)
    elif isinstance(thing, Mapping | list | tuple) and len(thing) <= _MOST_COLUMNS:
        for value in thing.values() if isinstance(thing, Mapping) else thing:
            yield from _entries_in(value, size, depth + 1)


def _rows_of(table: Any, size: int) -> list[Any] | None:
    """A few, if it has one for each sample."""
    if hasattr(table, "_fingerprint") and hasattr(table, "with_format"):  # of Hugging Face. Arrow decodes no file.
        return table.with_format("arrow")[_places(len(table))].to_pylist() if len(table) else []
    if not size or isinstance(table, Dataset) or length_of(table) != size:
        return None
    if hasattr(table, "iloc"):  # of pandas
        return table.iloc[_places(size)].to_numpy().tolist()  # type: ignore[no-any-return]
    if not isinstance(table, list | tuple | range | torch.Tensor | np.ndarray):
        return None
    rows = [table[place] for place in _places(size)]
    return [row if torch.is_tensor(row) else getattr(row, "__dict__", row) for row in rows]


def _places(size: int) -> list[int]:
    return list(range(size - 1, -1, -max(1, size // _ENTRIES)))
