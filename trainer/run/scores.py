"""From evaluations and training means to the history, the best model and the schedules that follow the target."""

from typing import Any

from trainer.context import RunContext
from trainer.core.state import Phase
from trainer.optim.optimization import Optimization
from trainer.run.checkpointer import Checkpointer
from trainer.run.evaluations import EvaluationRunner
from trainer.run.reporter import Reporter
from trainer.scoring.target import Target


class Scores:
    """Judges the model by the target: within an epoch, at its end, or where the run ends within one.

    A run that trains on after such an end takes it out of the history again, and equals an unbroken one. That may be in
    a later launch, so what to put back is saved with the run, as `state.before_closing`.
    """

    def __init__(
        self,
        run: RunContext,
        target: Target,
        evaluations: EvaluationRunner,
        optimization: Optimization,
        checkpointer: Checkpointer,
        reporter: Reporter,
    ) -> None:
        self._trainer = run.trainer
        self._state = run.state
        self._processes = run.processes
        self._target = target
        self._evaluations = evaluations
        self._optimization = optimization
        self._checkpointer = checkpointer
        self._reporter = reporter

    def score_within_epoch(self, has_more_batches: bool) -> bool:
        """Returns whether it has evaluated. After the last batch it does not, if the epoch brings an evaluation."""
        state, evaluations = self._state, self._evaluations
        is_wanted = has_more_batches or not evaluations.ends_epoch
        means = evaluations.run() if is_wanted and evaluations.has_data else None
        state.evaluation_due = False
        if means is not None and evaluations.is_on:
            state.eval_means = means
            state.evaluated_at = state.steps_done
            self._record(self._target.value(means, evaluations.must_give_target))
        return means is not None

    def score_epoch(self) -> None:
        state, evaluations = self._state, self._evaluations
        self._checkpointer.gather()
        is_scored = evaluations.ends_epoch or not evaluations.is_on
        means = evaluations.run() if evaluations.ends_epoch else state.eval_means
        self._trainer()._run_due_test()
        is_required = evaluations.ends_epoch and evaluations.must_give_target
        value = self._target.value(means if evaluations.is_on else state.train_means, is_required)
        state.history.append({"epoch": state.epoch, "train": state.train_means, "eval": means})
        state.phase = Phase.RECORDED
        if is_scored:
            self._record(value)

    def _record(self, value: float | None) -> None:
        """Give the target's value to all who go by it."""
        self._state.count_evaluation(value)
        self._optimization.feed_plateaus(value)
        self._trainer()._save_model_if_best(value, for_good=True)

    # Part of an epoch

    def score_partial_epoch(self, at_limit: bool) -> None:
        """A run that is `at_limit` has ended by design, so it is evaluated and may give the best model."""
        before = self._records()
        train_means, eval_means = self._reporter.epoch_means(), self._state.eval_means
        value = None
        if at_limit:
            if self._evaluations.is_scheduled and self._state.evaluated_at != self._state.steps_done:
                eval_means = self._evaluations.run_extra(record=True)
            is_required = self._evaluations.is_on and self._evaluations.must_give_target
            value = self._target.value(eval_means if self._evaluations.is_on else train_means, is_required)
        self._enter(before, train_means, eval_means, value)

    def score_without_training(self) -> None:
        """For `skip_train_epoch`."""
        self.drop_partial_epoch()
        before, eval_means = self._records(), self._state.eval_means
        if self._evaluations.has_data:
            eval_means = self._evaluations.run_extra(record=not self._state.has_begun)
        self._trainer()._run_due_test()
        self._enter(before, {}, eval_means, None)

    def _records(self) -> dict[str, Any]:
        return {"best": self._checkpointer.store.best, "last_record": self._reporter.metric_files.state_dict()}

    def _enter(
        self, before: dict[str, Any], train_means: dict[str, Any], eval_means: dict[str, Any], value: float | None
    ) -> None:
        state = self._state
        state.history.append({"epoch": state.epoch, "train": train_means, "eval": eval_means, "partial": True})
        state.before_closing = before
        self._trainer()._save_model_if_best(value, for_good=False)

    def drop_partial_epoch(self) -> None:
        state, store = self._state, self._checkpointer.store
        if (before := state.before_closing) is None:
            return
        state.before_closing = None
        state.history.pop()
        self._reporter.metric_files.load_state_dict(before["last_record"])
        if store.best != before["best"]:
            store.best = before["best"]
            self._processes.on_main(store.point_at_best)
