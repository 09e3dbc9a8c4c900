"""Starting a new run from weights, which need not all fit."""

import logging
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.checkpoints import format as checkpoint_format
from trainer.core import storage, torch_internals
from trainer.core.weights import TensorNames, is_sharded, load_plain_state, plain_state, whole
from trainer.errors import CheckpointError, SettingError, listed
from trainer.export import adapter_base, adapters, hub, pretrained
from trainer.export import weights as export_weights
from trainer.parallel.strategy import Strategy
from trainer.run.model_state import first_difference
from trainer.run.partial_load import Outcome, load_what_fits, misfit
from trainer.scoring.target import Target

log = logging.getLogger("trainer")

_COMPARED_ROWS = 64
_LEAST_SHARE = 0.5  # of the file's values or of the model's
_NEEDS_ITS_BASE = (
    "{} has the trained weights only, and a model built on the meta device has no base for them. Go on from the run "
    "with continue_path and branch=True, or build the base with from_pretrained."
)


def fitting_weights(own: Mapping[str, Any], saved: Mapping[str, Any], reinit: Iterable[str] = ()) -> dict[str, Any]:
    """The saved tensors that a state can take, where there is no model to ask. The others are listed in a warning."""
    outcome, skipped = Outcome(), TensorNames(parts=list(reinit))
    for name, value in _without_wrappers(own, saved).items():
        if name not in own:
            outcome.unused.append(name)
        elif reason := "skipped" if name in skipped else misfit(own[name], value):
            outcome.left[name] = reason
        else:
            outcome.loaded[name] = value
    _warn_of_the_rest(own, outcome.loaded, outcome, skipped)
    return outcome.loaded


