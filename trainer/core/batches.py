"""Batches of any shape: nested mappings, sequences and dataclasses that hold arrays and other things."""

import copy
import dataclasses
import functools
import numbers
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate

from trainer.core.torch_internals import version_of

_ARRAYS = (torch.Tensor, np.ndarray)


def named_parts(batch: Any) -> Mapping[str, Any] | None:
    """The parts of a mapping or a dataclass; None for anything else."""
    if isinstance(batch, Mapping):
        return batch
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return None


def _children(batch: Any) -> list[Any] | None:
    if isinstance(batch, list | tuple):
        return list(batch)
    named = named_parts(batch)
    return None if named is None else list(named.values())


def _rebuild(batch: Any, children: list[Any]) -> Any:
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
    children = None if isinstance(batch, (*_ARRAYS, PackedSequence)) else _children(batch)
    if children is None:
        yield batch
    for child in children or ():
        yield from leaves(child)


def map_tensors(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each tensor, and to each other leaf with a `to` method, such as a graph batch."""
    if isinstance(batch, torch.Tensor | PackedSequence):
        return change(batch)
    children = _children(batch)
    if children is None:
        return change(batch) if callable(getattr(batch, "to", None)) else batch
    changed = [map_tensors(child, change) for child in children]
    return batch if all(new is old for new, old in zip(changed, children, strict=True)) else _rebuild(batch, changed)


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu" and type(batch) is list and all(type(x) is torch.Tensor and x.is_cpu for x in batch):
        return batch
    return map_tensors(batch, lambda leaf: _upload(leaf, device) if device.type == "cuda" else leaf.to(device))


def _upload(leaf: Any, device: torch.device) -> Any:
    """Copy a pinned tensor on a stream of its own, so that it overlaps with the work that is already queued."""
    if not (isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.is_pinned()):
        return leaf.to(device)
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        uploaded = leaf.to(device, non_blocking=True)
    computing.wait_stream(copying)
    uploaded.record_stream(computing)  # or its memory could go to the next copy while it is still in use
    return uploaded


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def own_copy(batch: Any) -> Any:
    """A step may change its batch's entries, and a redo needs them as they were."""
    return batch.copy() if type(batch) in (dict, list) else batch


def to_cpu(batch: Any) -> Any:
    return map_tensors(batch, lambda leaf: leaf.detach().cpu() if isinstance(leaf, torch.Tensor) else leaf)


def size_of(batch: Any) -> int | None:
    """The leading size of the first array, else a list's length."""
    if type(batch) is list and batch and type(batch[0]) is torch.Tensor and batch[0].ndim:
        return batch[0].shape[0]
    if not isinstance(batch, _ARRAYS) and (count := _samples_in_lists(batch)):
        return count
    for leaf in leaves(batch):
        if isinstance(leaf, PackedSequence):
            return int(leaf.batch_sizes[0])
        if isinstance(leaf, _ARRAYS) and leaf.ndim:
            return int(leaf.shape[0])
    return _list_length(batch)


def versions(batch: Any) -> list[int]:
    """Counters that move when one of the batch's tensors is changed in place."""
    parts = batch if type(batch) is list and all(type(each) is torch.Tensor for each in batch) else leaves(batch)
    return [version_of(each) for each in parts if isinstance(each, torch.Tensor) and not each.is_inference()]


def _samples_in_lists(batch: Any) -> int | None:
    """The length of lists that have an entry per sample, as in detection's `(images, targets)`."""
    parts = _children(batch) or [None]
    if not all(type(part) in (list, tuple) for part in parts) or len({len(part) for part in parts}) > 1:
        return None
    # Arrays that all agree on their first axis are columns, however they are nested.
    columns = len({len(leaf) for leaf in leaves(batch) if isinstance(leaf, _ARRAYS) and leaf.ndim}) == 1
    return None if columns or not any(isinstance(leaf, _ARRAYS) for leaf in leaves(batch)) else len(parts[0])


def _list_length(batch: Any) -> int | None:
    if isinstance(batch, list):
        return len(batch)
    lengths = (_list_length(child) for child in _children(batch) or ())
    return next((length for length in lengths if length is not None), None)


def labels_of(batch: Any, inputs: int = 1) -> Any:
    """A mapping's `labels` (or `label`, as Hugging Face datasets say), or the item that follows the inputs."""
    if isinstance(batch, list | tuple):
        return batch[min(inputs, len(batch) - 1)] if len(batch) > 1 else None
    named = named_parts(batch)
    return None if named is None else named.get("labels", named.get("label"))


def split(batch: Any, parts: int) -> list[Any]:
    """Cut a batch into at most `parts` nearly equal pieces. What has no entry per sample goes to each piece whole."""
    size = size_of(batch) or 0
    parts = min(parts, size)
    if parts <= 1:
        return [batch]
    edges = [-(-size * part // parts) for part in range(parts + 1)]
    return [_cut(batch, size, slice(edges[part], edges[part + 1]), top=True) for part in range(parts)]


def _cut(batch: Any, size: int, samples: slice, top: bool = False) -> Any:
    def per_sample(value: Any) -> bool:
        return isinstance(value, _ARRAYS) and value.ndim > 0 and len(value) == size

    if isinstance(batch, _ARRAYS):
        return batch[samples] if per_sample(batch) else batch
    children = _children(batch)
    if children is None:
        return batch
    if isinstance(batch, list | tuple) and not hasattr(batch, "_fields") and len(batch) == size:
        # Two samples in a list look much like a pair of columns.
        columns = any(map(per_sample, leaves(batch))) if top else all(map(per_sample, leaves(batch)))
        if not columns:
            return batch[samples]
    return _rebuild(batch, [_cut(child, size, samples) for child in children])


def concatenate(outputs: list[Any]) -> Any:
    """Join the outputs of batches along the sample axis. Shapes that differ give a list with an entry per sample."""
    first = outputs[0]
    if isinstance(first, _ARRAYS):
        if first.ndim and len({output.shape[1:] for output in outputs}) > 1:
            return [sample for output in outputs for sample in output]
        if isinstance(first, np.ndarray):
            return np.concatenate([np.atleast_1d(output) for output in outputs])
        return torch.cat(outputs) if first.ndim else torch.stack(outputs)
    if isinstance(first, Mapping):
        return {name: concatenate([output[name] for output in outputs]) for name in first}
    if isinstance(first, list):
        return [sample for output in outputs for sample in output]
    children = _children(first)
    if children is None:
        return None if first is None else outputs
    columns = zip(*(_children(output) or () for output in outputs), strict=True)
    return _rebuild(first, [concatenate(list(column)) for column in columns])


def collate(samples: list[Any]) -> Any:
    """torch's default collation, extended to dataclasses, None and other objects."""
    try:
        return default_collate(samples)
    except TypeError:
        columns = [_children(sample) for sample in samples]
        if any(column is None for column in columns):
            return None if all(sample is None for sample in samples) else samples
        return _rebuild(samples[0], [collate(list(column)) for column in zip(*columns, strict=True)])


def fingerprint(batch: Any) -> int:
    """A checksum of the content, to tell whether two processes were given the same batch."""
    checksum = 0
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            data = leaf.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            data = leaf.tobytes()
        else:  # the text of any other object may hold its address
            data = ascii(leaf if isinstance(leaf, str | bytes | numbers.Number | os.PathLike) else type(leaf)).encode()
        checksum = zlib.crc32(data, checksum)
    return checksum
