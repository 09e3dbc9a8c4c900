"""Evaluations, with their events and reports."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trainer.core.activity import Activity
from trainer.core.signals import NO_SIGNALS
from trainer.data.loaders import LazyLoader
from trainer.data.source import Source
from trainer.engine import results
from trainer.engine.engine import Engine
from trainer.engine.evaluation import Evaluator
from trainer.hooks.loop import LoopHook
from trainer.huggingface.generation import Generation
from trainer.run.checkpointer import Checkpointer
from trainer.run.control import Control
from trainer.run.durations import Durations
from trainer.run.reporter import Reporter
from trainer.scoring.averages import Averages

BRIEF_BATCHES = 4
_EVENTS_IN_EVALUATION = ("before_valid", "after_valid", "before_step", "after_loss", "after_step")


@dataclasses.dataclass(eq=False)
class Latest:
    """The run's last evaluation in this launch, or the one that is under way."""

    running: Averages | None = None  # this process's
    means: dict[str, float] | None = None
    steps: int = 0


log = logging.getLogger("trainer")


class EvaluationRunner(LoopHook):
    """Runs evaluations on behalf of the loop or the user. It only measures: the caller decides what a result means."""

    def __init__(
        self,
        engine: Engine,
        evaluator: Evaluator,
        data: LazyLoader,
        control: Control,
        checkpointer: Checkpointer,
        reporter: Reporter,
        durations: Durations,
        generation: Generation | None,
        evaluate_fn: Callable[[Any], Any] | None,
    ) -> None:
        run = engine.run
        self._trainer = run.trainer
        self._config = run.config
        self._state = run.state
        self._context = run.step
        self._clock = run.clock
        self._may_lack_target = run.has_old_maths and not run.config.target_loss
        self._adapter = engine.adapter
        self._hooks = engine.hooks
        self._evaluator = evaluator
        self._data = data
        self._control = control
        self._checkpointer = checkpointer
        self._reporter = reporter
        self._durations = durations
        self._generation = generation
        self._evaluate_fn = evaluate_fn
        self.latest = Latest()
        self.steps_run = 0  # in this launch
        self.is_brief = False  # in a check or a dry run

    @property
    def has_data(self) -> bool:
        return self._gives_loss or self._evaluate_fn is not None

    @property
    def _gives_loss(self) -> bool:
        return self._data.exists or self._trainer()._evaluates_by_itself()

    @property
    def is_scheduled(self) -> bool:
        return bool(self._config.run_eval or self._config.evaluate_every) and self.has_data

    @property
    def is_on(self) -> bool:
        """Whether evaluations judge the model, and not the training means. `evaluate_fn` alone may only draw."""
        return self.is_scheduled and (self._gives_loss or bool(self._config.target_loss))

    @property
    def ends_epoch(self) -> bool:
        """Whether the current epoch ends with an evaluation."""
        is_due = self._config.run_eval or self._durations.is_due_after("evaluate_every", self._state.epoch + 1)
        return is_due and self.has_data

    @property
    def must_give_target(self) -> bool:
        """A model's first steps may have no loss, and a script's own `eval_epoch` may sit an evaluation out."""
        return self._state.updates_done > 0 and not (self._trainer()._evaluates_by_itself() or self._may_lack_target)

    def warn_if_never_run(self) -> None:
        history = self._state.history
        if self.is_on and not self._config.run_eval and history and not any(each["eval"] for each in history):
            log.warning(
                "The run has ended before evaluate_every=%r came due. It was never evaluated, and has no best model.",
                self._config.evaluate_every,
            )

    def run_opened(self) -> None:
        self._durations.warn_of_idle_ones(self.has_data)

    def run(self, record: bool = True) -> dict[str, float]:
        """An evaluation that is part of the run. A signal or an error in it finds the run ready to be saved."""
        self._checkpointer.gather()
        self._data.refresh(self._control.signals_in_user_code)
        with self._reported(record):
            self.latest.means = self._trainer()._measure_due_evaluation()
        return self.latest.means

    def run_by_hand(self) -> None:
        """Shown and recorded like the run's own, and without any other effect."""
        self._data.refresh()
        with self._reported(record=True):
            self.measure_own_data(scheduled=False)

    @contextlib.contextmanager
    def _reported(self, record: bool) -> Iterator[None]:
        """Also if a hook raises on seeing the result, as one that prunes a sweep's trial does."""
        self.latest = latest = Latest(running=Averages())
        try:
            with self._clock.doing(Activity.EVALUATING):
                self._reporter.evaluation_started()
                yield
        finally:
            self.latest, latest.running = latest, None
            if latest.means:
                self._reporter.evaluated(results.as_numbers(latest.means), record)

    def measure_own_data(self, scheduled: bool) -> dict[str, float]:
        latest = self.latest
        latest.means = results.without_arrays(self.measure(None, latest, scheduled))
        return latest.means

    def run_extra(self, record: bool) -> dict[str, float]:
        """An evaluation that an unbroken run would not have had, and that hooks must not remember."""
        is_heard = self._hooks.listens(*_EVENTS_IN_EVALUATION)
        with self._hooks.per_rank.undone() if is_heard else contextlib.nullcontext():
            return self.run(record)

    def measure(
        self, given: dict[str, Source] | None, latest: Latest | None = None, scheduled: bool = False
    ) -> dict[str, float]:
        """Measure the `given` sets whole, or else the run's own.

        `latest` follows its progress, and has the means before any hook. A `scheduled` one answers signals.
        """
        shown = latest or Latest()
        shown.running = averages = Averages()
        sources, most = given or {}, None
        if not given and (self._data.exists or self._evaluate_fn is None):
            sources, most = self._data.sources, self._config.max_eval_batches
        if not given and self.is_brief:
            most = min(most or BRIEF_BATCHES, BRIEF_BATCHES)
        for source in sources.values():
            source.signals = self._control.signals if scheduled else NO_SIGNALS

        def after_batch(step: int) -> None:
            shown.steps = step + 1
            self.steps_run += 1
            self._reporter.evaluation_step(step, averages)
            if scheduled:
                self._control.check_signals()

        context = self._context
        announce = context.training  # not from within an evaluation, or a hook that evaluates would call itself
        with self._evaluator.measuring():
            if announce:
                self._hooks.fire("before_valid")
            with self._reporter.evaluation_bar(self._evaluator.expected_steps(sources.values(), most)):
                means = self._evaluator.evaluate(sources, most, averages, after_batch) if sources else {}
            if latest and (outputs := context.result.get("outputs")) is not None:
                self._reporter.let_model_draw(functools.partial(self._adapter.log_evaluation, context.batch, outputs))
            if self._generation and (examples := self._generation.take_examples()) and latest:
                self._reporter.show_text("eval/generations", examples)
            if announce and self._evaluate_fn is not None and not given:
                means |= self._call_evaluate_fn(self._evaluate_fn, scheduled)
            context.result, shown.means = means, results.without_arrays(means)
            shown.running = None
            try:
                if announce:
                    self._hooks.fire("after_valid")
            finally:
                shown.means = results.without_arrays(means)
            return self._evaluator.agreed(results.as_numbers(means | context.result))

    def _call_evaluate_fn(self, function: Callable[[Any], Any], scheduled: bool) -> Mapping[str, Any]:
        signals = self._control.signals_in_user_code if scheduled else NO_SIGNALS
        numbers = signals.wait_for(function, self._trainer())
        if not isinstance(numbers, Mapping | None):
            raise TypeError(f"evaluate_fn must return a dict of numbers, or None, not {type(numbers).__name__}.")
        return {
            name: each.item() if getattr(each, "shape", None) == (1,) else each
            for name, each in (numbers or {}).items()
        }

    def expected_steps(self) -> int | None:
        """Of one of the run's evaluations."""
        sources = self._data.sources.values() if self._data.exists and self.is_on else ()
        return self._evaluator.expected_steps(sources, self._config.max_eval_batches)
