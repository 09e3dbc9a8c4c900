"""The loop and its override points. The constructor is in `assembly.py`, evaluation in `measuring.py`."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Iterator
from typing import Any

import torch

from trainer.core import rng, serialization, storage
from trainer.core.state import Phase, crossed
from trainer.core.weights import train_mode_after
from trainer.data.loaders import dataset_loader
from trainer.data.source import Source
from trainer.data.window import Window, next_window
from trainer.engine import results
from trainer.engine.update import Overrides
from trainer.errors import NonFiniteError
from trainer.exporting import Exporting
from trainer.logging.files import read_csv
from trainer.measuring import Measuring
from trainer.optim import schedules
from trainer.run.reporter import describe_run
from trainer.tuning.methods import Tuning

__all__ = ["Trainer"]

log = logging.getLogger("trainer")

_STEP_OVERRIDES = (
    *("prepare_input_batch", "training_step", "evaluation_step", "optimization_step"),
    *("forward", "backward", "batch_weight", "split_batch"),
)


class Trainer(Measuring, Tuning, Exporting):
    """Trains a model: `Trainer(args, config, model=...).fit()`. Subclass it to override any part of a step."""

    _has_begun = False  # `before_fit` has fired
    _logs_are_ready = False
    _awaits_end_epoch = False
    _cut_short = False
    _epoch_was_started = False  # by this launch

    # Running

    def fit(self) -> None:
        """Train to the end of the run, from wherever it stands."""
        self._has_begun = self._awaits_end_epoch = False
        with self._running(whole_run=True):
            self._begin()
            if self.args.skip_train_epoch:
                self._close_epoch_early(evaluate=True, save=False)
            else:
                while not self._is_over():
                    self.train_epoch()
                    if self.state.phase == Phase.TRAINING:
                        break
                    self.end_epoch()
                self._finish()
            self._reporter.summarise(self.best, self._saver.best_path, self.last_checkpoint)
            self._hooks.fire("after_fit")

    def train(self) -> None:
        """Another name for `fit`."""
        self.fit()

    def train_epoch(self) -> dict[str, Any]:
        """Train on what is left of the current epoch, and return its means. `end_epoch` comes next."""
        state = self.state
        with self._running():
            if self._awaits_end_epoch:
                self.end_epoch()
            self._begin()
            if state.phase in (Phase.NEW, Phase.TRAINING):
                if (state.phase == Phase.NEW or state.before_closing) and self._has_reached_limit():
                    return {}
                self._start_epoch()
                means = self.inner_training_loop(state.epoch)
                self._supervisor.half_changed = False
                if self._cut_short:
                    return means
                self._hooks.fire("on_train_epoch_end")
                state.train_means, state.phase = serialization.copied(results.as_numbers(means)), Phase.TRAINED
            self._awaits_end_epoch = True
            return state.train_means

    def inner_training_loop(self, epoch_num: int) -> dict[str, Any]:
        """Run the epoch's updates, and return the means of their scalars."""
        source = self._train_data.source
        source.start(epoch_num)
        self._reporter.steps_per_epoch = source.length()
        stop = self._at_boundary(source, self.state.steps_done)  # a continued run may still owe an evaluation
        while not stop:
            steps_before = self.state.steps_done
            if not self._train_update(source):
                break
            stop = self._at_boundary(source, steps_before)
        self._cut_short = stop and self._has_more(source)
        if not stop and not self.state.batch_idx:
            raise ValueError(
                f"The training data gave no batch in epoch {epoch_num + 1}. A generator can be read only once: pass "
                "something that can be iterated again. With drop_last, there must be one full batch."
            )
        return self._reporter.epoch_means()

    def _train_update(self, source: Source) -> bool:
        """Take a window of batches and train on it. False at the end of the data."""
        state, reporter, supervisor = self.state, self._reporter, self._supervisor
        began = time.perf_counter()
        window = self._next_window(source)
        fetched = time.perf_counter()
        reporter.seconds["waiting for data"] += fetched - began
        if window is None:
            return False

        steps_before, steps_after = state.steps_done, state.steps_done + window.steps
        reporter.before_update(steps_before, steps_after)
        supervisor.half_changed = True
        outcome = self._updater.run(window)

        source.commit()
        state.steps_done = steps_after
        state.samples_seen += window.samples
        state.updates_done += outcome.applied
        state.skipped_in_epoch += outcome.skipped
        state.split_in_epoch += outcome.split
        state.evaluation_due = crossed(self.config.run_eval_steps, steps_before, steps_after) and self._evaluates
        reporter.averages.add(outcome.terms)
        reporter.seconds["computing"] += time.perf_counter() - fetched
        reporter.after_update()
        if outcome.applied:
            self._hooks.fire("after_update")
        supervisor.half_changed = False
        try:
            if window.has_events(window.steps - 1):
                self._hooks.fire("after_step")
        finally:
            state.batch_idx += 1
        if window.busiest is not None:
            self._updater.catch_up_with(window.busiest)
        return True

    def _next_window(self, source: Source) -> Window | None:
        # If loading fails, the checkpoint must be from before the random augmentation of the batches that did load.
        mark = rng.RngSnapshot(rng.CPU) if source.uses_training_rng else None
        try:
            steps, padding_batch = self._steps_per_update, self._updater.needs_padding
            return next_window(source, steps, self._bench.overrides.batch_weight, self._processes, padding_batch)
        except BaseException:
            self._supervisor.half_changed = not source.can_retake
            if mark is not None:
                mark.restore()
            raise

    def _at_boundary(self, source: Source, steps_before: int) -> bool:
        """Between updates: evaluate, save and answer signals. Returns whether to stop."""
        state, config = self.state, self.config
        settled = steps_before != state.steps_done and not self._updater.guard.anyone_may_have_requests
        save = not settled and self._supervisor.agree()
        ended = False
        if state.evaluation_due:
            # The end of the epoch brings an evaluation of its own.
            means = self._run_evaluation() if self._has_more(source) else None
            state.evaluation_due = False
            if means is not None:
                state.eval_means = means
                self._judge(self.target.value(means))
                ended = self._hooks.ends_run()
                save = self._supervisor.agree() or save
        elif steps_before == state.steps_done:
            ended = self._hooks.ends_run()
        if self._updater.guard.has_failing_streak:
            self._stop_if_hopeless()
        if save or (crossed(config.save_step, steps_before, state.steps_done) and config.save_checkpoints):
            self._save()
        return ended or self._supervisor.stopping or state.updates_done >= (config.max_updates or math.inf)

    def end_epoch(self) -> dict[str, Any]:
        """Advance the schedules, evaluate, extend the history and save the best model. Returns the history's entry."""
        state = self.state
        with self._running():
            self._awaits_end_epoch = False
            if state.phase == Phase.TRAINING:
                self._finish()
            if state.phase in (Phase.NEW, Phase.TRAINING):
                return state.history[-1] if state.history else {}
            self._begin()
            self._prepare_logs()
            if not self._epoch_was_started:
                self._fire_epoch_start()  # the evaluation needs their flags too
            if state.phase == Phase.TRAINED:
                self._reporter.epoch_trained(state.train_means)
                self._reporter.averages.reset("whole")
                self._processes.broadcast_tensors(self._evaluator.unshared_tensors())
                self._optimization.advance_after_epoch()
                state.phase = Phase.EVALUATING
            if state.phase == Phase.EVALUATING:
                self._saver.gather()
                means = self._run_evaluation() if self._evaluates else {}
                self._run_test()
                value = self.target.value(means if self._evaluates else state.train_means)
                state.history.append({"epoch": state.epoch, "train": state.train_means, "eval": means})
                state.phase = Phase.RECORDED
                self._judge(value)
            state.phase = Phase.DONE
            self._hooks.fire("after_epoch")
            state.next_epoch()
            if self._supervisor.agree() or (state.epoch == self.config.epochs and self.config.save_checkpoints):
                self._save(wait=state.epoch == self.config.epochs)
            return state.history[-1]

    def request_stop(self) -> None:
        """Stop after the current update, with a checkpoint. The run can be continued."""
        self._supervisor.stop_requested = True

    # The start and the end of a run and of an epoch

    @contextlib.contextmanager
    def _running(self, whole_run: bool = False) -> Iterator[None]:
        if self._supervisor.running:
            yield
            return

        def clean_up() -> None:
            if self.state.phase == Phase.DONE:  # `after_epoch` raised
                self.state.next_epoch()
            if whole_run or self._cut_short:
                self._supervisor.stop_requested = self._supervisor.stopping = False
            if not whole_run:
                self._flush_logs()
                return
            self._has_begun = False
            self._saver.paused_rng = self._saver.paused_rng or rng.capture(self.device)
            self._current.batch = None
            self._train_data.close()
            self._eval_data.close()
            self._saver.keeper.writer.release()
            self._dashboards.finish()
            self._folder.send_logs()

        try:
            with self._messages.attached(), self._supervisor.supervising(clean_up):
                yield
        finally:
            if whole_run:
                self._release_folder()

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun, continued = True, self.state.has_begun
        if not self.args.skip_train_epoch and not self._train_data.exists:
            raise ValueError("There is no training data. Pass train_dataset, train_loader or train_samples.")
        if self.is_main:
            self.print_info()
        with self._saver.undone(continued and self._hooks.listens("before_fit")):
            self._hooks.fire("before_fit")
        self._hooks.load_waiting_states()
        self._hooks.check_states()
        self._saver.watch_weights()
        if self._saver.paused_rng is not None:
            rng.restore(self._saver.paused_rng, self.device)
            self._saver.paused_rng = None
        if self.args.start_with_eval and self._eval_data.exists and not self.args.skip_train_epoch:
            if not continued:
                self._prepare_logs()
            with self._hook_states_kept():
                self._run_evaluation(record=not continued)

    def _prepare_logs(self) -> None:
        """Once it is certain that this launch adds to the run: drop what was logged after its checkpoint."""
        if self._logs_are_ready:
            return
        self._logs_are_ready = True
        if self._continues_in_place:
            self._processes.on_main(lambda: self._saver.keeper.set_aside_later(self.state.steps_done, self._log_files))
        self._dashboards.rewind(self.state.steps_done)
        self._dashboards.add_config(self.config)

    def _start_epoch(self) -> None:
        state = self.state
        self._prepare_logs()
        self._reopen_epoch()
        self._cut_short = False
        self._saver.provenance.record(state.epoch)
        self._fire_epoch_start()
        self._reporter.epoch_started(self.output_path)
        self._saver.optimizer_state.follow_rate(self.config.lr)
        self._updater.buffers.find()
        for schedule in self._optimization.schedules:
            if schedule.unit != "evaluation" and (length := self._run_length(schedule.unit)) is not None:
                if not state.has_begun:
                    schedules.warn_of_long_warm_up(schedule, length)
                schedule.stretch(length, self._run_length(schedule.unit, left=True) or 0)
        if state.phase == Phase.NEW:
            state.steps_before_epoch, state.phase = state.steps_done, Phase.TRAINING
        state.batch_idx = state.steps_done - state.steps_before_epoch  # a checkpoint from `after_step` is one behind

    def _fire_epoch_start(self) -> None:
        """The events fire again in a continued epoch, for the flags they set. The checkpoint has their other effects.

        They see the step count that they saw the first time: Tacotron picks the epoch's batch size by it.
        """
        state, hooks, steps_done = self.state, self._hooks, self.state.steps_done
        continued, self._epoch_was_started = state.phase != Phase.NEW, True
        with self._saver.undone(continued and hooks.listens("before_epoch", "on_train_epoch_start")):
            state.steps_done = state.steps_before_epoch if continued else steps_done
            try:
                with train_mode_after(self._modules):
                    hooks.fire("before_epoch")
                    self._train_data.refresh()
                hooks.fire("on_train_epoch_start")
            finally:
                state.steps_done = steps_done if continued else state.steps_done

    def _has_more(self, source: Source) -> bool:
        return self._processes.any(not source.exhausted())

    def _has_reached_limit(self) -> bool:
        limit = self.config.max_updates
        return (limit is not None and self.state.updates_done >= limit) or self._hooks.ends_run()

    def _is_over(self) -> bool:
        state = self.state
        if state.phase not in (Phase.NEW, Phase.TRAINING):
            return False
        if self._supervisor.agree():
            self._save()
        owes_nothing = state.phase == Phase.NEW or state.before_closing is not None
        return (
            self._supervisor.stopping
            or state.epoch >= self.config.epochs
            or (owes_nothing and self._has_reached_limit())
        )

    def _finish(self) -> None:
        if self.state.phase == Phase.TRAINING and self.state.before_closing is None:
            self._close_epoch_early(evaluate=self._has_reached_limit(), save=True)
        if self.config.save_checkpoints and self._saver.has_unsaved_progress:
            self._save(wait=True)
        with self._reporter.timing("saving"):
            self._saver.announce(wait=True, insist=True)

    def _close_epoch_early(self, evaluate: bool, save: bool) -> None:
        """Enter part of an epoch in the history. A run that trains on undoes this, and equals an unbroken one."""
        state = self.state
        self._reopen_epoch()
        before = {"best": self.best, "last_record": self._reporter.journal.last}
        train_means, eval_means = self._reporter.epoch_means() if save else {}, state.eval_means
        if evaluate and self._eval_data.exists and (not save or (self._evaluates and not self._hooks.ends_run())):
            with self._hook_states_kept():
                eval_means = self._run_evaluation(record=save or not state.has_begun)
        if not save:
            self._run_test()
        value = self.target.value(eval_means if self._evaluates else train_means) if evaluate and save else None
        state.history.append({"epoch": state.epoch, "train": train_means, "eval": eval_means, "partial": True})
        state.before_closing = before
        self._saver.save_if_best(value, for_good=False)

    def _reopen_epoch(self) -> None:
        state, keeper = self.state, self._saver.keeper
        if state.before_closing is not None:
            before, state.before_closing = state.before_closing, None
            state.history.pop()
            self._reporter.journal.rewind(before["last_record"])
            if keeper.best != before["best"]:
                keeper.best = before["best"]
                self._processes.on_main(keeper.point_at_best)

    def _stop_if_hopeless(self) -> None:
        try:
            self._updater.guard.raise_if_diverged(self.state.steps_done)
        except NonFiniteError:
            self._saver.gather()  # so that the main process can save on the way out
            raise

    # Saving

    def save_checkpoint(self) -> str | None:
        """Write a checkpoint, and return its path once it is complete. Every process must call it.

        Inside an update, or from a hook on several processes, it is put off to the next boundary and None is returned.
        """
        if self._supervisor.is_midway or (self.is_distributed and (self._hooks.depth or self._hooks.alone)):
            self._supervisor.save_requested = True
            return None
        with self._messages.attached():
            self._save(wait=True)
        return self.last_checkpoint

    def _save(self, wait: bool = False) -> None:
        with self._reporter.timing("saving"):
            self._saver.save(wait)

    def restore_best(self) -> None:
        """Load the best model's weights into `model`."""
        self._saver.restore_best()

    def load_csv_logs(self, logs_dir: str | os.PathLike[str] | None = None) -> dict[str, list[Any]]:
        """The run's records as a list per column, with None where a step has no such value."""
        return read_csv(storage.join(logs_dir or self._folder.local, self.trainer_csv_log_file))

    # Override points

    def prepare_input_batch(self, input_batch: Any) -> Any:
        """Format a raw batch and move it to the device."""
        return self._defaults.prepare(input_batch)

    def forward(self, input_batch: Any) -> Any:
        """Call the model on a prepared batch."""
        return self._defaults.forward(input_batch)

    def compute_loss(self, model_outputs: Any, labels: Any, **kwargs: Any) -> Any:
        """The batch's mean loss. `labels` is the batch's "labels", or a pair's second item."""
        return self._defaults.loss(model_outputs, labels)

    def training_step(self, input_batch: Any) -> dict[str, Any]:
        """Compute the loss for `self.optimizer_idx`, and call `self.backward` on it."""
        if self._step.owns_update and not self._owns_update:
            raise TypeError("An override of training_step replaces the model's optimize, so it cannot call super().")
        self._current.result = result = self._step.train(input_batch)
        if not self._owns_update and result.get("loss") is not None:
            self._updater.backward_is_last = "training_step" not in self._bench.overrides.replaced
            self.backward(result["loss"])
        return result

    def backward(self, loss: torch.Tensor) -> None:
        """Weight the loss by the batch's share of the update, scale it if need be, and propagate it."""
        self._updater.backward(loss)

    def optimization_step(self) -> None:
        """Clip, step and clear the gradients of `self.optimizer_idx`. They are complete, unscaled and finite."""
        if not self._updater.active:  # an inner loop written from scratch: we know no position within its epoch
            self._supervisor.half_changed = self._supervisor.running
            if self.is_distributed and not self.total_steps_done:
                log.warning("A loop of your own over train_loader is not sharded. Give it a DistributedSampler.")
        self._updater.step_optimizer()

    def evaluation_step(self, input_batch: Any) -> dict[str, Any]:
        """The loss, other scalars, and the `logits` and `labels` for the metrics."""
        if self._step.evaluate is None:
            raise ValueError("The model defines optimize and no eval_step, so it cannot be evaluated.")
        return self._step.evaluate(input_batch)

    def batch_weight(self, batch: Any) -> float:
        """The number of items that a raw batch's mean loss covers."""
        return self._defaults.weigh(batch)

    def split_batch(self, batch: Any, parts: int) -> list[Any]:
        """Cut a raw batch into pieces, after memory has run out."""
        return self._defaults.split(batch, parts)

    def create_train_dataloader(self, dataset: Any) -> Any:
        config = self.config
        sizes = {"batch_size": config.batch_size, "workers": config.num_loader_workers}
        return dataset_loader(dataset, self.data_collator, **sizes, shuffle=config.shuffle, drop_last=config.drop_last)

    def create_eval_dataloader(self, dataset: Any) -> Any:
        config = self.config
        collator = self.data_collator or getattr(
            dataset, "data_collator", getattr(self.train_dataset, "data_collator", None)
        )
        return dataset_loader(
            dataset, collator, batch_size=config.eval_batch_size, workers=config.num_eval_loader_workers
        )

    def log(self, logs: dict[str, Any], step: int) -> None:
        """Write a record to the metric files and the dashboards. Called on the main process."""
        self._reporter.write(logs, step)

    def print_info(self) -> None:
        """Print the start-up summary."""
        own_step = "training_step" in self._bench.overrides.replaced
        facts = {
            "Run": self._folder.path,
            "Step": "the trainer's training_step" if own_step else self._step.source,
            "Data": self._train_data.describe() + (f"; {self._eval_data.describe()}" if self._evaluates else ""),
            "Best by": f"{self.target.mode} {'eval' if self._evaluates else 'train'} {self.target.name}",
        }
        log.info("%s", describe_run(self._bench, facts, self._steps_per_update))

    def _overrides(self) -> Overrides:
        names = (*_STEP_OVERRIDES, "compute_loss")
        replaced = {name for name in names if getattr(type(self), name) is not getattr(Trainer, name)}
        return Overrides(**{name: getattr(self, name) for name in _STEP_OVERRIDES}, replaced=replaced)
