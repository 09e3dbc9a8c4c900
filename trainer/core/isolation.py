"""Running a block so that the model and the generators keep no trace of it."""

import contextlib
import copy
import enum
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer.core import rng
from trainer.core.buffers import BufferSnapshot
from trainer.core.modes import modes_kept
from trainer.core.torch_internals import buffers_of, unsaved_buffer_names

_CONTAINERS = (list, deque, set, dict, OrderedDict, defaultdict, Counter)


class Undo(enum.Flag):
    """What `isolated` puts back. For what a checkpoint holds, there is `StateTable.undone`."""

    RNG = enum.auto()
    BUFFERS = enum.auto()
    MODES = enum.auto()  # train or eval, of each submodule
    ATTRIBUTES = enum.auto()  # those of the modules that no checkpoint holds, and the frozen flags


@contextlib.contextmanager
def isolated(undo: Undo, modules: list[nn.Module], device: torch.device = rng.CPU) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if Undo.RNG in undo:
            stack.enter_context(rng.isolated(device=device))
        if Undo.ATTRIBUTES in undo:
            stack.enter_context(_attributes_kept(modules))
        if Undo.BUFFERS in undo:
            buffers = BufferSnapshot(modules)
            buffers.take()
            stack.callback(buffers.restore)
        if Undo.MODES in undo:
            stack.enter_context(modes_kept(*modules))
        yield


@contextlib.contextmanager
def comparable_kernels() -> Iterator[None]:
    """For a comparison of results in eval mode: TF32 rounds too coarsely, and cuDNN has no recurrent gradient there."""
    cudnn = torch.backends.cudnn
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, cudnn, "enabled", cudnn.enabled)
        cudnn.enabled = False
        try:
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        except RuntimeError:  # the script has used the newer way to set it
            matmul = torch.backends.cuda.matmul
            stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "ieee"
        yield


class AttributeSnapshot:
    """The attributes of some objects, one container or array deep. It refers to live objects, so it cannot be saved."""

    def __init__(self, owners: Iterable[object]) -> None:
        containers: list[Any] = []
        arrays = []
        for attributes in (vars(owner) for owner in owners if hasattr(owner, "__dict__")):
            containers += [attributes, *(value for value in attributes.values() if type(value) in _CONTAINERS)]
            arrays += [each for each in attributes.values() if type(each) is np.ndarray and each.flags.writeable]
        self._arrays = [(each, each.copy()) for each in arrays]
        self._contents = [(each, copy.copy(each)) for each in containers]

    def restore(self) -> None:
        for container, content in self._contents:
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(content)
        for array, values in self._arrays:
            array[...] = values


@contextlib.contextmanager
def _attributes_kept(modules: list[nn.Module]) -> Iterator[None]:
    everything = [each for module in modules for each in module.modules()]
    attributes = AttributeSnapshot(everything)
    held = [value for each in everything for value in vars(each).values()]
    held += [buffers_of(each).get(name) for each in everything for name in unsaved_buffer_names(each)]
    dense = [each for each in held if type(each) is torch.Tensor and each.layout == torch.strided]
    values = [(each, each.detach().to("cpu", copy=True)) for each in dense if not each.is_meta]
    trainable = [(each, each.requires_grad) for module in modules for each in module.parameters()]
    try:
        yield
    finally:
        attributes.restore()
        for tensor, value in values:
            if not torch.equal(tensor.cpu(), value):
                tensor.data = value.to(tensor.device)
        for parameter, flag in trainable:
            parameter.requires_grad_(flag)
