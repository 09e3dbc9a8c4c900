"""`Trainer`: the loop of `BaseTrainer`, with the methods and attributes that Coqui's scripts know."""

import functools
from collections.abc import Callable
from typing import Any

from trainer.base import BaseTrainer
from trainer.build import optimizers
from trainer.coqui import callbacks
from trainer.coqui.adapters import Coqui04Adapter, adapter_for
from trainer.coqui.assignments import Assignments
from trainer.coqui.checkpoints import COQUI_RUNS
from trainer.coqui.foreign_methods import refuse_foreign_methods
from trainer.coqui.manual_steps import ManualSteps, StepResult
from trainer.coqui.means import Means, means_in
from trainer.coqui.overrides import ScriptOverrides, replaceable
from trainer.coqui.process import import_rich, raise_limit_of_open_files
from trainer.core.activity import Activity
from trainer.core.forwarding import Computed, Forwarded
from trainer.core.one_or_many import OneOrMany
from trainer.engine.adapter import NOT_GIVEN
from trainer.logging import BaseDashboardLogger


class _Front:
    """The front's own parts, under one name."""

    adapter: Coqui04Adapter
    script: ScriptOverrides
    means: Means
    manual_steps: ManualSteps
    assignments: Assignments | None = None  # once the trainer is built


