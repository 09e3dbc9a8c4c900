"""Real updates that leave no trace."""

import contextlib
import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator

from torch import nn

from trainer.core.buffers import BufferSnapshot
from trainer.core.isolation import Undo, isolated
from trainer.core.table import Scope
from trainer.data.window import Window
from trainer.engine.cutting import Cutter
from trainer.engine.engine import Engine
from trainer.engine.update import UpdateResult
from trainer.hooks.dispatcher import Dispatcher
from trainer.optim.guard import Guard
from trainer.parallel.processes import Processes
from trainer.parallel.strategy import Feature, Strategy
from trainer.parts import Parts
from trainer.scoring.averages import Averages


class Trial:
    """Updates that no user's hook sees, through an engine of their own."""

    def __init__(self, parts: Parts, engine: Engine) -> None:
        self._parts = parts
        self.engine = engine

    def update(self, window: Window) -> UpdateResult:
        with self.engine.update(window) as update:
            for batch in window:
                update.add(batch)
        return update.result

    def updates(self, distinct: int) -> Iterator[tuple[bool, float]]:
        """Without end, over the run's next `distinct` windows: whether each update was applied, and its loss."""
        engine, source, state = self.engine, self._parts.datasets.train.source, self._parts.run.state
        steps = engine.steps_per_update
        source.start(state.epoch)
        taken = engine.windows.window_of(source.peek(distinct * steps), source).batches
        if not taken:
            raise ValueError(
                f"Epoch {state.epoch + 1} has no batch left to try. If the run stands at its end, call "
                "train_epoch() and end_epoch() first, or start from its weights with restore_path."
            )
        self._parts.optimizer_modes.train()
        modes = copy.copy(self._parts.modes)
        modes.note_users_choice()
        with modes.around_start_events():
            engine.hooks.fire("before_epoch")
        engine.hooks.fire("on_train_epoch_start")
        for first in itertools.cycle(range(0, len(taken), steps)):
            result = self.update(engine.windows.window_of(taken[first : first + steps], source))
            state.count_step()
            averages = Averages()
            averages.add(result.terms)
            yield result.applied, engine.metrics.finish(averages.means(Processes())).get("loss", math.nan)


@contextlib.contextmanager
def open_trial(parts: Parts, may_join: bool = False) -> Iterator[Trial]:
    """It runs on this process alone. With `may_join`, the processes of a sharded model run it together."""
    is_joint = may_join and parts.strategy.splits_weights
    if not is_joint:
        parts.strategy.require(Feature.TRIAL_UPDATES)
    if any(map(nn.parameter.is_lazy, parts.model.state_dict().values())):
        raise ValueError("The model has lazy layers, which a trial cannot put back. Run it on one batch first.")
    engine = _engine_for_trial(parts, parts.strategy if is_joint else Strategy(Processes()))
    parts.optimization.holds_schedules = True
    try:
        with (
            parts.control.requests_dropped(),
            parts.generators.in_use(),
            parts.table.undone(Scope.LEARNED, Scope.POSITION),
            isolated(Undo.ATTRIBUTES, parts.modules),
        ):
            yield Trial(parts, engine)
    finally:
        parts.optimization.holds_schedules = False
        parts.run.step.release()


def _engine_for_trial(parts: Parts, strategy: Strategy) -> Engine:
    """It skips nothing and cuts nothing, and only the model's own methods hear its events."""
    config = copy.copy(parts.run.config)
    config.on_oom = "raise"
    config.optimizer_every = None
    config.on_nonfinite = config.on_spike = "off"
    run = dataclasses.replace(parts.run, config=config, processes=strategy.processes)
    hooks = Dispatcher(run)
    parts.adapter.add_listeners(hooks, [parts.model])
    return dataclasses.replace(
        parts.engine,
        run=run,
        strategy=strategy,
        reducer=strategy.reducer(parts.model, parts.optimization.all_parameters, single_backward=False),
        guard=Guard(parts.optimization, config, Processes()),
        hooks=hooks,
        cutter=Cutter(run, parts.counter),
        buffers=BufferSnapshot(parts.engine.modules),
        may_have_requests=lambda: True,
        may_read_late=lambda window: False,
    )
