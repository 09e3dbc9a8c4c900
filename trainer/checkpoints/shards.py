"""Sharded tensors. Each process writes its own parts, and the checkpoint file, written last, refers to them."""

import io
import pickle
import re
import uuid
import warnings
import zipfile
import zlib
from typing import Any

import torch

from trainer.checkpoints.sums import check_sums
from trainer.core import serialization, storage, torch_internals
from trainer.errors import CheckpointError

FOLDER = re.compile(r"shards_(\d+)_[0-9a-f]{8}")
_INDEX_FILE = ".metadata"


class DamagedShardsError(ValueError):
    """About the shards' content, and never about the storage."""


def folder_name(step: int) -> str:
    """Never that of an earlier save at the same step, whose file is valid until the new one replaces it."""
    return f"shards_{step}_{uuid.uuid4().hex[:8]}"


def save(state: dict[str, Any], run_folder: str, name: str, is_main: bool) -> dict[str, Any]:
    """All processes call this. Returns the encoded state, with a reference in place of each sharded tensor."""
    import torch.distributed.checkpoint as dcp

    sharded: dict[str, torch.Tensor] = {}
    first_names: dict[int, str] = {}

    def refer(tensor: torch.Tensor, where: str) -> Any:
        if not hasattr(tensor, "placements"):
            return tensor.detach().to("cpu", copy=True)
        where = first_names.setdefault(id(tensor), where)  # one that stands twice in the state is written once
        sharded[where] = tensor.detach()
        return {serialization.TAG: "shard", "key": where, "shape": tuple(tensor.shape), "dtype": tensor.dtype}

    encoded: dict[str, Any] = serialization.encode(state, "checkpoint", refer)
    try:
        dcp.save(sharded, checkpoint_id=storage.join(run_folder, name))  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise CheckpointError(f"The shards in {name} could not be written: {error}") from None
    index = storage.read_bytes(storage.join(run_folder, f"{name}/{_INDEX_FILE}")) if is_main else b""
    return {**encoded, "shards": name, "shards_sum": zlib.crc32(index)}


def load(encoded: dict[str, Any], folder: str, mesh: Any) -> dict[str, Any]:
    import torch.distributed.checkpoint as dcp
    from torch.distributed import tensor as distributed

    tensors: dict[str, torch.Tensor] = {}

    def resolve(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(resolve, value))
        if type(value) is not dict:
            return value
        if value.get(serialization.TAG) != "shard":
            return {key: resolve(item) for key, item in value.items()}
        if mesh is None:
            empty = torch.empty(value["shape"], dtype=value["dtype"])
        else:
            layout = [distributed.Shard(0)]
            empty = distributed.empty(value["shape"], dtype=value["dtype"], device_mesh=mesh, placements=layout)
        return tensors.setdefault(value["key"], empty)

    resolved: dict[str, Any] = resolve(encoded)
    try:
        with warnings.catch_warnings(action="ignore"):  # that it runs in one process, as intended
            torch_internals.load_shards_alone(tensors, folder)
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise CheckpointError(f"The shards in {encoded['shards']} could not be read: {error}") from None
    return {**resolved, "shards": None}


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
            raise pickle.UnpicklingError(f"{module}.{name}")

    try:
        return Checked(io.BytesIO(index)).load()
    except Exception as error:
        raise DamagedShardsError(f"the index of its shards is damaged, or names code ({error})") from error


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