class Trainer(BaseTrainer):
    """Trains a model: `Trainer(args, config, model=...).fit()`. Subclass it to override any part of a step.

    Its arguments, its loop and its override points are those of `BaseTrainer`. It adds what models and scripts for
    Coqui's trainer expect. A script's own version of a method below is called where Coqui's loop would call it.
    """

    _foreign_runs = COQUI_RUNS

    keep_avg_train = Computed(lambda self: self._coqui.means.train())
    keep_avg_eval = Computed(lambda self: self._coqui.means.evaluation())
    best_loss = Computed(lambda self: self._coqui.means.best_loss(self.best))
    use_amp_scaler = Computed(lambda self: self.scaler is not None)
    use_cuda = Computed(lambda self: self.device.type == "cuda")
    num_gpus = Computed(lambda self: self._parts.run.processes.world_size if self.device.type == "cuda" else 0)
    lr_scheduler = Computed(lambda self: self.scheduler[0] if len(self.scheduler) == 1 else self.scheduler or None)
    model_logger = Forwarded[BaseDashboardLogger]("_parts.reporter.dashboards.for_models")

    @functools.cached_property
    def _coqui(self) -> _Front:
        return _Front()

    def __setattr__(self, name: str, value: Any) -> None:
        """Once the trainer is built, an assignment to one of its parts takes effect, or the script is told."""
        if (assignments := self._coqui.assignments) is None:
            super().__setattr__(name, value)
        else:
            assignments.check(name, value)
            super().__setattr__(name, value)
            assignments.apply(name, value)

    # Building

    def _make_model_adapter(self) -> Coqui04Adapter:
        import_rich()
        raise_limit_of_open_files()
        self._coqui.script = ScriptOverrides(self._parts)
        self._coqui.adapter = adapter_for(self._parts.model, self._parts.run, self.training_assets)
        callbacks.listen_to_logs(self._parts.hooks, self._coqui.adapter, self._parts.run)
        return self._coqui.adapter

    def _make_part(self, method: str, default: Callable[[], Any], **known: Any) -> Any:
        return self._coqui.script.ask(method, default, **known)

    def _attach_front(self) -> None:
        front, parts = self._coqui, self._parts
        front.means = Means(parts.run, parts.reporter, parts.evaluations)
        front.manual_steps = ManualSteps(parts, front.means)
        front.script.check_all()
        parts.readers.formats_batches |= front.script.own("format_batch") is not None
        front.assignments = Assignments(parts, front.script, front.means, front.manual_steps)
        for hook in (front.means, front.manual_steps, front.assignments):
            parts.hooks.attach(hook, first=True)

    # The loop

    def fit(self) -> None:
        """Train to the end of the run, from wherever it stands. With `skip_train_epoch`, only evaluate and test."""
        parts = self._parts
        self._coqui.manual_steps.start_over()
        if not self.skip_train_epoch:
            return super().fit()
        with parts.session.call("fit", closes_run=True):
            if not parts.start_events.is_run_open:
                parts.session.open_run()
            parts.scores.score_without_training()
            parts.session.announce_end(was_over=False)

    def train_epoch(self) -> dict[str, Any]:
        """Train on what is left of the current epoch, and return its means. It ends the last one, if nobody has."""
        manual_steps = self._coqui.manual_steps
        manual_steps.drop_open_update()
        if manual_steps.awaits_end:
            self.end_epoch()
        means = super().train_epoch()
        manual_steps.awaits_end = not self.state.has_training_left
        return means

    def end_epoch(self) -> dict[str, Any]:
        """Advance the schedules, evaluate, extend the history and save the best model. Returns the history's entry."""
        self._coqui.manual_steps.close_epoch()
        return super().end_epoch()

    def prepare_input_batch(self, input_batch: Any) -> Any:
        """Format the raw `input_batch` and move it to the device, unless the script's `format_batch` does."""
        if own := self._coqui.script.own("format_batch"):
            return own(input_batch)
        return super().prepare_input_batch(input_batch)

    def _open_run_once(self) -> None:
        parts = self._parts
        if not (parts.start_events.is_run_open or parts.run.has_old_maths) and parts.datasets.train.exists:
            self._coqui.script.refuse_idle_ones()
            refuse_foreign_methods(parts)
        super()._open_run_once()

    def _evaluates_by_itself(self) -> bool:
        return self._coqui.script.own("eval_epoch") is not None

    def _measure_due_evaluation(self) -> dict[str, float]:
        return self._coqui.script.evaluate(super()._measure_due_evaluation)

    def _run_due_test(self) -> None:
        parts, script = self._parts, self._coqui.script
        has_test = self._coqui.adapter.can_test() or script.own("test_run")
        if has_test and self.state.epoch >= self.config.test_delay_epochs:
            with parts.run.clock.doing(Activity.EVALUATING), parts.evaluator.measuring():
                parts.control.signals_in_user_code.wait_for(script.test, self._call_models_test)

    def _call_models_test(self) -> None:
        if self._coqui.adapter.can_test() and (draw := self._coqui.adapter.test()):
            self._parts.reporter.let_model_draw(draw)

    def _write_due_checkpoint(self) -> None:
        if not self._coqui.script.save_checkpoint():
            super()._write_due_checkpoint()

    def _save_model_if_best(self, value: float | None, for_good: bool) -> None:
        if not self._coqui.script.save_best_model(value, for_good):
            super()._save_model_if_best(value, for_good)

    # The methods of Coqui's trainer. Where the loop calls a script's own, `super()` does the work that is due.

    @replaceable
    def train_step(self, batch: Any, batch_n_steps: int, step: int, loader_start_time: float = 0.0) -> StepResult:
        """Train on one batch, with its events, schedule, records and checkpoints.

        Args:
            batch: A raw batch.
            batch_n_steps: The batches in the epoch.
            step: This one's number, from 0.
            loader_start_time: Accepted for Coqui's scripts. The trainer times the loading itself.
        """
        return self._coqui.manual_steps.step(batch, batch_n_steps, step)

    @replaceable
    def eval_epoch(self) -> None:
        """Evaluate, and leave the means in `keep_avg_eval`."""
        self._due_or_by_hand("eval_epoch", self._parts.evaluations.run_by_hand)

    @replaceable
    def test_run(self) -> None:
        """Call the model's `test_run` and `test_log`."""
        self._due_or_by_hand("test_run", self._test_by_hand)

    @replaceable
    def save_checkpoint(self) -> str | None:
        """Write a checkpoint, and return its path once it is complete. Every process must call it.

        From a hook, the event first goes to the hooks that come later. Inside an update or evaluation, or from a hook
        on several processes, it is put off to the next boundary and None is returned.
        """
        due = self._coqui.script.due("save_checkpoint")
        path: str | None = due() if due else super().save_checkpoint()
        return path

    @replaceable
    def save_best_model(self) -> None:
        """Save the model if its last result is the best so far."""
        self._due_or_by_hand("save_best_model", self._save_best_by_hand)

    def _due_or_by_hand(self, name: str, by_hand: Callable[[], None]) -> None:
        if due := self._coqui.script.due(name):
            due()
        else:
            with self._parts.launch.messages.attached(), self._parts.evaluator.with_whoever_is_here(name):
                by_hand()

    def _test_by_hand(self) -> None:
        with self._parts.evaluator.measuring():
            self._call_models_test()

    def _save_best_by_hand(self) -> None:
        """By the last evaluation, or without one by the training means."""
        parts, means = self._parts, self._coqui.means
        if parts.checkpointer.is_distributed and parts.hooks.is_on_main_only:
            raise RuntimeError("Every process must call save_best_model, and this code runs on the main one only.")
        if parts.control.is_in_step:  # a best model's file can be continued from, so it waits for the update's end
            if parts.evaluations.has_data:
                parts.control.request_evaluation()
            return
        shown = means.evaluation() if parts.evaluations.has_data else means.train()
        if shown is None or not shown.avg_values:
            raise ValueError("There is no result yet by which to judge the model. Call eval_epoch first.")
        parts.hooks.finish_events()
        parts.rewinder.settle()
        parts.checkpointer.save_if_best(parts.target.value(means_in(shown.avg_values)))
        parts.checkpointer.announce(wait=True, insist=True)

    @replaceable
    def format_batch(self, batch: Any) -> Any:
        """The raw `batch`, formatted by the model and on the device."""
        return super().prepare_input_batch(batch)

    @replaceable
    def get_criterion(self, *old: Any) -> Any:
        """New criteria, as the model gives them. `old` takes what Coqui's older versions passed."""
        own = self._coqui.adapter.ask("get_criterion")
        return OneOrMany.of(None if own is NOT_GIVEN else own)

    @replaceable
    def get_optimizer(self, *old: Any) -> Any:
        """New optimizers, as the model or the config gives them. `old` is as for `get_criterion`."""
        return optimizers.default_optimizers(self._parts)

    @replaceable
    def get_scheduler(self, *old: Any) -> Any:
        """New schedulers, as the model or the config gives them. `old` is as for `get_criterion`."""
        due = self._coqui.script.due("get_scheduler")
        return due() if due else optimizers.as_schedulers(self._parts, optimizers.default_schedules(self._parts))

    def get_train_dataloader(
        self, samples: Any = None, *old: Any, verbose: bool = True, training_assets: Any = None
    ) -> Any:
        """The model's training loader.

        Args:
            samples: What the model's `get_data_loader` is given.
            *old: Coqui's trainer 0.3 put the assets first, and the samples after them.
            verbose: Passed on to the model.
            training_assets: Accepted for that version's scripts. The model gets those of the constructor.
        """
        return self._coqui.adapter.data_loader(self.config, old[0] if old else samples, False, verbose)

    def get_eval_dataloader(
        self, samples: Any = None, *old: Any, verbose: bool = True, training_assets: Any = None
    ) -> Any:
        """The model's evaluation loader. `samples`, `old`, `verbose` and `training_assets` are as for training."""
        return self._coqui.adapter.data_loader(self.config, old[0] if old else samples, True, verbose)
