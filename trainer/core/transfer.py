"""Getting a batch onto the device without making the host wait."""

import contextlib
import functools
from collections.abc import Collection
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from trainer.core import batches, serialization
from trainer.core.rng import CPU
from trainer.core.weights import is_sharded
from trainer.errors import CheckpointError


def can_pin(device: torch.device) -> bool:
    """MPS shares its memory with the host."""
    return device.type not in ("cpu", "mps", "meta")


def pinned(batch: Any) -> Any:
    return batches.map_tensors(batch, _pinned)


def _pinned(leaf: Any) -> Any:
    if not _is_dense_on_host(leaf) or leaf.is_pinned():
        return leaf
    try:
        # Pinning keeps the strides: a column would take its whole table's room, and an expanded view would fail.
        return (leaf if leaf.is_contiguous() else leaf.clone()).pin_memory()
    except RuntimeError:  # the driver has no more to give, which only makes the copy slower
        return leaf


def _is_dense_on_host(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.layout == torch.strided and not leaf.is_nested


def to_device(batch: Any, device: torch.device) -> Any:
    if device == CPU and batches.is_list_of_tensors(batch) and all(map(batches.is_on_cpu, batch)):
        return batch
    return batches.map_tensors(batch, functools.partial(_moved, device))


def _moved(device: torch.device, leaf: Any) -> Any:
    if isinstance(leaf, PackedSequence):  # its batch sizes stay on the host
        data, order, inverse = to_device([leaf.data, leaf.sorted_indices, leaf.unsorted_indices], device)
        return PackedSequence(data, leaf.batch_sizes, order, inverse)
    if device.type == "mps" and getattr(leaf, "dtype", None) is torch.float64:
        leaf = leaf.float()  # it has no doubles, and Python's floats are collated as those
    if can_pin(device) and _is_dense_on_host(leaf):
        return _upload(_pinned(leaf), device)
    return leaf.to(device)


def _upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """On a stream of its own, so that the copy overlaps with the work that is already queued."""
    module = torch.get_device_module(device)
    computing, copying = module.current_stream(device), _copy_stream(device)
    with module.stream(copying):
        uploaded = tensor.to(device, non_blocking=True)
    computing.wait_stream(copying)
    uploaded.record_stream(computing)  # or its memory could go to the next copy while it is still in use
    return uploaded


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


def on_device(state: Any) -> list[str]:
    """The paths of the tensors that are not on the CPU."""
    paths = []

    def note(tensor: torch.Tensor, where: str) -> None:
        if not (tensor.is_cpu or is_sharded(tensor)):
            paths.append(where)

    with contextlib.suppress(CheckpointError):  # saving it says what is wrong, and where
        serialization.encode(state, "", note)
    return paths


def placed(state: Any, paths: Collection[str], device: torch.device) -> Any:
    """The state with the tensors at these paths on the device."""
    if not paths:
        return state
    wanted = set(paths)

    def move(tensor: torch.Tensor, where: str) -> torch.Tensor:
        return tensor.to(device) if where in wanted and tensor.is_cpu else tensor

    return serialization.decode(serialization.encode(state, "", move))
