"""What an epoch begins and ends with, beside its updates and its score."""

from typing import Any

from trainer.core import serialization
from trainer.core.state import Phase
from trainer.engine import results
from trainer.engine.engine import Engine
from trainer.engine.rank_local import RankLocalTensors
from trainer.optim.optimizer_state import OptimizerState
from trainer.run.checkpointer import Checkpointer
from trainer.run.data_record import DataRecord
from trainer.run.reporter import Reporter
from trainer.run.scores import Scores
from trainer.run.start_events import StartEvents


class Epochs:
    """Moves an epoch through its phases, and fires the events between them."""

    def __init__(
        self,
        engine: Engine,
        start_events: StartEvents,
        scores: Scores,
        checkpointer: Checkpointer,
        reporter: Reporter,
        data_record: DataRecord,
        optimizer_state: OptimizerState,
        rank_local: RankLocalTensors,
    ) -> None:
        self._engine = engine
        self._state = engine.run.state
        self._hooks = engine.hooks
        self._start_events = start_events
        self._scores = scores
        self._checkpointer = checkpointer
        self._reporter = reporter
        self._data_record = data_record
        self._optimizer_state = optimizer_state
        self._rank_local = rank_local

    def open(self) -> None:
        """Start the epoch's training, or go on with it."""
        self._add_to_run()
        self._scores.drop_partial_epoch()
        self._start_events.open_epoch()
        self._optimizer_state.follow_changes(self._engine.run.config.lr)
        self._engine.buffers.find()
        self._hooks.tell("epoch_opened")
        self._state.enter_epoch()

    def prepare_end(self) -> None:
        """A continued run may start after the epoch's training. Its evaluation needs the start events' flags too."""
        self._add_to_run()
        if not self._start_events.has_opened_epoch:
            self._start_events.open_epoch()

    def _add_to_run(self) -> None:
        """Refuse data that has changed. Otherwise this launch now adds to the run, so its logs are opened."""
        if self._data_record.check(self._state):
            self._checkpointer.forget_best()
        self._reporter.open_logs(self._checkpointer.store)

    def close_training(self, means: dict[str, Any]) -> None:
        self._hooks.tell("training_ended")
        self._state.train_means = serialization.copied(results.as_numbers(means))
        self._state.phase = Phase.TRAINED
        self._hooks.fire("on_train_epoch_end")

    def advance_schedules(self) -> None:
        self._reporter.epoch_trained()
        self._rank_local.take_from_main()
        self._engine.optimization.advance_after_epoch()
        self._state.phase = Phase.EVALUATING

    def close(self) -> None:
        self._state.phase = Phase.DONE
        try:
            self._hooks.fire("after_epoch")
        finally:  # an error saves the run too
            self._optimizer_state.follow_changes(self._engine.run.config.lr)
            self._state.next_epoch()
