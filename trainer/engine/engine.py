"""What all updates of a run work with."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainer.context import RunContext
from trainer.core import batches
from trainer.core.buffers import BufferSnapshot
from trainer.core.isolation import Undo, isolated
from trainer.data.batch import Batch
from trainer.data.source import NO_DATA
from trainer.data.window import Window, WindowBuilder
from trainer.engine.adapter import ModelAdapter
from trainer.engine.automatic_update import AutomaticUpdate
from trainer.engine.cutting import Cutter
from trainer.engine.joint_update import JointUpdate
from trainer.engine.losses import Losses
from trainer.engine.manual_update import ManualUpdate
from trainer.engine.readers import Readers
from trainer.engine.skipping import Skipper
from trainer.engine.steps import Step
from trainer.engine.update import Update
from trainer.errors import SettingError
from trainer.hooks.dispatcher import Dispatcher
from trainer.huggingface.packing import Packing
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
    losses: Losses
    packing: Packing
    readers: Readers
    skipper: Skipper
    cutter: Cutter
    buffers: BufferSnapshot  # as they were before the current update
    runs_steps_once: bool  # since what they do to the job's `stateful` objects cannot be undone
    has_synced_norms: bool
    has_dropout_of_cudnn: bool
    may_have_requests: Callable[[], bool]  # on several processes: whether the coming safe point needs a message
    may_read_late: Callable[[Window], bool]  # whether the next window may be loaded before this one's verdict is read

    @property
    def steps_per_update(self) -> int:
        return 1 if self.step.is_manual else self.run.args.grad_accum_steps

    def are_weights_exact(self, window: Window) -> bool:
        """Whether every process knows that no loss of this window has to be read."""
        is_plain = self.step.is_default and self.losses.are_counted and not self.hooks.may_act_on("after_loss")
        return is_plain and not (window.has_guesses or window.may_be_edited or self.adapter.edits_losses)

    def prepare(self, batch: Batch, step: Callable[[Any], object]) -> Any:
        """The batch as a step gets it. `step` is tried once, to see whether it keeps packed documents apart."""
        raw = self._with_documents_apart(batch.raw, step) if self.packing.applies else batch.raw
        uploaded, batch.uploaded = batch.uploaded, None
        given = uploaded if uploaded is not None and raw is batch.raw else raw
        prepared = self.run.trainer().prepare_input_batch(batches.own_copy(given))
        if self.skipper.applies:
            self.skipper.expect(raw, prepared)
        return prepared

    def try_step(self, prepared: Any) -> Any:
        """Outside training, where `backward` does nothing, and a model's `optimize` would still step."""
        trainer = self.run.trainer()
        return (trainer.evaluation_step if self.step.is_manual else trainer.training_step)(prepared)

    def _with_documents_apart(self, raw: Any, step: Callable[[Any], object]) -> Any:
        def try_changed(changed: Any) -> None:
            with self.trying():
                step(self.run.trainer().prepare_input_batch(changed))

        return self.packing.separated(raw, try_changed, self.run.processes if self.strategy.splits_weights else None)

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """Around a step that is run only to be looked at: in eval mode, unheard by hooks, and without a trace."""
        step, before = self.run.step, copy.copy(self.run.step)
        undo = Undo.RNG | Undo.BUFFERS | Undo.MODES
        with (
            isolated(undo, self.modules, self.run.device),
            self.hooks.muted(),
            torch.no_grad(),
            self.optimization.autocast(),
        ):
            for module in self.modules:
                module.eval()
            step.training = False
            step.result = {}
            try:
                yield
            finally:
                step.become(before)
                self.strategy.after_evaluation(self.modules[0])

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        """Around the making of rollouts."""
        if self.strategy.splits_weights:
            raise SettingError("Rollouts cannot be combined with sharding, under which all processes must run alike.")
        with isolated(Undo.MODES, self.modules), self.optimization.autocast():
            for module in self.modules:
                module.eval()
            yield

    def update(self, window: Window) -> Update:
        if self.step.joint is not None:
            return JointUpdate(self, window)
        return (ManualUpdate if self.step.is_manual else AutomaticUpdate)(self, window)

    def update_on_demand(self) -> Update:
        """For an inner loop that the user has written from scratch. Its batches are unknown, and count as one."""
        self.run.step.update = update = self.update(Window(NO_DATA, total_weight=self.run.processes.world_size))
        return update
