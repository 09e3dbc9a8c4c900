"""Batches of any shape: nested mappings, sequences and dataclasses that hold arrays and other things."""

import copy
import dataclasses
import functools
import math
import numbers
import operator
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate

from trainer.core.torch_internals import version_of

ARRAYS = (torch.Tensor, np.ndarray)
_PLAIN_TENSOR = frozenset([torch.Tensor])
is_on_cpu = operator.attrgetter("is_cpu")


def named_parts(batch: Any) -> Mapping[str, Any] | None:
    """The parts of a mapping or a dataclass; None for anything else."""
    if isinstance(batch, Mapping):
        return batch
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return None


def children_of(batch: Any) -> list[Any] | None:
    if isinstance(batch, list | tuple):
        return list(batch)
    named = named_parts(batch)
    return None if named is None else list(named.values())


def named_children(batch: Any) -> list[tuple[Any, Any]] | None:
    """Each child with its key or place."""
    if isinstance(batch, list | tuple):
        return list(enumerate(batch))
    named = named_parts(batch)
    return None if named is None else list(named.items())


def is_sequence(value: Any) -> bool:
    """A list or tuple whose items have no names."""
    return isinstance(value, list | tuple) and not hasattr(value, "_fields")


def rebuild(batch: Any, children: list[Any]) -> Any:
    """A container like `batch` that holds `children`."""
    if isinstance(batch, list | tuple):
        return type(batch)(*children) if hasattr(batch, "_fields") else type(batch)(children)
    names = list(named_parts(batch) or ())
    if isinstance(batch, Mapping) and not isinstance(batch, MutableMapping):
        return dict(zip(names, children, strict=True))
    twin = copy.copy(batch)
    for name, child in zip(names, children, strict=True):
        if isinstance(twin, dict | MutableMapping):
            twin[name] = child
        else:
            object.__setattr__(twin, name, child)  # also for a frozen dataclass
    return twin


def leaves(batch: Any) -> Iterator[Any]:
    children = None if isinstance(batch, (*ARRAYS, PackedSequence)) else children_of(batch)
    if children is None:
        yield batch
    for child in children or ():
        yield from leaves(child)


def map_tensors(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each tensor, and to each other leaf with a `to` method, such as a graph batch."""
    if isinstance(batch, torch.Tensor | PackedSequence):
        return change(batch)
    children = children_of(batch)
    if children is None:
        return change(batch) if callable(getattr(batch, "to", None)) else batch
    changed = [map_tensors(child, change) for child in children]
    return batch if all(new is old for new, old in zip(changed, children, strict=True)) else rebuild(batch, changed)


def is_list_of_tensors(batch: Any) -> bool:
    """The usual batch, which has short cuts."""
    return type(batch) is list and _PLAIN_TENSOR.issuperset(map(type, batch))


def own_copy(batch: Any) -> Any:
    """A step may change its batch's entries, and a redo needs them as they were."""
    return batch.copy() if type(batch) in (dict, list) else batch


def cloned(batch: Any) -> Any:
    """With containers, tensors and arrays of its own."""
    if isinstance(batch, ARRAYS):
        return batch.clone() if isinstance(batch, torch.Tensor) else batch.copy()
    children = None if isinstance(batch, PackedSequence) else children_of(batch)
    return batch if children is None else rebuild(batch, [cloned(child) for child in children])


def to_cpu(batch: Any) -> Any:
    return map_tensors(batch, lambda leaf: leaf.detach().cpu() if isinstance(leaf, torch.Tensor) else leaf)


def versions(batch: Any) -> list[int]:
    """Counters that move when one of the batch's tensors is changed in place."""
    parts = batch if is_list_of_tensors(batch) else leaves(batch)
    return [version_of(each) for each in parts if isinstance(each, torch.Tensor) and not each.is_inference()]


def labels_of(batch: Any, inputs: int = 1) -> Any:
    """A mapping's `labels` (or `label`, as Hugging Face datasets say), or the item that follows the inputs."""
    if isinstance(batch, list | tuple):
        return batch[min(inputs, len(batch) - 1)] if len(batch) > 1 else None
    named = named_parts(batch)
    return None if named is None else named.get("labels", named.get("label"))


def collate(samples: list[Any]) -> Any:
    """torch's default collation, extended to dataclasses, None and other objects."""
    try:
        return default_collate(samples)
    except RuntimeError as error:
        error.add_note(
            "Samples of different sizes need a data_collator. Pass preprocessor=tokenizer to pad tokenized rows, or "
            "data_collator=Chat(tokenizer) for conversations."
        )
        raise
    except TypeError:
        columns = [children_of(sample) for sample in samples]
        if any(column is None for column in columns):
            return None if all(sample is None for sample in samples) else samples
        return rebuild(samples[0], [collate(list(column)) for column in zip(*columns, strict=True)])


class OneByOne(list[Any]):
    """Batches of one sample each, in place of a batch whose samples differ in size."""


def collate_for_prediction(samples: list[Any]) -> Any:
    try:
        return collate(samples)
    except RuntimeError:
        return OneByOne(collate([each]) for each in samples)


def excerpt(leaf: Any, most: int) -> Any:
    """Of a large array, a view of at most `most` values that are spread over it. Anything else as it is."""
    is_dense = isinstance(leaf, np.ndarray) or _is_dense_tensor(leaf)
    return leaf[_spread_over(tuple(leaf.shape), most)] if is_dense and math.prod(leaf.shape) > most else leaf


def _is_dense_tensor(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not (leaf.is_nested or leaf.is_meta)


@functools.lru_cache(maxsize=256)
def _spread_over(shape: tuple[int, ...], most: int) -> tuple[slice, ...]:
    """The first axis is thinned last, so that each sample of a batch is seen."""
    counts = list(shape)
    while math.prod(counts) > most:
        axes = [axis for axis in range(1, len(counts)) if counts[axis] > 1]
        counts[max(axes, key=counts.__getitem__, default=0)] //= 2
    steps = [-(-size // count) for size, count in zip(shape, counts, strict=True)]
    return tuple(slice((step - 1) // 2, None, step) for step in steps)


def has_fingerprint(batch: Any) -> bool:
    """Whether `fingerprint` sees all of its content."""
    kinds = (type(None), str, bytes, numbers.Number, os.PathLike, *ARRAYS)
    return all(isinstance(leaf, kinds) and not getattr(leaf, "is_sparse", False) for leaf in leaves(batch))


def fingerprint(batch: Any) -> int:
    """A checksum of the content, to tell whether two processes were given the same batch."""
    checksum = 0
    for leaf in leaves(batch):
        if _is_dense_tensor(leaf):
            data = _bytes_of(leaf)
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            data = leaf.tobytes()
        else:  # the text of any other object may hold its address
            data = ascii(leaf if isinstance(leaf, str | bytes | numbers.Number | os.PathLike) else type(leaf)).encode()
        checksum = zlib.crc32(data, checksum)
    return checksum


def _bytes_of(tensor: torch.Tensor) -> bytes:
    try:
        return tensor.numpy(force=True).tobytes()
    except (TypeError, RuntimeError):  # NumPy lacks the dtype
        values = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return values.view(torch.uint8).numpy().tobytes()
