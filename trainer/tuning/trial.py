"""Real updates that leave no trace."""

import contextlib
import itertools
import math
from collections.abc import Iterator

from torch import nn

from trainer.engine.averages import Averages
from trainer.engine.data.feed import Window, checked_weight
from trainer.engine.data.loaders import LoaderSlot
from trainer.engine.update import Updater, Workbench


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
    """Put back the flags and counters that modules keep as plain attributes, and which parameters are frozen."""
    kinds = (bool, int, float, str, type(None))
    every = [each for module in modules for each in module.modules()]
    saved = [{name: value for name, value in vars(each).items() if isinstance(value, kinds)} for each in every]
    trainable = [(each, each.requires_grad) for module in modules for each in module.parameters()]
    try:
        yield
    finally:
        for module, attributes in zip(every, saved, strict=True):
            vars(module).update(attributes)
        for parameter, flag in trainable:
            parameter.requires_grad_(flag)
            parameter.grad = parameter.grad if flag else None
