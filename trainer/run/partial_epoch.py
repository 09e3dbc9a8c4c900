"""A run that ends within an epoch."""

from typing import Any

from trainer.core.state import RunState
from trainer.parallel.processes import Processes
from trainer.run.checkpointer import Checkpointer
from trainer.run.reporter import Reporter
from trainer.run.validation import Validation
from trainer.scoring.target import Target


class PartialEpoch:
    """Enters part of an epoch in the history. A run that trains on takes it out again, and equals an unbroken one.

    That may be in a later launch, so what to put back is saved with the run, as `state.before_closing`.
    """

    def __init__(
        self,
        state: RunState,
        target: Target,
        validation: Validation,
        checkpointer: Checkpointer,
        reporter: Reporter,
        processes: Processes,
    ) -> None:
        self._state = state
        self._target = target
        self._validation = validation
        self._checkpointer = checkpointer
        self._reporter = reporter
        self._processes = processes

    def close(self, at_limit: bool) -> None:
        """A run that is `at_limit` has ended by design, so it is evaluated and may give the best model."""
        before = self._records()
        train_means, eval_means = self._reporter.epoch_means(), self._state.eval_means
        value = None
        if at_limit:
            if self._validation.is_on and self._state.evaluated_at != self._state.steps_done:
                eval_means = self._validation.run_extra(record=True)
            is_required = self._validation.is_on and self._validation.must_give_target
            value = self._target.value(eval_means if self._validation.is_on else train_means, is_required)
        self._enter(before, train_means, eval_means, value)

    def close_without_training(self) -> None:
        """For `skip_train_epoch`."""
        self.reopen()
        before, eval_means = self._records(), self._state.eval_means
        if self._validation.has_data:
            eval_means = self._validation.run_extra(record=not self._state.has_begun)
        self._validation.test()
        self._enter(before, {}, eval_means, None)

    def _records(self) -> dict[str, Any]:
        return {"best": self._checkpointer.store.best, "last_record": self._reporter.metric_files.state_dict()}

    def _enter(
        self, before: dict[str, Any], train_means: dict[str, Any], eval_means: dict[str, Any], value: float | None
    ) -> None:
        state = self._state
        state.history.append({"epoch": state.epoch, "train": train_means, "eval": eval_means, "partial": True})
        state.before_closing = before
        self._checkpointer.save_if_best(value, for_good=False)

    def reopen(self) -> None:
        state, store = self._state, self._checkpointer.store
        if (before := state.before_closing) is None:
            return
        state.before_closing = None
        state.history.pop()
        self._reporter.metric_files.load_state_dict(before["last_record"])
        if store.best != before["best"]:
            store.best = before["best"]
            self._processes.on_main(store.point_at_best)
