"""Checksums of what a dataset holds, from its arrays and whatever else in it has an entry per sample.

No sample is loaded, and the cost does not depend on the size or the shape of the data.
"""

import dataclasses
import itertools
import os
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from trainer.core import batches

_ROWS = 32  # of each table
_MOST_TABLES = 32
_MOST_OBJECTS = 2000  # among which tables are looked for
_MOST_CHILDREN = 64
_MOST_PARTS = 128  # of a row
_MOST_FIELDS = 8  # of a sequence whose places each have a meaning, such as (file, label)
_MOST_VALUES = 256  # of an array in a row
_MOST_BYTES = 4096  # of a text or a file
_WITHOUT_FIELDS = (*batches.ARRAYS, Mapping, list, tuple, str, os.PathLike)


def length_of(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except (TypeError, NotImplementedError):  # a DataLoader over a stream has a `__len__` that fails
        return None


class Content:
    """A few values of each column of some datasets. A column is one field of a table's rows, such as `samples.text`.

    Attributes:
        sums: A checksum for each column. That of a column of paths leaves out the folder that they have in common.
        roots: The checksum of that folder, for each column that has one.
    """

    def __init__(self, datasets: Mapping[str, Any], earlier: "Content | None" = None) -> None:
        """A table that `earlier` has read and that cannot change is not read again: its disk may be gone by now."""
        self.sums: dict[str, int] = {}
        self.roots: dict[str, int] = {}
        self._paths: dict[str, list[str]] = {}
        self._read_only: dict[str, tuple[Any, dict[str, int]]] = earlier._read_only if earlier else {}
        for name, dataset in datasets.items():
            if (size := length_of(dataset)) is not None:
                self.sums[f"len({name})"] = size
            for table_name, table in itertools.islice(_tables_in(dataset, name), _MOST_TABLES):
                self.sums |= self._sums_of(table_name, table)

    def _sums_of(self, name: str, table: Any) -> dict[str, int]:
        known, sums = self._read_only.get(name, (None, {}))
        if known is table:
            return sums
        columns: dict[str, list[Any]] = defaultdict(list)
        for row in _rows_of(table):
            for column, value in _fields_of(row, name):
                columns[column].append(value)
        sums = {column: batches.fingerprint(self._without_root(column, values)) for column, values in columns.items()}
        if _is_hugging_face(table) or (isinstance(table, np.ndarray) and not table.flags.writeable):
            self._read_only[name] = (table, sums)
        return sums

    def _without_root(self, column: str, values: list[Any]) -> list[Any]:
        if not all(isinstance(each, str) for each in values):
            return values
        paths = [each.replace(os.sep, "/").split("/") for each in values]
        root = list(itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))
        if root:
            self.roots[column] = batches.fingerprint(paths[0][: len(root)])
            self._paths[column] = values
        return [path[len(root) :] for path in paths]

    def file_sums(self) -> dict[str, int]:
        """For each column that names files which exist, a checksum of a little of each. It reads the disk."""
        found = ((column, paths) for column, paths in self._paths.items() if all(map(os.path.isfile, paths)))
        sums = {column: _sum_of_files(paths) for column, paths in itertools.islice(found, _MOST_FIELDS)}
        return {column: each for column, each in sums.items() if each is not None}

    def whole_sum(self) -> int:
        """One number for all of it, the folders included."""
        return batches.fingerprint([self.sums, self.roots])


def _tables_in(dataset: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each array, and each list that has an entry per sample, with its name, also in the datasets that it wraps."""
    waiting = deque([(name, dataset, length_of(dataset) or 0)])
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_OBJECTS:
        name, thing, size = waiting.popleft()
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        if _is_table(thing, size):
            yield name, thing
        elif thing is dataset or isinstance(thing, Dataset):
            size = length_of(thing) or 0
            waiting += [(f"{name}.{key}", value, size) for key, value in getattr(thing, "__dict__", {}).items()]
        elif isinstance(thing, Mapping | list | tuple) and len(thing) <= _MOST_CHILDREN:
            waiting += [(f"{name}.{key}", value, size) for key, value in batches.named_children(thing) or ()]


def _is_hugging_face(thing: Any) -> bool:
    return hasattr(thing, "_fingerprint") and hasattr(thing, "with_format")


def _is_table(thing: Any, size: int) -> bool:
    """An array may have any length: samples may be windows of it, or a stream's."""
    if isinstance(thing, batches.ARRAYS) or hasattr(thing, "iloc"):
        return bool(length_of(thing))
    return _is_hugging_face(thing) or (size > 0 and isinstance(thing, list | tuple | range) and len(thing) == size)


def _rows_of(table: Any) -> list[Any]:
    size = len(table)
    if _is_hugging_face(table):  # Arrow decodes no file
        return table.with_format("arrow")[_places(size)].to_pylist() if size else []
    if hasattr(table, "iloc"):  # of pandas
        chosen = table.iloc[_places(size)].to_numpy().tolist()
        return [dict(enumerate(row)) for row in chosen] if table.ndim > 1 else list(chosen)
    if isinstance(table, batches.ARRAYS):
        return [table[place] for place in _places(size)]
    rows = _entries_of(table, _places(size))
    return [row if isinstance(row, _WITHOUT_FIELDS) else getattr(row, "__dict__", row) for row in rows]


def _entries_of(sequence: Any, places: list[int]) -> list[Any]:
    """A subclass's own `__getitem__` may load, count or draw random numbers."""
    kind: Any = next(each for each in (list, tuple, range) if isinstance(sequence, each))
    return [kind.__getitem__(sequence, place) for place in places if place < kind.__len__(sequence)]


def _places(size: int, count: int = _ROWS) -> list[int]:
    return sorted({(size - 1) * place // (count - 1) for place in range(count)})


def _fields_of(row: Any, table: str) -> Iterator[tuple[str, Any]]:
    """The nearest first. A row may lead to its parent, and from there to all other rows and to itself."""
    waiting = deque([(table, row)])
    for _ in range(_MOST_PARTS):
        if not waiting:
            return
        name, value = waiting.popleft()
        if (parts := _parts_of(value)) is not None:
            waiting += [(f"{name}.{key}", part) for key, part in parts]
        elif isinstance(value, str | os.PathLike):
            yield name, os.fsdecode(value)[:_MOST_BYTES]
        elif value is not None:  # as in a cache that is not filled yet
            yield name, value[:_MOST_BYTES] if isinstance(value, bytes) else batches.excerpt(value, _MOST_VALUES)


def _parts_of(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, list | tuple):
        if len(value) <= _MOST_FIELDS:
            return list(enumerate(value))
        entries = _entries_of(value, _places(len(value), _MOST_FIELDS))
        return [("length", len(value)), *(("*", each) for each in entries)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        return [(f"{key!s:.40}", part) for key, part in itertools.islice(value.items(), _MOST_CHILDREN)]
    return None


def _sum_of_files(paths: list[str]) -> int | None:
    """Of their sizes and their middles, since headers are often alike. None if one cannot be read."""
    checksum = 0
    try:
        for path in paths:
            with open(path, "rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size - _MOST_BYTES) // 2)
                checksum = zlib.crc32(b"%d %b" % (size, file.read(_MOST_BYTES)), checksum)
    except OSError:
        return None
    return checksum
