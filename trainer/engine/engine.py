"""What all updates of a run work with."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from trainer.context import RunContext
from trainer.core.buffers import BufferSnapshot
from trainer.data.source import NO_DATA
from trainer.data.window import Window, WindowBuilder
from trainer.engine.adapter import ModelAdapter
from trainer.engine.automatic_update import AutomaticUpdate
from trainer.engine.cutting import Cutter
from trainer.engine.manual_update import ManualUpdate
from trainer.engine.steps import Step
from trainer.engine.update import Update
from trainer.hooks.dispatcher import Dispatcher
from trainer.optim.guard import Guard
from trainer.optim.optimization import Optimization
from trainer.parallel.reducers import Reducer
from trainer.parallel.strategy import Strategy
from trainer.scoring.metric_set import MetricSet


@dataclass
class Engine:
    """Makes updates. A trial is a copy with other hooks and another guard."""

    run: RunContext
    modules: list[nn.Module]
    step: Step
    adapter: ModelAdapter
    optimization: Optimization
    strategy: Strategy
    reducer: Reducer
    guard: Guard
    hooks: Dispatcher
    metrics: MetricSet
    windows: WindowBuilder
    cutter: Cutter
    buffers: BufferSnapshot  # as they were before the current update
    has_synced_norms: bool
    has_dropout_of_cudnn: bool
    may_have_requests: Callable[[], bool]  # on several processes: whether the coming safe point needs a message

    @property
    def steps_per_update(self) -> int:
        return 1 if self.step.is_manual else self.run.args.grad_accum_steps

    def update(self, window: Window) -> Update:
        return (ManualUpdate if self.step.is_manual else AutomaticUpdate)(self, window)

    def update_on_demand(self) -> Update:
        """For an inner loop that the user has written from scratch. Its batches are unknown, and count as one."""
        self.run.step.update = update = self.update(Window(NO_DATA, total_weight=self.run.processes.world_size))
        return update
