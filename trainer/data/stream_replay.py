"""Replaying a stream up to a checkpoint: the unit of its position, a checksum of its batches, and the progress."""

import logging
import os
import time
import zlib
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from trainer.core import batches, liveness
from trainer.core.batches import ARRAYS, children_of, leaves
from trainer.core.text import is_interactive, open_bar

_MOST_VALUES = 1 << 14  # of an array
_MOST_WAITING = 64  # batches on a device. Reading them makes the host wait, so it is done for many at once.

Mark = int | list[Any]  # a batch's checksum, or what that is to be computed from
log = logging.getLogger("trainer")

_SECONDS_BETWEEN_LINES = 10.0


def stream_units(batch: Any) -> int:
    """The unit of a stream's position: the leading size of the first array, else a list's length, else 1.

    For most batches it is their samples. It is part of format 1, and must stay as it is where it counts something else.
    """
    return _leading_size(batch) or 1


def _leading_size(batch: Any) -> int | None:
    if type(batch) is list and batch and type(batch[0]) is torch.Tensor and batch[0].ndim:
        return batch[0].shape[0]
    if not isinstance(batch, ARRAYS) and (count := _samples_in_lists(batch)):
        return count
    for leaf in leaves(batch):
        if isinstance(leaf, PackedSequence):
            return int(leaf.batch_sizes[0])
        if isinstance(leaf, ARRAYS) and leaf.ndim:
            return int(leaf.shape[0])
    return _list_length(batch)


def _samples_in_lists(batch: Any) -> int | None:
    """The length of lists that have an entry per sample, as in detection's `(images, targets)`."""
    parts = children_of(batch) or [None]
    if not all(type(part) in (list, tuple) for part in parts) or len({len(part) for part in parts}) > 1:
        return None
    # Arrays that all agree on their first axis are columns, however they are nested.
    columns = len({len(leaf) for leaf in leaves(batch) if isinstance(leaf, ARRAYS) and leaf.ndim}) == 1
    return None if columns or not any(isinstance(leaf, ARRAYS) for leaf in leaves(batch)) else len(parts[0])


def _list_length(batch: Any) -> int | None:
    if isinstance(batch, list):
        return len(batch)
    lengths = (_list_length(child) for child in children_of(batch) or ())
    return next((length for length in lengths if length is not None), None)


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
    """The number of batches that a pass has used, and their checksum, by which its replay is tested."""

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


class ReplayProgress:
    """A bar in a terminal, and a line now and then elsewhere."""

    def __init__(self, total: int, reason: str, is_main: bool) -> None:
        log.info("Replaying %s samples of the stream to reach the checkpoint's position, as %s.", f"{total:,}", reason)
        self._bar = open_bar("Replaying", 0, total, "samples") if is_main and is_interactive() else None
        self._total = total
        self._last_line = time.monotonic()

    def show(self, done: int) -> None:
        liveness.beat()
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info("Replayed %s of %s samples.", f"{done:,}", f"{self._total:,}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
