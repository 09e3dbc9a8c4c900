"""Coqui's file functions, for scripts that run their own loop and for models that load weights."""

import datetime
import hashlib
import json
import math
import os
import re
import sys
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints.run_folder import CONFIG_FILE
from trainer.checkpoints.sums import check_sums
from trainer.coqui import checkpoints as coqui_checkpoints
from trainer.core import serialization, storage
from trainer.core.one_or_many import OneOrMany
from trainer.core.storage import Location
from trainer.core.weights import load_plain_state, plain_state
from trainer.settings.values import as_data

__all__ = [
    "copy_model_files",
    "get_last_checkpoint",
    "get_user_data_dir",
    "keep_n_checkpoints",
    "load_checkpoint",
    "load_fsspec",
    "save_best_model",
    "save_checkpoint",
    "save_fsspec",
    "save_model",
    "sort_checkpoints",
]

Module = TypeVar("Module", bound=nn.Module)
Loss = TypeVar("Loss", float, Mapping[str, Any])


def get_user_data_dir(appname: str) -> Path:
    """The folder `appname` for downloads: under `TTS_HOME`, `XDG_DATA_HOME` or the platform's data folder."""
    local_app_data = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    usual = {"win32": local_app_data, "darwin": "~/Library/Application Support"}.get(sys.platform, "~/.local/share")
    root = os.environ.get("TTS_HOME") or os.environ.get("XDG_DATA_HOME") or usual
    return Path(root).expanduser().resolve() / appname


def load_fsspec(path: Location, map_location: Any = None, *, cache: bool = True, **kwargs: Any) -> Any:
    """`torch.load`, after a test of the file's checksums.

    Args:
        path: A path or URL.
        map_location: As for `torch.load`.
        cache: Whether to keep a download.
        **kwargs: For `torch.load`. `weights_only` is true unless it is given.
    """
    with storage.open_file(_downloaded(path) if cache and storage.is_remote(path) else path) as file:
        try:
            check_sums(file)
        except zipfile.BadZipFile as error:
            raise checkpoint_format.DamagedError(
                f"{storage.without_credentials(os.fspath(path))} is damaged."
            ) from error
        loaded = torch.load(file, map_location=map_location, **{"weights_only": True, **kwargs})
    return serialization.decode(loaded) if type(loaded) is dict and "format_version" in loaded else loaded


def _downloaded(url: Location) -> Path:
    import fsspec

    def digest(text: str) -> str:
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    filesystem, inner = fsspec.core.url_to_fs(storage.normalise(url))
    filesystem.invalidate_cache()
    folder = get_user_data_dir("tts_cache") / digest(storage.normalise(url))
    # Named by version, because a running job replaces best_model.pth under the same URL.
    local = folder / digest(str(filesystem.ukey(inner)))
    if not local.is_file():
        storage.copy(url, local)
        for name in storage.names(folder):
            if name != local.name and not storage.PARTIAL.fullmatch(name):
                storage.remove(folder / name)
    return local


def save_fsspec(state: Any, path: Location, **kwargs: Any) -> None:
    """`torch.save` of `state`, with its `kwargs`, to a `path` or URL. The file appears only when it is complete."""
    storage.write(path, lambda file: torch.save(state, file, **kwargs))


def load_checkpoint(
    model: Module, checkpoint_path: Location, *, use_cuda: bool = False, eval: bool = False, cache: bool = False
) -> tuple[Module, Any]:
    """Load a checkpoint's weights into the model. Returns the model and all that the file holds.

    Args:
        model: It is changed in place.
        checkpoint_path: A path or URL.
        use_cuda: Whether to move the model to the GPU.
        eval: Whether to put it in eval mode.
        cache: Whether to keep a download.
    """
    saved = load_fsspec(checkpoint_path, "cpu", cache=cache)
    load_plain_state(model, saved["model"])
    model.to("cuda" if use_cuda else None)
    return (model.eval() if eval else model), saved


def copy_model_files(config: Any, out_path: Location, new_fields: Mapping[str, Any] | None = None) -> None:
    """Write `config`, with `new_fields` added, as `config.json` in the folder `out_path`."""
    text = json.dumps(as_data(config) | as_data(dict(new_fields or {})), indent=4, ensure_ascii=False)
    storage.write_bytes(storage.join(out_path, CONFIG_FILE), f"{text}\n".encode())


