"""A model's tensors: their plain names, and changing them for a while."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from trainer.core import torch_internals
from trainer.core.torch_internals import COMPILED_MODULE, buffers_of, children_of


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


def load_plain_state(model: nn.Module, state: Mapping[str, Any], strict: bool = True) -> None:
    own = model.state_dict()
    keys = {plain_name(model, key): key for key in own}
    renamed = {}
    for name, value in state.items():
        key = keys.get(name, name)
        renamed[key] = laid_out_like(own[key], value) if is_sharded(own.get(key)) else value
    model.load_state_dict(torch_internals.with_versions_of(own, renamed), strict=strict)


def is_sharded(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "placements")


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def laid_out_like(target: Any, value: torch.Tensor) -> torch.Tensor:
    """`value` on the device of `target`, and sharded like it."""
    if is_sharded(target) and not is_sharded(value):
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(value.to(target.device), target.device_mesh, target.placements)
    return value.to(target.device)


@contextlib.contextmanager
def modes_kept(*modules: nn.Module) -> Iterator[None]:
    """Put back each submodule's own train or eval mode."""
    modes = [(each, each.training) for module in modules for each in module.modules()]
    try:
        yield
    finally:
        for each, training in modes:
            each.training = training


@contextlib.contextmanager
def train_mode_after(modules: list[nn.Module]) -> Iterator[None]:
    """Call `train()` after the block, but leave in eval mode the parts, such as BatchNorm, that the block put there."""
    for each in (each for module in modules for each in module.modules()):
        each.training = True
    yield
    held = [each for module in modules if module.training for each in module.modules() if not each.training]
    for module in modules:
        module.train()
    for each in held:
        each.training = False


def has_sparse_gradients(model: nn.Module) -> bool:
    return any(getattr(module, "sparse", False) is True for module in model.modules())


def with_averages(model: nn.Module, averages: Mapping[str, torch.Tensor] | None) -> dict[str, Any]:
    """The model's state, with these values in place of its parameters, under each name of a tied one."""
    averages = averages or {}
    by_id = {id(p): averages[name].to(p.dtype) for name, p in plain_parameters(model).items() if name in averages}
    tied = model.named_parameters(remove_duplicate=False)
    return plain_state(model) | {plain_name(model, name): by_id[id(p)] for name, p in tied if id(p) in by_id}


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
            tensor.detach().copy_(value)


@contextlib.contextmanager
def swapped_in(model: nn.Module, weights: Mapping[str, torch.Tensor] | None) -> Iterator[None]:
    """Give the model other values for some parameters. It goes through tensors: not every model can be copied."""
    parameters = plain_parameters(model) if weights else {}
    pairs = [(parameters[name], value) for name, value in (weights or {}).items() if name in parameters]
    with values_kept([parameter for parameter, _ in pairs]):
        for parameter, value in pairs:
            parameter.detach().copy_(laid_out_like(parameter, value))
        yield


class BufferSnapshot:
    """A copy of the saved buffers, such as BatchNorm's statistics, to undo what a skipped update did to them."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = modules
        self._copies: list[torch.Tensor] = []
        self.find()

    def find(self) -> None:
        self._places = [
            (buffers_of(module), name)
            for root in self._modules
            for module in root.modules()
            for name, value in buffers_of(module).items()
            if value is not None and not nn.parameter.is_lazy(value)
            if name not in torch_internals.unsaved_buffer_names(module)
        ]

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for buffers, name in self._places if (tensor := buffers.get(name)) is not None]

    def take(self) -> None:
        if not self._places:
            return
        live = self.tensors()
        with torch.no_grad():
            if [each.shape for each in live] == [each.shape for each in self._copies]:
                torch_internals.copy_each(self._copies, live)
            else:
                self._copies = [each.clone() for each in live]

    def restore(self) -> None:
        with torch.no_grad():
            for (buffers, name), value in zip(self._places, self._copies, strict=False):
                live = buffers.get(name)
                if live is not None and live.shape == value.shape:
                    live.copy_(value)
                else:
                    buffers[name] = value.clone()
