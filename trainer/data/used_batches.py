"""A running checksum of the batches that a pass over a stream has used, by which its replay is tested."""

import os
import zlib
from typing import Any

import numpy as np
import torch

from trainer.core import batches

_MOST_VALUES = 1 << 14  # of an array
_MOST_WAITING = 64  # batches on a device. Reading them makes the host wait, so it is done for many at once.

Mark = int | list[Any]  # a batch's checksum, or what that is to be computed from


def mark_of(batch: Any) -> Mark:
    """Take it before the step, which may change the batch."""
    parts = [_part_of(leaf) for leaf in batches.leaves(batch)]
    if all(part.is_cpu for part in parts if isinstance(part, torch.Tensor)):
        return batches.fingerprint(parts)
    return [_copied(part) for part in parts]


def _copied(part: Any) -> Any:
    if isinstance(part, torch.Tensor):
        return part.detach().clone()
    return part.copy() if isinstance(part, np.ndarray) else part


def _part_of(leaf: Any) -> Any:
    """A file counts by its name, since the same files may lie under another root."""
    return os.path.basename(leaf) if isinstance(leaf, str | os.PathLike) else batches.excerpt(leaf, _MOST_VALUES)


class UsedBatches:
    """Their number and their checksum."""

    def __init__(self, count: int = 0, checksum: int = 0) -> None:
        self.count = count
        self._checksum = checksum
        self._waiting: list[Mark] = []

    def add(self, mark: Mark) -> None:
        self.count += 1
        self._waiting.append(mark)
        if len(self._waiting) >= _MOST_WAITING:
            self.checksum()

    def checksum(self) -> int:
        for mark in self._waiting:
            own = mark if isinstance(mark, int) else batches.fingerprint(mark)
            self._checksum = zlib.crc32(own.to_bytes(4), self._checksum)
        self._waiting.clear()
        return self._checksum
