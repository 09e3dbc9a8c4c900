"""Keeping the name of an adapter's base true. It stands in PEFT's config, and so in checkpoints and exports."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from trainer.core.checksums import checksums_by_name, has_checksum
from trainer.core.weights import is_sharded, plain_parameters
from trainer.errors import CheckpointError
from trainer.export import adapters, hub
from trainer.export import weights as export_weights

_COMPARED_ROWS = 16
_REMEDY = (
    "Export the merged model, from merge_and_unload. Or put that base into a folder with save_pretrained, set "
    "base_model_name_or_path to it in each of trainer.model.peft_config, and call trainer.save."
)


class Base(NamedTuple):
    """A model that `from_pretrained` can open."""

    name: str
    revision: str | None = None


UNNAMED = Base("[weights that no folder holds]")


def at(address: str) -> Base:
    """The base that a `restore_path` is, if it is one."""
    if repository := hub.repository_of(address):
        return Base(*repository)
    folder, name = os.path.split(path := os.path.abspath(os.path.expanduser(address)))
    folder = folder if name in (export_weights.MODEL_FILE, export_weights.INDEX_FILE) else path
    files = set(os.listdir(folder)) if os.path.isdir(folder) else set()
    has_weights = files & {export_weights.MODEL_FILE, export_weights.INDEX_FILE, "pytorch_model.bin"}
    return Base(folder) if has_weights and "config.json" in files else UNNAMED


def named_in(checkpoint: Mapping[str, Any]) -> Base | None:
    return _named_by(checkpoint.get("about_model", {}).get("pretrained", {}))


def _named_by(described: Mapping[str, Any]) -> Base | None:
    config = json.loads(described.get("files", {}).get(adapters.CONFIG_FILE, "{}"))
    return Base(name, config.get("revision")) if (name := config.get("base_model_name_or_path")) else None


def of(model: Any) -> Base | None:
    if (active := adapters.active_adapter(model)) is None:
        return None
    config = model.peft_config[active]
    return Base(config.base_model_name_or_path, config.revision) if config.base_model_name_or_path else None


def parameters(model: Any) -> dict[str, torch.Tensor]:
    """Those that whoever loads the adapter takes from the base. A model without an adapter has none."""
    if adapters.active_adapter(model) is None:
        return {}
    beyond = adapters.beyond_the_base(model)
    return {name: each for name, each in plain_parameters(model).items() if name not in beyond and has_checksum(each)}


def checksums(model: Any) -> dict[str, int]:
    return checksums_by_name(parameters(model))


def rename(model: Any, base: Base) -> None:
    """The model's base has other values now. One that never had a name needs no warning in its place."""
    if base != UNNAMED or of(model):
        for config in model.peft_config.values():
            config.base_model_name_or_path, config.revision = base


@contextlib.contextmanager
def following(model: Any, checkpoint: Mapping[str, Any]) -> Iterator[None]:
    """Around the loading of a checkpoint, which may bring another base than the script has built."""
    base = named_in(checkpoint)
    before = checksums(model) if base not in (None, of(model)) else {}
    yield
    if base and before and before != checksums(model):
        rename(model, base)


def check(described: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
    """Refuse to export an adapter under the name of another base than the one in `weights`."""
    if (base := _named_by(described)) is None:
        return
    if base == UNNAMED:
        raise CheckpointError(
            f"This adapter was trained on base weights from restore_path, which from_pretrained cannot open. {_REMEDY}"
        )
    # These change the base when the adapter is made, and again when it is loaded.
    how = json.loads(described["files"][adapters.CONFIG_FILE]).get("init_lora_weights", True)
    if how in (True, False, "gaussian") and (name := _first_difference(base, weights, described)):
        raise CheckpointError(f"This adapter was not trained on the base {base.name}: {name} differs. {_REMEDY}")


def _first_difference(base: Base, weights: Mapping[str, Any], described: Mapping[str, Any]) -> str | None:
    """Finds what the script or a hook has changed, such as an earlier adapter that was merged in."""
    stored = adapters.stored_weights(*base)
    exported = {_identity(weights[name]) for name in adapters.tensor_names(described) if name in weights}
    for name, own in weights.items():
        other = stored.get(adapters.WRAPPERS.sub("", name))
        if other is None or is_sharded(own) or _identity(own) in exported or ".original_module." in name:
            continue
        is_comparable = len(other.shape) > 1 and other.shape == own.shape and own.dtype.is_floating_point
        if is_comparable and not _is_equal_but_for_type(own[:_COMPARED_ROWS].cpu(), other[:_COMPARED_ROWS]):
            return name
    return None


def _identity(value: Any) -> object:
    return export_weights.identity(value) if isinstance(value, torch.Tensor) else id(value)


def _is_equal_but_for_type(own: torch.Tensor, stored: torch.Tensor) -> bool:
    """The base may have been loaded in a shorter type, and widened afterwards."""
    types = (own.dtype, torch.bfloat16, torch.float16)
    return any(torch.equal(stored.to(each).to(own.dtype), own) for each in types)
