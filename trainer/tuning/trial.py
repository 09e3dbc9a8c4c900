"""Real updates that leave no trace."""

import contextlib
import copy
import itertools
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from trainer.core import torch_internals
from trainer.data.loaders import LoaderSlot
from trainer.data.window import Window, checked_weight
from trainer.engine.update import Updater, Workbench
from trainer.scoring.averages import Averages

_CONTAINERS = (list, deque, set, dict, OrderedDict, defaultdict, Counter)


class Trial:
    def __init__(self, bench: Workbench, updater: Updater, data: LoaderSlot, steps_per_update: int) -> None:
        self.optimization = bench.optimization
        self._bench = bench
        self._updater = updater
        self._data = data
        self._steps = steps_per_update

    def updates(self, distinct: int) -> Iterator[tuple[bool, float]]:
        """Without end, over the run's next `distinct` windows: whether each update was applied, and its loss."""
        bench, source = self._bench, self._data.source
        source.start(bench.state.epoch)
        batches = [batch for batch, _ in source.peek(distinct * self._steps)]
        if not batches:
            raise ValueError(
                f"Epoch {bench.state.epoch + 1} has no batch left to try. If the run stands at its end, call "
                "train_epoch() and end_epoch() first, or start from its weights with restore_path."
            )
        bench.hooks.fire("before_epoch")
        for module in bench.modules:
            module.train()
        bench.hooks.fire("on_train_epoch_start")
        for first in itertools.cycle(range(0, len(batches), self._steps)):
            taken = batches[first : first + self._steps]
            weights = [checked_weight(bench.overrides.batch_weight(batch)) for batch in taken]
            outcome = self._updater.run(Window(taken, weights, len(taken), sum(weights), 0))
            bench.state.steps_done += 1
            averages = Averages()
            averages.add(outcome.terms)
            yield outcome.applied, bench.measures.finish(averages.means(bench.processes)).get("loss", math.nan)


@contextlib.contextmanager
def attributes_kept(modules: list[nn.Module]) -> Iterator[None]:
    """Put back what modules keep outside their `state_dict`, one container deep, and which parameters are frozen."""
    containers: list[Any] = []
    tensors: list[Any] = []
    for each in (each for module in modules for each in module.modules()):
        containers += [vars(each), *(value for value in vars(each).values() if type(value) in _CONTAINERS)]
        tensors += [
            *vars(each).values(),
            *map(torch_internals.buffers_of(each).get, torch_internals.unsaved_buffer_names(each)),
        ]
    contents = [(each, copy.copy(each)) for each in containers]
    dense = [each for each in tensors if type(each) is torch.Tensor and each.layout == torch.strided]
    values = [(each, each.detach().to("cpu", copy=True)) for each in dense if not each.is_meta]
    trainable = [(each, each.requires_grad) for module in modules for each in module.parameters()]
    try:
        yield
    finally:
        for container, content in contents:
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(content)
        for tensor, value in values:
            if not torch.equal(tensor.cpu(), value):
                tensor.data = value.to(tensor.device)
        for parameter, flag in trainable:
            parameter.requires_grad_(flag)