def _without_wrappers(own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """A file may come from a compiled model, or from one under DDP."""
    has_module = any(name.startswith("module.") for name in own)
    plain = {}
    for name, value in saved.items():
        if name not in own:
            name = name.replace(f"{torch_internals.COMPILED_MODULE}.", "")
        if name not in own and (name.removeprefix("module.") in own or not has_module):
            name = name.removeprefix("module.")
        plain[name] = value
    return plain


def read_restored(path: str, strategy: Strategy | None = None) -> dict[str, Any]:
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


def best_to_beat(path: str, target: Target, foreign_best: Callable[[dict[str, Any]], float | None]) -> dict[str, Any]:
    """The best result of another run, as this run's starting record."""
    saved = checkpoint_format.read(checkpoint_format.locate(path, prefer_best=True), with_shards=False, mapped=True)
    best = saved.get("keeper", {}).get("best") or {**vars(target), "value": foreign_best(saved)}
    if best["name"] != target.name or best["value"] is None:
        raise CheckpointError(f"best_path={path} records no best {target.name!r}.")
    return {**vars(target), "value": best["value"], "step": None, "epoch": None, "file": None}


def restore_weights(
    model: nn.Module, path: str, skipped: TensorNames, strategy: Strategy, needed: Collection[str] = ()
) -> None:
    """`needed` names the tensors that have no values of their own, having been built on the meta device."""
    file, shown = read_restored(path, strategy), storage.without_credentials(os.fspath(path))
    saved, left_out = file["model"], file.get("frozen", {}).get("checksums", {})
    if needed and left_out:
        raise SettingError(_NEEDS_ITS_BASE.format(shown))
    if name := first_difference(model, left_out):
        raise CheckpointError(
            f"{shown} leaves out its frozen parameters (save_frozen=False), and this model's {name} is not the one "
            "that it was trained with. Build the model from the same base weights."
        )
    own = plain_state(model)
    _check_patterns(skipped, [*own, *saved])
    own = {name: value for name, value in own.items() if name not in left_out}
    if hasattr(model, "peft_config") and _load_adapter(model, own, saved, skipped):
        if needed:
            raise SettingError(_NEEDS_ITS_BASE.format(shown))
        log.info("Restored the adapter from %s.", shown)
        return
    base_before = adapter_base.checksums(model)
    loaded = _load(model, own, saved, skipped, needed, shown)
    if base_before and (needed or base_before != adapter_base.checksums(model)):
        base = adapter_base.named_in(file) or adapter_base.at(os.fspath(path))
        is_whole = base_before.keys() <= {*loaded, *left_out}
        adapter_base.rename(model, base if is_whole else adapter_base.UNNAMED)
        if adapter_base.of(model) == adapter_base.UNNAMED:
            log.info("from_pretrained cannot open these base weights, so export the merged model, not the adapter.")
    log.info("Restored weights from %s.", shown)


def _check_patterns(skipped: TensorNames, names: Collection[str]) -> None:
    """A mistyped one would let the file overwrite what was meant to stay."""
    for pattern in skipped.patterns:
        if not any(map(TensorNames([pattern]).__contains__, names)):
            raise SettingError(
                f"restore_skip has {pattern!r}, which matches no tensor of the model or of the file. A pattern starts "
                f"where the name does, and * stands for any text. The names are such as {listed(set(names), 3)}."
            )


def _load(
    model: nn.Module,
    own: Mapping[str, Any],
    saved: Mapping[str, Any],
    skipped: TensorNames,
    needed: Collection[str],
    path: str,
) -> set[str]:
    """Returns the names of the model's tensors that have the file's values now."""
    versions = torch_internals.versions_in(saved)
    own, saved = _as_pretrained(model, own, _without_wrappers(own, saved))
    try:
        outcome = load_what_fits(model, torch_internals.with_versions(versions, saved), skipped)
    except RuntimeError as error:  # a hook of the model's has objected
        raise CheckpointError(f"The model's load_state_dict does not take {path}: {error}") from error
    own = {name: value for name, value in plain_state(model).items() if name in own}  # lazy layers have shapes now
    # A safetensors file may hold a tied weight under one of its names only.
    ties = {name: export_weights.identity(value) for name, value in own.items() if isinstance(value, Tensor)}
    filled = {ties[name] for name in outcome.loaded if name in ties}
    loaded = {*outcome.loaded, *(name for name, tie in ties.items() if tie in filled)}
    if own and not loaded:
        raise CheckpointError(
            f"No tensor in {path} fits this model. It has {list(saved)[:3]}, the model {list(own)[:3]}."
        )
    if missing := set(needed) - loaded:
        raise SettingError(_without_values(missing, [*outcome.unused, *outcome.left]))
    distinct = {tie: name for name, tie in ties.items() if name not in skipped}.values()
    of_model = _share(_size(own, loaded.intersection(distinct)), _size(own, distinct))
    of_file = _share(_size(outcome.loaded, outcome.loaded), _size(saved, (x for x in saved if x not in skipped)))
    if max(of_model, of_file) < _LEAST_SHARE:
        raise CheckpointError(
            f"Only {of_file:.0%} of the values in {path} fit, and they fill {of_model:.0%} of the model. Not loaded: "
            f"{listed([name for name in own if name not in loaded and name not in skipped])}. The file's other "
            f"tensors: {listed([name for name in saved if name not in loaded and name not in skipped])}. If they were "
            "renamed, rename them in the file. If they are meant to start anew, name them in restore_skip."
        )
    _warn_of_the_rest(own, loaded, outcome, skipped)
    if untied := _untied_in_the_file(own, outcome.loaded):
        problem = (
            f"The model ties {untied[0]} to {untied[1]}, and {path} has different values for them, of which one would "
            f"be lost. Give {untied[0]} a parameter of its own."
        )
        if needed:
            raise SettingError(problem)
        log.warning("%s", problem)
    return loaded


def _size(state: Mapping[str, Any], names: Iterable[str]) -> int:
    tensors = (state[name] for name in names if not nn.parameter.is_lazy(state[name]))
    return sum(math.prod(each.shape) for each in tensors if hasattr(each, "shape"))


def _share(part: int, total: int) -> float:
    return part / total if total else 1.0


def _warn_of_the_rest(own: Mapping[str, Any], loaded: Collection[str], outcome: Outcome, skipped: TensorNames) -> None:
    reasons = {name: outcome.left.get(name, "not in the file") for name in own if name not in loaded}
    reasons |= dict.fromkeys(outcome.unused, "not in the model")
    if lines := [f"{name} ({reason})" for name, reason in reasons.items() if name not in skipped]:
        log.warning("Restored %d of %d tensors. Skipped:\n  %s", len(loaded), len(own), "\n  ".join(lines))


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
    is_adapted = hasattr(model, "peft_config") and not any(adapters.WRAPPERS.search(name) for name in saved)
    renamed, used = {}, set()
    for name in own:
        bare = adapters.WRAPPERS.sub("", name) if is_adapted else name
        if found := next((each for each in (bare, bare.removeprefix(prefix), prefix + bare) if each in saved), None):
            renamed[name] = saved[found]
            used.add(found)
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    rest = {k: v for k, v in saved.items() if k not in used and not any(re.search(each, k) for each in ignored)}
    wanted = {name: value for name, value in own.items() if not (is_adapted and "lora_" in name)}
    return wanted, rest | renamed


def _load_adapter(model: nn.Module, own: Mapping[str, Any], saved: Mapping[str, Any], skipped: TensorNames) -> bool:
    """PEFT writes an adapter under names of its own, which only its own loading knows."""
    import peft

    adapter = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    if adapter.keys() <= own.keys() or not adapter.keys() <= saved.keys():
        return False
    weights = {name: whole(value) for name, value in saved.items() if name not in skipped}
    if any(map(is_sharded, own.values())):
        names = pretrained.describe(model)["pretrained"]["adapter"]
        own_names = {key: name for key, name in names.items() if isinstance(name, str)}
        load_plain_state(model, {own_names.get(key, key): value for key, value in weights.items()}, strict=False)
    else:
        peft.set_peft_model_state_dict(model, adapter | weights)
    return True