def save_model(
    config: Any,
    model: nn.Module,
    output_path: Location,
    *,
    current_step: int,
    epoch: int,
    optimizer: Any = None,
    scheduler: Any = None,
    scaler: Any = None,
    save_func: Callable[[Any, Location], object] | None = None,
    **kwargs: Any,
) -> None:
    """Write one checkpoint.

    Args:
        config: The run's config.
        model: The module whose weights are saved.
        output_path: The file's path or URL.
        current_step: Saved as "step".
        epoch: Saved as "epoch".
        optimizer: One, a list or a dict.
        scheduler: One, a list or a dict.
        scaler: A `GradScaler`.
        save_func: Writes the state to the path, in place of our writer.
        **kwargs: Further keys of the checkpoint.
    """

    def states(given: Any) -> list[Any] | None:
        return [each.state_dict() for each in OneOrMany.of(given) if each is not None] or None

    state = {
        "config": as_data(config),
        "model": plain_state(model),
        "optimizer": states(optimizer),
        "scheduler": states(scheduler),
        "scaler": scaler and scaler.state_dict(),
        "step": current_step,
        "epoch": epoch,
        "date": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        **kwargs,
    }
    if save_func is None:
        checkpoint_format.write(output_path, state)
    else:
        save_func(state, output_path)


def save_checkpoint(
    config: Any,
    model: nn.Module,
    output_folder: Location,
    *,
    current_step: int,
    epoch: int,
    save_n_checkpoints: int | None = None,
    **kwargs: Any,
) -> None:
    """Write `checkpoint_<step>.pth` in `output_folder`, and keep the newest `save_n_checkpoints`.

    `config`, `model`, `current_step`, `epoch` and `kwargs` are as for `save_model`.
    """
    path = storage.join(output_folder, f"checkpoint_{current_step}.pth")
    save_model(config, model, path, current_step=current_step, epoch=epoch, **kwargs)
    if save_n_checkpoints:
        keep_n_checkpoints(output_folder, save_n_checkpoints)


def save_best_model(
    current_loss: Loss,
    best_loss: Loss,
    config: Any,
    model: nn.Module,
    out_path: Location,
    *,
    current_step: int,
    epoch: int,
    keep_all_best: bool = False,
    keep_after: int = 0,
    **kwargs: Any,
) -> Loss:
    """Write `best_model_<step>.pth` and `best_model.pth` if the loss is the lowest yet. Returns the best loss.

    `config`, `model`, `current_step`, `epoch` and `kwargs` are as for `save_model`.

    Args:
        current_loss: A number, or a dict with `eval_loss` and `train_loss`, of which the first that is set counts.
        best_loss: The lowest so far, in the same form.
        out_path: The run folder.
        keep_all_best: Whether earlier best models stay.
        keep_after: Nothing is written up to this step.
    """
    now, best = coqui_checkpoints.loss_value(current_loss), coqui_checkpoints.loss_value(best_loss)
    if now is None or now >= (math.inf if best is None else best) or current_step <= keep_after:
        return best_loss
    name = f"best_model_{current_step}.pth"
    path = storage.join(out_path, name)
    save_model(config, model, path, current_step=current_step, epoch=epoch, model_loss=current_loss, **kwargs)
    storage.copy(path, storage.join(out_path, checkpoint_format.BEST_FILE))
    for _, other in checkpoint_format.numbered_files(out_path, "best_model"):
        if other != name and not keep_all_best:
            storage.remove(storage.join(out_path, other))
    return current_loss


def get_last_checkpoint(path: Location) -> tuple[str, str]:
    """The newest file in the run folder `path`, and its best model. Either stands in for the other."""
    try:
        newest = checkpoint_format.locate(path)
    except checkpoint_format.MissingError as error:
        raise ValueError(str(error)) from None  # the type that Coqui's callers catch
    numbered = checkpoint_format.numbered_files(path, "best_model")
    return newest, storage.join(path, numbered[0][1]) if numbered else checkpoint_format.locate(path, prefer_best=True)


def sort_checkpoints(output_path: Location, checkpoint_prefix: str, *, use_mtime: bool = False) -> list[str]:
    """The files `<prefix>_<step>.pth`, oldest first.

    Args:
        output_path: The run folder.
        checkpoint_prefix: Such as "checkpoint".
        use_mtime: Sort by the time of their last change, and not by step.
    """
    pattern = re.compile(rf"{re.escape(checkpoint_prefix)}_(\d+)\.pth")
    matches = filter(None, map(pattern.fullmatch, storage.names(output_path)))
    paths = [storage.join(output_path, match[0]) for match in sorted(matches, key=lambda match: int(match[1]))]
    if use_mtime:
        import fsspec

        paths.sort(key=lambda path: (found := fsspec.core.url_to_fs(path))[0].modified(found[1]))
    return paths


def keep_n_checkpoints(path: Location, n: int) -> None:
    """Remove all but the `n` checkpoints with the highest steps from the folder `path`. Best models stay."""
    for _, name in checkpoint_format.numbered_files(path, "checkpoint")[n:]:
        storage.remove(storage.join(path, name))
