"""Stopping a run that cannot go on rightly, or that could not be saved, as early as that shows."""

from trainer.data.loaders import LazyLoader
from trainer.data.window import Window
from trainer.engine.engine import Engine
from trainer.engine.update import UpdateResult
from trainer.errors import NonFiniteError
from trainer.hooks.loop import LoopHook
from trainer.run.checkpointer import Checkpointer
from trainer.run.control import Decision


class Health(LoopHook):
    """Raises for state that no checkpoint can hold, for updates that keep failing, and for processes that drift."""

    def __init__(self, engine: Engine, checkpointer: Checkpointer, data: LazyLoader) -> None:
        self._engine = engine
        self._checkpointer = checkpointer
        self._data = data
        self._updates_before_epoch: int | None = None  # until the epoch's first update has been looked at

    def run_opened(self) -> None:
        self._checkpointer.watch_weights()
        self._checkpointer.check_state()

    def epoch_opened(self) -> None:
        self._updates_before_epoch = self._engine.run.state.updates_done
        self.is_idle = False

    def update_was_unusual(self, window: Window, outcome: UpdateResult | BaseException) -> None:
        self.is_idle = False

    def at_safe_point(self, decision: Decision) -> None:
        engine = self._engine
        if self._updates_before_epoch not in (None, engine.run.state.updates_done):
            self._look_at_first_update()
        if engine.guard.failing_streak:
            try:
                engine.guard.raise_if_diverged(engine.run.state.steps_done)
            except NonFiniteError:
                self._checkpointer.gather()  # so that the main process can save on the way out
                raise
        if engine.strategy.lasting_drift is not None:
            self._stop_for_drift()
        self.is_idle = self._updates_before_epoch is None and not engine.run.processes.is_distributed

    def run_ended(self) -> None:
        if self._engine.strategy.lasting_drift is not None:
            self._stop_for_drift()

    def _look_at_first_update(self) -> None:
        """Lazy layers have their shapes by now, and optimizers their state."""
        self._updates_before_epoch = None
        self._engine.buffers.find()
        if self._engine.run.state.updates_done == 1:
            self._checkpointer.check_state(self._data)

    def _stop_for_drift(self) -> None:
        """A save has found it, and had to be written first."""
        strategy = self._engine.strategy
        reason = strategy.lasting_drift
        self._checkpointer.finish(save=self._engine.run.config.save_checkpoints)
        strategy.lasting_drift = None
        raise RuntimeError(reason)
