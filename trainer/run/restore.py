"""Starting a new run from weights, which need not all fit."""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.checkpoints import format as checkpoint_format
from trainer.core import storage, torch_internals
from trainer.core.stored_tensor import whole
from trainer.core.weights import is_sharded, load_plain_state, plain_state
from trainer.errors import CheckpointError, SettingError, listed
from trainer.export import hub, pretrained
from trainer.export import weights as export_weights
from trainer.parallel.strategy import Strategy
from trainer.run.model_state import first_difference
from trainer.scoring.target import Target

log = logging.getLogger("trainer")

_ADAPTER_WRAPPERS = re.compile(r"^base_model\.model\.|\.base_layer|\.original_module|\.modules_to_save\.\w+")
_COMPARED_ROWS = 64
_NEEDS_ITS_BASE = (
    "{} has the trained weights only, and a model built on the meta device has no base for them. Go on from the run "
    "with continue_path and branch=True, or build the base with from_pretrained."
)


def fitting_weights(own: Mapping[str, Any], saved: Mapping[str, Any], reinit: Iterable[str] = ()) -> dict[str, Any]:
    """The saved tensors that the model can take. The others are listed in a warning."""
    fitting, skipped = {}, []
    for name, value in saved.items():
        if name not in own:
            name = name.replace(f"{torch_internals.COMPILED_MODULE}.", "")
            name = name if name in own else name.removeprefix("module.")
        if name not in own:
            skipped.append(f"{name} (not in the model)")
        elif any(layer in name for layer in reinit):
            skipped.append(f"{name} (in reinit_layers)")
        elif not nn.parameter.is_lazy(own[name]) and getattr(value, "shape", None) != getattr(own[name], "shape", None):
            skipped.append(f"{name} (shape {list(value.shape)}, now {list(own[name].shape)})")
        else:
            fitting[name] = value
    mentioned = {line.split(" ")[0] for line in skipped}
    # A safetensors file may hold a tied weight under one of its names only.
    ties = {name: export_weights.identity(value) for name, value in own.items() if isinstance(value, Tensor)}
    found = {ties[name]: value for name, value in fitting.items() if name in ties}
    fitting = {name: found[tie] for name, tie in ties.items() if tie in found and name not in mentioned} | fitting
    skipped += [f"{name} (not in the file)" for name in own if name not in fitting and name not in mentioned]
    if skipped:
        log.warning("Restored %d of %d tensors. Skipped:\n  %s", len(fitting), len(own), "\n  ".join(skipped))
    return fitting


def _read(path: str, strategy: Strategy | None = None) -> dict[str, Any]:
    """What `restore_path` names: a checkpoint, a run, an export, a safetensors file or a Hub repository.

    For a `strategy` that shards, each process reads only its own part.
    """
    mesh = strategy and strategy.mesh
    if os.fspath(path).startswith(hub.PREFIX):
        path = hub.fetch_weights(path)
    if exported := export_weights.find(path):
        return {"model": export_weights.read(exported, lazily=mesh is not None)}
    file = checkpoint_format.locate(path)
    if strategy and mesh is not None:
        strategy.processes.on_main(lambda: checkpoint_format.verify(file))
    return checkpoint_format.read(file, mesh=mesh)


def read_weights(path: str) -> dict[str, Any]:
    return dict(_read(path)["model"])


def best_to_beat(path: str, target: Target, foreign_best: Callable[[dict[str, Any]], float | None]) -> dict[str, Any]:
    """The best result of another run, as this run's starting record."""
    saved = checkpoint_format.read(checkpoint_format.locate(path, prefer_best=True), with_shards=False, mapped=True)
    best = saved.get("keeper", {}).get("best") or {**vars(target), "value": foreign_best(saved)}
    if best["name"] != target.name or best["value"] is None:
        raise CheckpointError(f"best_path={path} records no best {target.name!r}.")
    return {**vars(target), "value": best["value"], "step": None, "epoch": None, "file": None}


