"""A model's repeated blocks: the units of sharding and of activation checkpointing."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer.core import rng
from trainer.core.torch_internals import buffers_of, unsaved_buffer_names


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The outermost modules in a `ModuleList` or `Sequential` that have parameters and can be called."""
    found = []
    for child in module.children():
        forward = getattr(type(child), "forward", None)  # a scripted module's class has none
        is_block = forward is not nn.Module.forward and any(True for _ in child.parameters())
        found += [child] if isinstance(module, nn.ModuleList | nn.Sequential) and is_block else blocks_of(child)
    return list(dict.fromkeys(found))


class Recomputed:
    """Stands in for a block's `forward`, and keeps none of its activations. It can be copied with the model."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self.__wrapped__ = block.forward

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        caches = [each for each in (*arguments, *keywords.values()) if _is_cache(each)]
        if not torch.is_grad_enabled() or any(each.get_seq_length() for each in caches):
            return self.__wrapped__(*arguments, **keywords)
        forward = self.__wrapped__ if torch.compiler.is_compiling() else _Twice(self._block, self.__wrapped__)

        def run(*given: Any) -> Any:
            return forward(*map(_own_cache, given), **{name: _own_cache(each) for name, each in keywords.items()})

        return checkpoint(run, *arguments, use_reentrant=False)


def _own_cache(value: Any) -> Any:
    """Each pass fills a copy of an empty cache of keys and values, or the second would add to the first one's."""
    if not _is_cache(value):
        return value
    return None if torch.compiler.is_compiling() else copy.deepcopy(value)


def _is_cache(value: object) -> bool:
    return hasattr(value, "get_seq_length")


class _Twice:
    """Its later calls see the buffers and generators that the first one saw, and leave no trace in them."""

    def __init__(self, block: nn.Module, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._generators = rng.RngSnapshot(rng.CPU)
        self._buffers = [
            (buffers_of(module), name, value.clone())
            for module in block.modules()
            for name, value in buffers_of(module).items()
            if value is not None and name not in unsaved_buffer_names(module) and not nn.parameter.is_lazy(value)
        ]
        self._has_run = False

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with self._as_at_first() if self._has_run else contextlib.nullcontext():
            self._has_run = True
            return self._forward(*arguments, **keywords)

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[None]:
        live = [registry[name] for registry, name, _ in self._buffers]
        generators = rng.RngSnapshot(rng.CPU)
        has_drawn = generators.moved_since(self._generators) - {"torch"}  # torch puts its own back
        self._generators.restore_only(has_drawn)
        for registry, name, value in self._buffers:
            registry[name] = value.clone()
        try:
            yield
        finally:
            generators.restore_only(has_drawn)
            for (registry, name, _), own in zip(self._buffers, live, strict=True):
                registry[name] = own


def set_recomputing(model: nn.Module, is_on: bool) -> None:
    """A model that an earlier trainer had may have it on already."""
    for block in blocks_of(model):
        own = vars(block).get("forward")
        if is_on and not isinstance(own, Recomputed):
            vars(block)["forward"] = Recomputed(block)
        elif not is_on and isinstance(own, Recomputed):
            vars(block)["forward"] = own.__wrapped__
