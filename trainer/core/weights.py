"""A model's tensors: their plain names, changing them for a while, and those that are still in a file."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from trainer.core import torch_internals
from trainer.core.torch_internals import COMPILED_MODULE, buffers_of, children_of, parameters_of


@dataclass(frozen=True)
class TensorNames:
    """A set of tensors, given by shell patterns for their names or their modules' names, and by parts of names."""

    patterns: Sequence[str] = ()
    parts: Sequence[str] = ()

    def __contains__(self, name: Any) -> bool:
        is_matched = any(
            fnmatchcase(name, each) or fnmatchcase(name, f"{each.rstrip('.')}.*") for each in self.patterns
        )
        return is_matched or any(each in name for each in self.parts)


def _inner_name(module: nn.Module) -> str | None:
    """The attribute under which a wrapper from torch.compile, DDP or DataParallel keeps the real module."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    return COMPILED_MODULE if COMPILED_MODULE in children_of(module) else None


def unwrap(model: nn.Module) -> nn.Module:
    while name := _inner_name(model):
        model = model.get_submodule(name)
    return model


def plain_name(model: nn.Module, key: str) -> str:
    """A state key without the names of wrappers, at any depth."""
    if "module" not in key and COMPILED_MODULE not in key:
        return key
    kept = []
    module: nn.Module | None = model
    for part in key.split("."):
        if module is None or part != _inner_name(module):
            kept.append(part)
        module = None if module is None else children_of(module).get(part)
    return ".".join(kept)


def plain_state(model: nn.Module) -> dict[str, Any]:
    return {plain_name(model, key): value for key, value in model.state_dict().items()}


def plain_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {plain_name(model, name): parameter for name, parameter in model.named_parameters()}


def plain_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and the buffers."""
    return {plain_name(model, name): each for name, each in (*model.named_parameters(), *model.named_buffers())}


def _wrapped_name(model: nn.Module, name: str) -> str:
    """The reverse of `plain_name`, also for a name that the model has only the start of."""
    parts = []
    module: nn.Module | None = model
    for part in name.split("."):
        while module is not None and (inner := _inner_name(module)):
            parts.append(inner)
            module = children_of(module)[inner]
        parts.append(part)
        module = None if module is None else dict(children_of(module).items()).get(part)
    return ".".join(parts)


def load_plain_state(
    model: nn.Module, state: Mapping[str, Any], strict: bool = True, versions: Mapping[str, Any] | None = None
) -> list[str]:
    """`versions` has those of the state's modules that are not the model's. Returns the names that nothing took."""
    own = model.state_dict()
    keys = {plain_name(model, key): key for key in own}
    renamed = {}
    for name, value in state.items():
        key = keys.get(name) or _wrapped_name(model, name)
        is_split = is_sharded(own.get(key)) and own[key].shape == value.shape
        renamed[key] = laid_out_like(own[key], value) if is_split else whole(value)
    versions = torch_internals.versions_in(own) | dict(versions or {})
    with _tensors_kept_in_place(model):
        result = model.load_state_dict(torch_internals.with_versions(versions, renamed), strict=strict)
    return [plain_name(model, key) for key in getattr(result, "unexpected_keys", ())]  # an override may return None


@contextlib.contextmanager
def _tensors_kept_in_place(model: nn.Module) -> Iterator[None]:
    """A model's own loading may assign new tensors. Their values go into the old ones, which the optimizers hold."""
    registries: list[Any] = [each(module) for module in model.modules() for each in (parameters_of, buffers_of)]
    held = [(registry, name, tensor) for registry in registries for name, tensor in registry.items()]
    try:
        yield
    finally:
        for registry, name, old in held:
            if old is None or (new := torch_internals.entry_of(registry, name)) is None or new is old or old.is_meta:
                continue
            if not nn.parameter.is_lazy(old) and old.shape == new.shape:
                old.detach().copy_(new.detach())
            else:
                old.data = new.data.to(old.device, copy=True)
            registry[name] = old


def is_sharded(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "placements")


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def laid_out_like(target: Any, value: Any) -> torch.Tensor:
    """`value` on the device of `target`, and sharded like it. Of a stored tensor, only this process's rows are read."""
    if not is_sharded(target) or is_sharded(value):
        tensor: torch.Tensor = whole(value)
        return tensor.to(target.device)
    from torch.distributed.tensor import DTensor

    mesh, length = target.device_mesh, value.shape[0]
    size = -(-length // mesh.size(mesh.ndim - 1))
    first = mesh.get_local_rank(mesh.ndim - 1) * size
    rows = value[first : first + size] if first < length else torch.empty(0, *value.shape[1:], dtype=value.dtype)
    own = rows.detach().to(target.device, copy=True, memory_format=torch.contiguous_format)
    strides = torch.empty(value.shape, device="meta").stride()
    return DTensor.from_local(own, mesh, target.placements, shape=value.shape, stride=strides)


def has_sparse_gradients(model: nn.Module) -> bool:
    return any(getattr(module, "sparse", False) is True for module in model.modules())


def with_averages(
    model: nn.Module, state: dict[str, Any], averages: Mapping[str, torch.Tensor] | None
) -> dict[str, Any]:
    """A state of the model, with these values in place of its own, under each name of a tied one."""
    averages = averages or {}
    by_id = {id(p): averages[name].to(p.dtype) for name, p in plain_tensors(model).items() if name in averages}
    tied = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return state | {plain_name(model, name): by_id[id(p)] for name, p in tied if id(p) in by_id}


def count_parameters(model: nn.Module, trainable_only: bool = False) -> int:
    counted = (each for each in model.parameters() if each.requires_grad or not trainable_only)
    return sum(each.numel() for each in counted if not nn.parameter.is_lazy(each))


@contextlib.contextmanager
def values_kept(tensors: list[torch.Tensor]) -> Iterator[None]:
    saved = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, value in zip(tensors, saved, strict=True):
            tensor.data.copy_(value)


@contextlib.contextmanager
def swapped_in(model: nn.Module, weights: Mapping[str, torch.Tensor] | None) -> Iterator[None]:
    """Give the model other values for some parameters. It goes through tensors: not every model can be copied.

    It may do so inside a step: autograd is not told of the change, and autocast forgets the weights that it has cast.
    """
    parameters = plain_tensors(model) if weights else {}
    pairs = [(parameters[name], value) for name, value in (weights or {}).items() if name in parameters]
    with values_kept([parameter for parameter, _ in pairs]):
        for parameter, value in pairs:
            parameter.data.copy_(laid_out_like(parameter, value))
        torch.clear_autocast_cache()
        try:
            yield
        finally:
            torch.clear_autocast_cache()


kind_of = operator.attrgetter("device", "dtype")


def by_kind(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Lists of one device and type. A device handles only such a list in one kernel."""
    kinds = list(map(kind_of, tensors))
    if len(distinct := dict.fromkeys(kinds)) == 1:
        return [tensors]
    return [[each for each, own in zip(tensors, kinds, strict=True) if own == kind] for kind in distinct]


@dataclass(eq=False)
class StoredTensor:
    """`read` takes a slice of the first dimension, or `...` for the whole."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[Any], torch.Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: Any) -> torch.Tensor:
        return self.read(rows)


def whole(value: Any) -> Any:
    return value[...] if isinstance(value, StoredTensor) else value
