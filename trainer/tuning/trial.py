"""Real updates that leave no trace."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from trainer.core.attributes import AttributeSnapshot
from trainer.core.modes import TrainingModes
from trainer.core.state import RunState
from trainer.core.torch_internals import buffers_of, unsaved_buffer_names
from trainer.data.loaders import LoaderSlot
from trainer.data.window import Weigher
from trainer.engine.update import Updater
from trainer.hooks.dispatcher import Dispatcher
from trainer.optim.modes import OptimizerModes
from trainer.optim.optimization import Optimization
from trainer.parallel.processes import Processes
from trainer.scoring.averages import Averages
from trainer.scoring.metric_set import MetricSet


@dataclass
class Trial:
    """Updates on this process alone, through an updater and hooks of its own. Whoever opens it undoes them."""

    updater: Updater
    hooks: Dispatcher
    optimization: Optimization
    metrics: MetricSet
    modes: TrainingModes
    optimizer_modes: OptimizerModes
    state: RunState
    data: LoaderSlot
    weigher: Weigher
    steps_per_update: int

    def updates(self, distinct: int) -> Iterator[tuple[bool, float]]:
        """Without end, over the run's next `distinct` windows: whether each update was applied, and its loss."""
        source, steps = self.data.source, self.steps_per_update
        source.start(self.state.epoch)
        items = [each for each in source.peek(distinct * steps) if self.weigher.window_of([each], source.loader).steps]
        if not items:
            raise ValueError(
                f"Epoch {self.state.epoch + 1} has no batch left to try. If the run stands at its end, call "
                "train_epoch() and end_epoch() first, or start from its weights with restore_path."
            )
        self.optimizer_modes.train()
        self.modes.note_users_choice()
        with self.modes.around_start_events():
            self.hooks.fire("before_epoch")
        self.hooks.fire("on_train_epoch_start")
        for first in itertools.cycle(range(0, len(items), steps)):
            result = self.updater.run(self.weigher.window_of(items[first : first + steps], source.loader))
            self.state.count_step()
            averages = Averages()
            averages.add(result.terms)
            yield result.applied, self.metrics.finish(averages.means(Processes())).get("loss", math.nan)


def refuse_lazy_layers(model: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, model.state_dict().values())):
        raise ValueError("The model has lazy layers, which a trial cannot put back. Run it on one batch first.")


@contextlib.contextmanager
def attributes_kept(modules: list[nn.Module]) -> Iterator[None]:
    """Put back what no checkpoint holds: the modules' attributes, one container deep, and their frozen flags."""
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
