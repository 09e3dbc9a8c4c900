"""The checkpoint file: its names, writing it, and reading it without running any code that it names."""

import errno
import re
import zipfile
from collections.abc import Mapping
from typing import IO, Any, cast

import torch
from torch import nn

from trainer.checkpoints import shards
from trainer.checkpoints.sums import check_sums
from trainer.core import serialization, storage, torch_internals, transfer
from trainer.core.liveness import BeatingFile
from trainer.core.model_record import record_of
from trainer.core.weights import count_parameters
from trainer.errors import CheckpointError

FORMAT_VERSION = 1
BEST_FILE = "best_model.pth"
_SMALL = 1 << 14  # elements
NUMBERED = re.compile(r"(checkpoint|best_model)_(\d+)\.pth")


class DamagedError(CheckpointError):
    """The file is cut short, altered, or no checkpoint at all."""


def numbered_files(folder: storage.Location, kind: str | None = None) -> list[tuple[int, str]]:
    """The step and name of each checkpoint and best model, newest first. At one step, the checkpoint leads."""
    matches = [match for name in storage.names(folder) if (match := NUMBERED.fullmatch(name))]
    return sorted(((int(match[2]), match[0]) for match in matches if kind in (None, match[1])), reverse=True)


def locate(path: storage.Location, prefer_best: bool = False) -> str:
    """The file itself, or a run folder's newest."""
    if storage.is_file(path):
        return storage.normalise(path)
    names = [name for _, name in numbered_files(path)]
    if storage.is_file(storage.join(path, BEST_FILE)):
        names.insert(0 if prefer_best else len(names), BEST_FILE)
    if not names:
        raise missing(path)
    return storage.join(path, names[0])


class MissingError(CheckpointError, FileNotFoundError):
    """There is no such file or run."""


def missing(path: storage.Location) -> CheckpointError:
    shown = storage.without_credentials(storage.normalise(path))
    return MissingError(f"{shown} holds no checkpoint." if storage.is_folder(path) else f"{shown} does not exist.")


def write(path: storage.Location, state: Mapping[str, Any]) -> None:
    write_encoded(path, serialization.encode({"format_version": FORMAT_VERSION, **state}, "checkpoint"))


def write_encoded(path: storage.Location, encoded: Any) -> None:
    try:
        storage.write(path, lambda file: torch.save(encoded, cast(IO[bytes], BeatingFile(file))))
    except Exception as error:
        # torch hides the system's reason behind a message about its stream position.
        cause = (
            error.__context__ if isinstance(error.__context__, OSError) and not isinstance(error, OSError) else error
        )
        shown = storage.without_credentials(storage.normalise(path))
        raise CheckpointError(f"Could not write {shown}: {cause}. Earlier checkpoints are untouched.") from error


def read(path: storage.Location, *, with_shards: bool = True, mesh: Any = None, mapped: bool = False) -> dict[str, Any]:
    """Read a checkpoint, ours or Coqui's, or bare weights. Shards are joined, or spread over `mesh` if given.

    All sums are checked. Without `with_shards`, the shards are checked and left on disk: they may not fit in memory.
    One process must do that before all read with a `mesh`, which does not check them again.
    With `mapped` or a `mesh`, a local file's large tensors stay on disk until they are used.
    A `DamagedError` is about the file's content, and never about the storage.
    """
    shown = storage.without_credentials(storage.normalise(path))
    if not storage.is_file(path):
        raise missing(path)
    with storage.open_local_copy(path) as file:
        try:
            check_sums(file)
            is_mapped = (mapped or mesh is not None) and not storage.is_remote(path) and zipfile.is_zipfile(file)
            file.seek(0)
            source = storage.normalise(path) if is_mapped else file
            loaded = torch.load(source, map_location="cpu", weights_only=True, mmap=is_mapped)
        except Exception as error:
            if isinstance(error, MemoryError) or _is_of_storage(error):
                raise
            reason = "it holds objects other than tensors and plain data" if "Unsupported global" in str(error) else ""
            raise DamagedError(
                f"{shown} is not a readable checkpoint: {reason or 'it is damaged, or another kind of file'}."
            ) from error
    if isinstance(loaded, dict) and loaded and all(isinstance(each, torch.Tensor) for each in loaded.values()):
        loaded = {"model": loaded}
    if not isinstance(loaded, dict) or not isinstance(loaded.get("model"), dict):
        raise DamagedError(f"{shown} is not a checkpoint: it holds no model weights.")
    version = loaded.get("format_version", 0)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise CheckpointError(f"{shown} has format {version}; this release reads up to {FORMAT_VERSION}. Upgrade it.")
    versions = torch_internals.versions_in(loaded["model"])
    if is_mapped:  # so that a counter does not keep the whole file mapped
        loaded = serialization.encode(loaded, tensor=lambda each, _: each.clone() if each.numel() < _SMALL else each)
    if loaded.get("shards"):
        try:
            shard_folder = shards.checked_folder(loaded, storage.split(path)[0], verify=mesh is None)
            loaded = shards.load(loaded, shard_folder, mesh) if with_shards else loaded
        except (shards.DamagedShardsError, FileNotFoundError) as error:
            raise DamagedError(f"{shown} is not a readable checkpoint: {error}") from error
    saved: dict[str, Any] = serialization.decode(loaded)
    if versions:
        saved["model"] = torch_internals.with_versions(versions, saved["model"])
    return saved


def outline(path: storage.Location) -> dict[str, Any]:
    """A file's plain data, unchecked. Its tensors have no values."""
    with storage.open_local_copy(path) as file:
        contents: dict[str, Any] = torch.load(file, map_location="meta", weights_only=True)
    return contents


def shards_of(path: storage.Location) -> str | None:
    """The name of the folder beside the file that holds its sharded tensors."""
    return outline(path).get("shards")


def verify(path: storage.Location) -> None:
    read(path, with_shards=False, mapped=True)


def _is_of_storage(error: BaseException) -> bool:
    """A missing file is damage, and so is a seek to before the start of one that was cut short."""
    is_systems = isinstance(error, OSError) and error.errno not in (None, errno.ENOENT, errno.EINVAL)
    return is_systems or isinstance(error, ConnectionError | TimeoutError)


def about_model(model: nn.Module) -> dict[str, Any]:
    """What a file says of its model, besides the weights."""
    about: dict[str, Any] = {
        "class": f"{type(model).__module__}.{type(model).__qualname__}",
        "parameters": count_parameters(model),
        "trainable_parameters": count_parameters(model, trainable_only=True),
    }
    if record := record_of(model):
        inference_state = model.inference_state if isinstance(model.inference_state, dict) else {}
        about |= {"arguments": record.arguments, "unrecorded": record.unrecorded}
        about |= {"earlier_history": record.earlier_history, "inference_state": inference_state}
        if paths := sorted({*transfer.on_device(inference_state), *record.on_device}):
            about["on_device"] = paths
    return about


def load_about_model(model: nn.Module, about: Mapping[str, Any], device: torch.device) -> None:
    if record := record_of(model):
        record.earlier_history = about.get("earlier_history", [])
        if isinstance(model.inference_state, dict):
            record.on_device = [*about.get("on_device", ()), *transfer.on_device(model.inference_state)]
            model.inference_state.update(about.get("inference_state", {}))
            record.move_to(model, device)
