"""The unit in which a checkpoint records the position in a stream.

For most batches it is their samples. It is part of format 1, and must stay as it is where it counts something else.
"""

from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from trainer.core.batches import ARRAYS, children_of, leaves


def stream_units(batch: Any) -> int:
    """The leading size of the first array, else a list's length, else 1."""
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
