"""The weights of an export: gathering them, writing them as safetensors, and finding and reading them again."""

import functools
import json
import os
import tempfile
import weakref
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoints import format as checkpoint_format
from trainer.core import liveness, serialization, storage
from trainer.core.weights import StoredTensor, is_sharded, local_part
from trainer.errors import CheckpointError

MODEL_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
EXTRA_FILE = "extra_state.pt"  # what safetensors cannot hold, such as a module's `get_extra_state`
INFERENCE_FILE = "inference_state.pt"
OPTIMIZER_FILE = "optimizer.pt"
SCHEDULER_FILE = "lr_scheduler.pt"
TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


def identity(tensor: torch.Tensor) -> Hashable:
    """The same for all names of one tied weight."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return id(tensor)
    local = local_part(tensor)
    return (local.data_ptr() or id(tensor), local.device, local.dtype, tensor.shape, local.stride())


def gathered(state: Any, keep: bool = True) -> Any:
    """`state` with whole tensors on the CPU, and ties intact. If it is sharded, every process must call this."""
    seen: dict[Hashable, torch.Tensor] = {}

    def whole(tensor: torch.Tensor, where: str) -> torch.Tensor | None:
        if torch.nn.parameter.is_lazy(tensor):
            raise CheckpointError(f"{where} has no shape yet. Run the model once before exporting it.")
        # Even for a tie: a process with an empty shard cannot recognise one, and would wait here for the others.
        full = tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]
        return seen.setdefault(identity(tensor), full.detach().cpu()) if keep else None

    return serialization.decode(serialization.encode(state, tensor=whole))


def write_torch(path: Path, state: Any) -> None:
    checkpoint_format.write_encoded(path, serialization.encode(state, path.name))


def write(path: Path, weights: Mapping[str, Any]) -> None:
    """A tied weight is written under each of its names, so that a plain `load_state_dict` misses none."""
    if path.suffix != ".safetensors":
        write_torch(path, weights if all(map(torch.is_tensor, weights.values())) else {"model": weights})
        return
    from safetensors.torch import save_file

    tensors, extra, storages = {}, {}, set()
    for name, value in weights.items():
        if not _fits_safetensors(value):
            extra[name] = value
            continue
        tensor = value.contiguous()
        place = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if place in storages else tensor
        storages.add(place)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The file sorts its names, and only their order tells the first layer from the last.
    save_file(tensors, path, metadata={"format": "pt", "order": json.dumps(list(tensors))})
    if extra:
        write_torch(path.with_name(EXTRA_FILE), {"model": extra})


def _fits_safetensors(value: Any) -> bool:
    dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return dense and not (value.is_quantized or value.is_complex())


def files_of_weights(names: Iterable[str]) -> list[str]:
    others = (EXTRA_FILE, INFERENCE_FILE, OPTIMIZER_FILE, SCHEDULER_FILE)
    return [
        name for name in names if name.endswith((".safetensors", INDEX_FILE, *TORCH_SUFFIXES)) and name not in others
    ]


def find(path: storage.Location) -> str | None:
    """The file of weights in an exported folder, or a safetensors file itself. None for a checkpoint or a run."""
    if storage.is_file(path):
        return storage.normalise(path) if os.fspath(path).endswith((".safetensors", INDEX_FILE)) else None
    names = files_of_weights(storage.names(path))
    if checkpoint_format.BEST_FILE in names or any(map(checkpoint_format.NUMBERED.fullmatch, names)):
        return None
    for candidates in (
        [name for name in names if name == MODEL_FILE],
        [name for name in names if name == INDEX_FILE],
        [name for name in names if name.endswith(".safetensors")],
        names,
    ):
        if len(candidates) > 1:
            raise CheckpointError(f"{_shown(path)} holds several files of weights. Name one of {candidates}.")
        if candidates:
            return storage.join(path, candidates[0])
    return None


def read(path: str, lazily: bool = False) -> dict[str, Any]:
    """The weights in a file that `find` gave. With `lazily`, safetensors come as `StoredTensor`s."""
    folder, name = storage.split(path)
    if not name.endswith((".safetensors", INDEX_FILE)):
        weights: dict[str, Any] = checkpoint_format.read(path, mapped=lazily)["model"]
        return weights
    weights = {}
    for part in _parts(path) if name.endswith(INDEX_FILE) else [name]:
        stored = _open_safetensors(storage.join(folder, part))
        weights |= stored if lazily else {key: each[...] for key, each in stored.items()}
    if storage.is_file(extra := storage.join(folder, EXTRA_FILE)):
        weights = weights | checkpoint_format.read(extra)["model"] | weights
    return weights


def _parts(index: str) -> list[str]:
    try:
        return list(dict.fromkeys(map(os.path.basename, json.loads(storage.read_bytes(index))["weight_map"].values())))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise checkpoint_format.DamagedError(f"{_shown(index)} is not a readable index of weights.") from error


def _open_safetensors(path: str) -> dict[str, StoredTensor]:
    from safetensors import SafetensorError, safe_open

    if not storage.is_file(path):
        raise checkpoint_format.missing(path)
    scratch = tempfile.TemporaryDirectory(prefix="trainer-") if storage.is_remote(path) else None
    opened: Any = safe_open

    def local() -> str:
        return path if scratch is None else os.path.join(scratch.name, MODEL_FILE)

    def read_rows(name: str, rows: Any) -> torch.Tensor:
        """A copy, from a mapping that is let go at once: its pages would count as this process's memory."""
        liveness.beat()
        with opened(local(), "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
            return tensor[rows].clone()

    if scratch is not None:
        weakref.finalize(read_rows, scratch.cleanup)
        storage.copy(path, local())
    try:
        with opened(local(), "pt") as file:
            names = dict.fromkeys([*json.loads((file.metadata() or {}).get("order", "[]")), *file.keys()])
            mapped = ((name, file.get_tensor(name)) for name in names)
            return {name: StoredTensor(x.shape, x.dtype, functools.partial(read_rows, name)) for name, x in mapped}
    except (SafetensorError, ValueError) as error:
        raise checkpoint_format.DamagedError(f"{_shown(path)} is not a readable safetensors file.") from error


def _shown(path: storage.Location) -> str:
    return storage.without_credentials(storage.normalise(path))
