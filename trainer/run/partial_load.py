"""Loading a state of which only a part fits, through the model's own `load_state_dict` and its hooks."""

import contextlib
import functools
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from trainer.core import torch_internals
from trainer.core.weights import is_sharded, laid_out_like, load_plain_state, plain_name, plain_state


@dataclass
class Outcome:
    """What became of a state, under the names that the model's hooks have given to it."""

    loaded: dict[str, Any] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)  # the model's tensors that were passed over, with the reason
    unused: list[str] = field(default_factory=list)  # in the state, and not in the model


def misfit(own: Any, value: Any) -> str | None:
    if not hasattr(own, "dtype") or nn.parameter.is_lazy(own):
        return None
    if not hasattr(value, "shape"):
        return "no tensor"
    if value.shape == own.shape or (own.shape == () and value.shape == (1,)):  # torch takes the latter too
        return None
    return f"shape {list(value.shape)}, now {list(own.shape)}"


def load_what_fits(model: nn.Module, state: Mapping[str, Any], skipped: Container[str]) -> Outcome:
    """A hook may rename or resize a tensor, so each module's share is judged only after its hooks have run."""
    own, outcome = plain_state(model), Outcome()
    modules = dict(model.named_modules(remove_duplicate=False))
    hooked = tuple(_prefix(model, name) for name, each in modules.items() if torch_internals.changes_loading(each))
    given = {}
    for name, value in state.items():
        if name in own and name in skipped:
            outcome.left[name] = "skipped"
        elif name in own and not misfit(own[name], value):
            given[name] = outcome.loaded[name] = value
        elif name.startswith(hooked):  # nothing else is read from a large file for nothing
            given[name] = value
        elif name in own:
            outcome.left[name] = str(misfit(own[name], value))
        else:
            outcome.unused.append(name)
    versions = _versions(model, modules, state, unknown=state.keys() - own.keys())
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(torch_internals.before_loading(module, functools.partial(_sift, model, skipped, outcome)))
        unexpected = load_plain_state(model, given, strict=False, versions=versions)
    outcome.unused += unexpected
    return outcome


def _prefix(model: nn.Module, module_name: str) -> str:
    return plain_name(model, f"{module_name}.".lstrip("."))


def _versions(
    model: nn.Module, modules: Mapping[str, nn.Module], state: Mapping[str, Any], unknown: set[str]
) -> dict[str, Any]:
    """The version of each module in the state. One that is not stored is today's, unless the names are others."""
    stored, versions = torch_internals.versions_in(state), {}
    for name in modules:
        prefix = _prefix(model, name)
        if prefix.removesuffix(".") in stored:
            versions[name] = stored[prefix.removesuffix(".")]
        elif torch_internals.changes_loading(modules[name]) and any(each.startswith(prefix) for each in unknown):
            versions[name] = {}
    return versions


def _sift(
    model: nn.Module, skipped: Container[str], outcome: Outcome, module: nn.Module, state: dict[str, Any], prefix: str
) -> None:
    unsaved = torch_internals.unsaved_buffer_names(module)
    for own_name, own in (*torch_internals.parameters_of(module).items(), *torch_internals.buffers_of(module).items()):
        if own is None or own_name in unsaved:
            continue
        key = prefix + own_name
        name = plain_name(model, key)
        given = outcome.loaded.pop(name, None)
        if key not in state:
            continue
        if reason := "skipped" if name in skipped else misfit(own, state[key]):
            outcome.left[name] = reason
            del state[key]
            continue
        outcome.loaded[name] = state[key] if given is None else given  # the latter is whole, even under sharding
        if is_sharded(own):
            state[key] = laid_out_like(own, state[key])
