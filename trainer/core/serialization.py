"""Turning state into what `torch.load(weights_only=True)` accepts, and back."""

import collections
import enum
import io
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from trainer.errors import CheckpointError

TAG = "__stored_as__"
_SIMPLE = (type(None), bool, int, float, str, complex)

TensorRule = Callable[[torch.Tensor, str], Any]


def _on_cpu(tensor: torch.Tensor, where: str) -> torch.Tensor:
    return tensor.detach().cpu()


def encode(value: Any, where: str = "state", tensor: TensorRule = _on_cpu) -> Any:
    """A copy of the containers, in which `tensor` has been applied to each tensor."""
    if type(value) in _SIMPLE:
        return value
    if isinstance(value, torch.Tensor):
        return tensor(value, where)
    if isinstance(value, Mapping):
        items = {encode(k, where): encode(v, f"{where}.{k}", tensor) for k, v in value.items()}
        return collections.Counter(items) if isinstance(value, collections.Counter) else items
    if isinstance(value, list | tuple):
        if all(type(item) in _SIMPLE for item in value):
            encoded = list(value)
        else:
            encoded = [encode(item, f"{where}.{place}", tensor) for place, item in enumerate(value)]
        return encoded if isinstance(value, list) else tuple(encoded)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return {TAG: "array", "data": data, "dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, set | frozenset | collections.deque | bytes):
        kind = "set" if isinstance(value, set | frozenset) else "bytes" if isinstance(value, bytes) else "deque"
        return {TAG: kind, "data": encode(list(value), where, tensor), "maxlen": getattr(value, "maxlen", None)}
    if isinstance(value, io.BytesIO):
        return {TAG: "buffer", "data": torch.from_numpy(np.frombuffer(value.getvalue(), np.uint8).copy())}
    if isinstance(value, pathlib.PurePath):
        return {TAG: "path", "data": str(value)}
    if isinstance(value, enum.Enum):
        return encode(value.value, where)
    if isinstance(value, torch.dtype | torch.device):
        return value
    for simple in (str, float, int):
        if isinstance(value, simple):
            return simple(value)
    if hasattr(type(value), "__dataclass_fields__"):  # comes back as a dict: a checkpoint names no class
        return encode({name: getattr(value, name) for name in value.__dataclass_fields__}, where, tensor)
    raise CheckpointError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. Use tensors, arrays and plain data."
    )


def decode(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(item if type(item) in _SIMPLE else decode(item) for item in value)
    if not isinstance(value, dict) or isinstance(value, collections.Counter):
        return value
    kind = value.get(TAG)
    if kind == "array":
        return np.frombuffer(value["data"].numpy().tobytes(), value["dtype"]).reshape(value["shape"]).copy()
    if kind == "buffer":
        return io.BytesIO(value["data"].numpy().tobytes())
    if kind == "deque":
        return collections.deque(decode(value["data"]), value["maxlen"])
    makers: dict[Any, Any] = {"set": set, "bytes": bytes, "path": pathlib.Path}
    if kind in makers:
        return makers[kind](decode(value["data"]))
    return {key: decode(item) for key, item in value.items()}


def copied(state: Any) -> Any:
    """A copy on the CPU of a state without shards, which later changes do not reach."""
    return kept(state)()


def kept(state: Any) -> Callable[[], Any]:
    """A function that gives the state as it is now. Meanwhile all is on the CPU, and shards are put back in place."""
    shards: list[tuple[torch.Tensor, torch.Tensor]] = []

    def keep(tensor: Any, where: str) -> Any:
        if not hasattr(tensor, "placements"):
            return tensor.detach().to("cpu", copy=True)
        local = tensor.detach().to_local()
        shards.append((local, local.to("cpu", copy=True)))
        return tensor.detach()

    def give() -> Any:
        for live, values in shards:
            live.copy_(values)
        return copy

    copy = decode(encode(state, tensor=keep))
    return give


def is_storable(value: Any) -> bool:
    try:
        encode(value, tensor=lambda tensor, where: None)
    except CheckpointError:
        return False
    return True


def is_plain_data(value: Any) -> bool:
    """Whether it comes back from a checkpoint just as it is, and is no tensor."""
    if type(value) in (list, tuple, set):
        return all(map(is_plain_data, value))
    if type(value) is dict:
        return all(is_plain_data(key) and is_plain_data(item) for key, item in value.items())
    return type(value) in _SIMPLE or isinstance(value, pathlib.PurePath | torch.dtype | torch.device | np.number)