def restore_weights(
    model: nn.Module, path: str, reinit: Iterable[str], strategy: Strategy, needed: Collection[str] = ()
) -> None:
    """`needed` names the tensors that have no values of their own, having been built on the meta device."""
    file = _read(path, strategy)
    saved, left_out = file["model"], file.get("frozen", {}).get("checksums", {})
    own, path = plain_state(model), storage.without_credentials(os.fspath(path))
    if needed and left_out:
        raise SettingError(_NEEDS_ITS_BASE.format(path))
    if name := first_difference(model, left_out):
        raise CheckpointError(
            f"{path} leaves out its frozen parameters (save_frozen=False), and this model's {name} is not the one "
            "that it was trained with. Build the model from the same base weights."
        )
    own = {name: value for name, value in own.items() if name not in left_out}
    if hasattr(model, "peft_config") and _load_adapter(model, own, saved):
        if needed:
            raise SettingError(_NEEDS_ITS_BASE.format(path))
        log.info("Restored the adapter from %s.", path)
        return
    own, saved = _as_pretrained(model, own, saved)
    fitting = fitting_weights(own, saved, reinit)
    if own and not fitting:
        raise CheckpointError(
            f"No tensor in {path} fits this model. It has {list(saved)[:3]}, the model {list(own)[:3]}."
        )
    if missing := set(needed) - set(fitting):
        raise SettingError(_without_values(missing, saved.keys() - fitting.keys()))
    if untied := _untied_in_the_file(own, {name: fitting[name] for name in fitting.keys() & saved.keys()}):
        problem = (
            f"The model ties {untied[0]} to {untied[1]}, and {path} has different values for them, of which one would "
            f"be lost. Give {untied[0]} a parameter of its own."
        )
        if needed:
            raise SettingError(problem)
        log.warning("%s", problem)
    load_plain_state(model, fitting, strict=False)
    log.info("Restored weights from %s.", path)


def _without_values(missing: Collection[str], unused: Collection[str]) -> str:
    problem = f"The model was built on the meta device, and restore_path has no value for {listed(missing)}."
    renamed = (
        f" The file has {listed(unused)}, which the model did not take. If these are the same weights under older "
        "names, open the folder once with from_pretrained, and save_pretrained it with save_original_format=False."
    )
    return f"{problem}{renamed if unused else ''} Create a layer that is new with device='cpu', so that it has values."


def _untied_in_the_file(own: Mapping[str, Any], fitting: Mapping[str, Any]) -> tuple[str, str] | None:
    """Two names of one tensor of the model, whose saved values differ in their first rows."""
    first_names: dict[object, str] = {}
    for name in (each for each in own if each in fitting and isinstance(own[each], Tensor)):
        first = first_names.setdefault(export_weights.identity(own[name]), name)
        if fitting[first] is fitting[name] or is_sharded(fitting[name]):
            continue
        rows = slice(min(len(own[name]), _COMPARED_ROWS)) if own[name].ndim else ...
        if not torch.equal(*(fitting[each][rows].to(own[name].dtype) for each in (first, name))):
            return name, first
    return None


def _as_pretrained(
    model: Any, own: Mapping[str, Any], saved: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A Transformers file under the model's names: it knows no adapters, and may lack the prefix of the base model."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    is_adapted = hasattr(model, "peft_config") and not any(_ADAPTER_WRAPPERS.search(name) for name in saved)
    renamed, used = {}, set()
    for name in own:
        bare = _ADAPTER_WRAPPERS.sub("", name) if is_adapted else name
        if found := next((each for each in (bare, bare.removeprefix(prefix)) if each in saved), None):
            renamed[name] = saved[found]
            used.add(found)
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    rest = {k: v for k, v in saved.items() if k not in used and not any(re.search(each, k) for each in ignored)}
    wanted = {name: value for name, value in own.items() if not (is_adapted and "lora_" in name)}
    return wanted, rest | renamed


def _load_adapter(model: nn.Module, own: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    """PEFT writes an adapter under names of its own, which only its own loading knows."""
    import peft

    adapter = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    if adapter.keys() <= own.keys() or not adapter.keys() <= saved.keys():
        return False
    weights = {name: whole(value) for name, value in saved.items()}
    if any(map(is_sharded, own.values())):
        names = pretrained.describe(model)["pretrained"]["adapter"]
        own_names = {key: name for key, name in names.items() if isinstance(name, str)}
        load_plain_state(model, {own_names.get(key, key): value for key, value in weights.items()}, strict=False)
    else:
        peft.set_peft_model_state_dict(model, weights)
    return True
