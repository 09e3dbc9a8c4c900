"""Evaluations and the model's own test, with their events and reports."""

import contextlib
import functools
from collections.abc import Callable

from trainer.config import TrainerConfig, quick_view
from trainer.core.signals import NO_SIGNALS
from trainer.core.state import RunState, StepContext, crossed
from trainer.data.loaders import LoaderSlot
from trainer.data.source import Source
from trainer.engine import results
from trainer.engine.evaluation import Evaluator
from trainer.engine.protocols import ModelAdapter
from trainer.hooks.dispatcher import Dispatcher
from trainer.run.activity import Activity
from trainer.run.checkpointer import Checkpointer
from trainer.run.control import Control
from trainer.run.reporter import Reporter
from trainer.scoring.averages import Averages

_EVENTS_IN_EVALUATION = ("before_valid", "after_valid", "before_step", "after_loss", "after_step")


class Validation:
    """Runs evaluations on behalf of the loop or the user. It only measures: the caller decides what a result means."""

    def __init__(
        self,
        config: TrainerConfig,
        data: LoaderSlot,
        evaluator: Evaluator,
        adapter: ModelAdapter,
        hooks: Dispatcher,
        control: Control,
        checkpointer: Checkpointer,
        reporter: Reporter,
        state: RunState,
        context: StepContext,
    ) -> None:
        self._config = quick_view(config)
        self._data = data
        self._evaluator = evaluator
        self._adapter = adapter
        self._hooks = hooks
        self._control = control
        self._checkpointer = checkpointer
        self._reporter = reporter
        self._state = state
        self._context = context

    @property
    def has_data(self) -> bool:
        return self._data.exists

    @property
    def is_on(self) -> bool:
        return self._config.run_eval and self._data.exists

    def is_due(self, steps_before: int) -> bool:
        return crossed(self._config.run_eval_steps, steps_before, self._state.steps_done) and self.is_on

    def run(self, record: bool = True) -> dict[str, float]:
        """An evaluation that is part of the run. A signal or an error in it finds the run ready to be saved."""
        self._checkpointer.gather()
        self._data.refresh(self._control.signals_in_user_code)
        measured: list[dict[str, float]] = []
        try:
            with self._reporter.clock.doing(Activity.EVALUATING):
                self._reporter.evaluation_started()
                return self.measure(self._data.source, measured.append)
        finally:  # also if a hook has raised on seeing the result, as one that prunes a sweep's trial does
            for means in measured:
                self._reporter.evaluated(results.as_numbers(means), record)

    def run_extra(self, record: bool) -> dict[str, float]:
        """An evaluation that an unbroken run would not have had, and that hooks must not remember."""
        is_heard = self._hooks.listens(*_EVENTS_IN_EVALUATION)
        with self._hooks.per_rank.undone() if is_heard else contextlib.nullcontext():
            return self.run(record)

    def measure(self, source: Source, report: Callable[[dict[str, float]], None] | None = None) -> dict[str, float]:
        """`report` makes it part of the run, and is given the means before any hook."""
        scheduled = report is not None
        source.signals = self._control.signals if scheduled else NO_SIGNALS

        def after_batch(step: int, averages: Averages) -> None:
            self._reporter.evaluation_step(step, averages)
            if scheduled:
                self._control.check_signals()

        context = self._context
        announce = context.training  # not from within an evaluation, or a hook that evaluates would call itself
        with self._evaluator.measuring():
            if announce:
                self._hooks.fire("before_valid")
            means = self._evaluator.evaluate(source, after_batch)
            if scheduled and (outputs := context.result.get("outputs")) is not None:
                self._reporter.let_model_draw(functools.partial(self._adapter.log_evaluation, context.batch, outputs))
            context.result = means
            if report is not None:
                report(means)
            if announce:
                self._hooks.fire("after_valid")
        return results.as_numbers(means)

    def test(self) -> None:
        if self._adapter.can_test() and self._state.epoch >= self._config.test_delay_epochs:
            with self._reporter.clock.doing(Activity.EVALUATING), self._evaluator.measuring():
                if draw := self._control.signals_in_user_code.wait_for(self._adapter.test):
                    self._reporter.let_model_draw(draw)
