"""Sharded tensors. Each process writes its own parts, and the checkpoint file, written last, refers to them."""

import enum
import functools
import io
import pickle
import re
import uuid
import warnings
import zipfile
import zlib
from collections.abc import Callable
from typing import Any, cast

import torch

from trainer.checkpoints.sums import check_sums
from trainer.core import liveness, serialization, storage, torch_internals
from trainer.core.weights import StoredTensor
from trainer.errors import CheckpointError
from trainer.parallel.processes import Processes

FOLDER = re.compile(r"shards_(\d+)_[0-9a-f]{8}")
_INDEX_FILE = ".metadata"


class DamagedShardsError(ValueError):
    """About the shards' content, and never about the storage."""


def folder_name(step: int) -> str:
    """Never that of an earlier save at the same step, whose file is valid until the new one replaces it."""
    return f"shards_{step}_{uuid.uuid4().hex[:8]}"


def save(state: dict[str, Any], run_folder: str, name: str, processes: Processes) -> dict[str, Any]:
    """All processes call this on a snapshot, and it returns once all are done. In the result, shards are references."""
    import torch.distributed.checkpoint as dcp

    class Planner(dcp.DefaultSavePlanner):  # type: ignore[name-defined,misc]
        """Gives a sign of life with each tensor."""

        def resolve_data(self, write_item: Any) -> Any:
            liveness.beat()
            return super().resolve_data(write_item)

    sharded: dict[str, torch.Tensor] = {}
    first_names: dict[int, str] = {}

    def refer(tensor: torch.Tensor, where: str) -> Any:
        if not hasattr(tensor, "placements"):
            return tensor
        where = first_names.setdefault(id(tensor), where)  # one that stands twice in the state is written once
        sharded[where] = tensor.detach()
        return {serialization.TAG: "shard", "key": where, "shape": tuple(tensor.shape), "dtype": tensor.dtype}

    encoded: dict[str, Any] = serialization.encode(state, "checkpoint", refer)
    folder = storage.join(run_folder, name)
    writer = torch_internals.shard_writer(folder)
    try:
        dcp.save(sharded, storage_writer=writer, planner=Planner(), process_group=processes.group)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise CheckpointError(f"The shards in {name} could not be written: {error}") from None
    index = storage.read_bytes(storage.join(folder, _INDEX_FILE)) if processes.is_main else b""
    return {**encoded, "shards": name, "shards_sum": zlib.crc32(index)}


def _resolved(value: Any, resolve: Callable[[dict[str, Any]], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_resolved(item, resolve) for item in value)
    if type(value) is not dict:
        return value
    if value.get(serialization.TAG) == "shard":
        return resolve(value)
    return {key: _resolved(item, resolve) for key, item in value.items()}


def load(encoded: dict[str, Any], folder: str, mesh: Any) -> dict[str, Any]:
    from torch.distributed import tensor as distributed

    tensors: dict[str, torch.Tensor] = {}

    def make_room(shard: dict[str, Any]) -> torch.Tensor:
        if mesh is None:
            empty = torch.empty(shard["shape"], dtype=shard["dtype"])
        else:
            layout = [*[distributed.Replicate()] * (mesh.ndim - 1), distributed.Shard(0)]
            empty = distributed.empty(shard["shape"], dtype=shard["dtype"], device_mesh=mesh, placements=layout)
        return tensors.setdefault(shard["key"], empty)

    resolved: dict[str, Any] = _resolved(encoded, make_room)
    _fill(tensors, folder)
    return {**resolved, "shards": None}


def left_on_disk(saved: dict[str, Any], run_folder: str) -> dict[str, Any]:
    """A checkpoint that was read without its shards, with a `StoredTensor` in the place of each."""

    def read(shard: dict[str, Any], rows: Any) -> torch.Tensor:
        tensor = torch.empty(shard["shape"], dtype=shard["dtype"])
        _fill({shard["key"]: tensor}, storage.join(run_folder, saved["shards"]))
        return tensor[rows]

    def stored(shard: dict[str, Any]) -> StoredTensor:
        return StoredTensor(torch.Size(shard["shape"]), shard["dtype"], functools.partial(read, shard))

    return dict(_resolved(saved, stored))


def _fill(tensors: dict[str, torch.Tensor], folder: str) -> None:
    import torch.distributed.checkpoint as dcp

    try:
        with warnings.catch_warnings(action="ignore"):  # that it runs in one process, as intended
            torch_internals.load_shards_alone(tensors, folder)
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise CheckpointError(f"The shards in {storage.split(folder)[1]} could not be read: {error}") from None


def checked_folder(encoded: dict[str, Any], run_folder: str, verify: bool) -> str:
    """The folder of a checkpoint's shards, if their index is intact. With `verify`, each of them is read as well."""
    if not FOLDER.fullmatch(str(encoded["shards"])):
        raise DamagedShardsError("it names no folder of shards")
    folder = storage.join(run_folder, encoded["shards"])
    index = storage.read_bytes(storage.join(folder, _INDEX_FILE))
    spans: dict[str, list[tuple[int, int]]] = {}
    for part in _parse_index(index).storage_data.values():
        spans.setdefault(part.relative_path, []).append((part.offset, part.length))
    if encoded.get("shards_sum", zlib.crc32(index)) != zlib.crc32(index):
        raise DamagedShardsError("the index of its shards is damaged")
    for name in spans if verify else ():
        _verify(folder, name, spans[name])
    return folder


def _verify(folder: str, name: str, spans: list[tuple[int, int]]) -> None:
    """Each tensor in a shard is an archive of `torch.save`, with sums of its own."""
    with storage.open_local_copy(storage.join(folder, name)) as file:
        for offset, length in sorted(spans):
            file.seek(offset)
            if len(content := file.read(length)) < length:
                raise DamagedShardsError(f"its shard {name} is cut short")
            try:
                zipfile.ZipFile(io.BytesIO(content)).close()
                check_sums(io.BytesIO(content))
            except Exception as error:
                raise DamagedShardsError(f"its shard {name} is damaged") from error


def _parse_index(index: bytes) -> Any:
    """torch unpickles the index without limits, so first make sure that it names only what an index is made of."""

    class Checked(pickle.Unpickler):
        """Finds no class but those of an index."""

        def find_class(self, module: str, name: str) -> Any:
            own = module in ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")
            if (own and name in _INDEX_CLASSES) or (module, name) in _OTHER_NAMES:
                return super().find_class(module, name)
            if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
                return vars(torch)[name]
            if (module, name) == ("builtins", "getattr"):
                return _enum_member
            raise pickle.UnpicklingError(f"{module}.{name}")

    try:
        return Checked(io.BytesIO(index)).load()
    except Exception as error:
        raise DamagedShardsError(f"the index of its shards is damaged, or names code ({error})") from error


def _enum_member(owner: object, name: str) -> enum.Enum:
    """Early releases of Python 3.11 pickle a member as a call of `getattr`, which must reach nothing else."""
    if isinstance(owner, enum.EnumType) and type(member := getattr(owner, name)) is owner:
        return cast(enum.Enum, member)
    raise pickle.UnpicklingError(f"the attribute {name}")


_INDEX_CLASSES = {
    *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties"),
    *torch_internals.SHARD_INDEX_CLASSES,
    *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
}
_OTHER_NAMES = {
    ("torch", "Size"),
    torch_internals.LAYOUT_READER,
    *((module, name) for module in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
}
