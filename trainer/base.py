"""The trainer: its constructor, the loop, the override points and the other public methods, in that order."""

import abc
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import nn

from trainer import build
from trainer.config import TrainerArgs, TrainerConfig
from trainer.core import storage, transfer
from trainer.core.activity import Activity
from trainer.core.events import EVENTS_FILE, STARTS_FILE
from trainer.core.forwarding import Computed, Forwarded
from trainer.core.one_or_many import OneOrMany
from trainer.core.state import Phase, RunState
from trainer.core.weights import unwrap
from trainer.data.batch import Basis, Batch
from trainer.data.loaders import dataset_loader
from trainer.data.source import Feed
from trainer.engine import results
from trainer.engine.adapter import ModelAdapter
from trainer.engine.cutting import CannotCutError
from trainer.engine.prediction import Predictor
from trainer.engine.steps import default_loss_refused
from trainer.engine.update import Update
from trainer.export import curves
from trainer.export.exporter import ExportRequest
from trainer.export.folder import Names
from trainer.export.requests import dataset_in_use, file_names, preprocessor_in_use
from trainer.hooks import BaseHook
from trainer.installation import check_installation
from trainer.logging import ConsoleLogger
from trainer.logging.dashboards import RUN_IDS
from trainer.logging.files import CSV_FILE, JSONL_FILE, read_csv, read_rows
from trainer.logging.images import picture_of
from trainer.logging.messages import LOG_FILE, log
from trainer.model import TrainerModel
from trainer.optim.schedules import public_schedulers
from trainer.parts import Parts
from trainer.run.control import Decision
from trainer.run.datasets import GivenData
from trainer.run.launch import ForeignRuns, Launch
from trainer.run.length import Limit
from trainer.run.unused_flags import Job, explaining_keywords
from trainer.summary import summarise_job
from trainer.tasks import Mean, Task, count_input_ids
from trainer.tuning import batch_size, learning_rate, profile
from trainer.tuning.learning_rate import RangeTest

T = TypeVar("T")
_NO_DEFAULT: Any = object()


class BaseTrainer(abc.ABC):
    """The loop, and the methods that a subclass overrides. Subclass `Trainer`, which adds Coqui's conventions to it.

    It owns the order of things. The work is done by its parts, and each piece of state belongs to one of them.
    Between two updates, and only there, that state is whole and can be saved.

    Args:
        args: How this launch starts: continuing, accumulation, a dry run. None gives the defaults.
        config: What the run does. A path to a JSON or YAML file, or a mapping, is read by `TrainerConfig.load`.
        output_path: The folder or URL in which run folders are made, in place of `config.output_path`.
        model: Any `torch.nn.Module`. It is moved to the device and trained in place.
        train_dataset: A map-style dataset, a list, or any iterable of samples.
        eval_dataset: The same for evaluation, or a dict of them by name.
        data_collator: Makes a batch from a list of samples. The default is `dataset.data_collator`, else torch's,
            which pads tokenized rows if there is a `preprocessor`.
        train_loader: In place of a dataset: a `DataLoader`, or any iterable of batches.
        eval_loader: The same for evaluation, or a dict of them by name.
        train_samples: In place of a dataset: what the model's `get_data_loader` is given.
        eval_samples: The same for evaluation.
        task: The loss and its metrics, such as `Classifier()`.
        train_step: In place of a task: a function of the batch and the trainer, which returns a dict with `loss`.
        eval_step: The same for evaluation. The default is the training step.
        predict_step: A function of the batch and the trainer, whose results `predict` joins in place of `forward`'s.
        evaluate_fn: A function of the trainer, which returns a dict of numbers or None. It is part of each evaluation.
        stateful: Further objects with `state_dict`, by name, to save with the run. Modules go to the device.
        criterion: A loss of the outputs and the labels, which wins over the model's own.
        metrics: A list of names such as `"f1"`, or a dict of functions of the predictions and the labels, or of objects
            with `update`, `compute` and `reset`.
        optimizer: An optimizer, a list or dict of them, a name, or a function that is given the placed model.
        lr_scheduler: A scheduler, one for each optimizer, or a name.
        hooks: Objects that are told of the loop's events, and whose state is saved.
        callbacks: Functions of the trainer, by the name of their event.
        dashboard_logger: A dashboard, a list of them, or their names, in place of `config.dashboard_logger`.
        c_logger: A `ConsoleLogger` that prints the run's lines.
        preprocessor: A tokenizer or processor, to export with the model.
        accelerator: An `accelerate.Accelerator` of your own, whose device and settings are used.
        parse_command_line_args: Whether flags such as `--config.lr` are read from `sys.argv`.
        gpu: The index of the GPU for a single process, unless `args.gpu` is set.
        training_assets: What a model for Coqui's trainer 0.3 is given as its `assets`.
        test_samples: Kept as `trainer.test_samples`, for a model's `test_run`.

    Attributes:
        model: The bare module, whatever wraps it.
        device: Where this process computes.
        output_path: The run folder.
        state: The counters: `epoch`, `batch_idx`, `updates_done`, `samples_seen` and `tokens_seen`.
        total_steps_done: This process's batches so far, over all launches.
        epochs_done: The whole epochs so far.
        planned_epochs: The epochs that `epochs` and `train_for` allow.
        steps_per_epoch: None until it is known.
        history: A dict for each epoch, with `epoch`, `train` and `eval`.
        last_checkpoint: The path of the newest complete checkpoint, or None.
        batch: The current raw batch. A `before_step` hook may replace it.
        result: The current step's dict, or an evaluation's means.
        training: False in an evaluation.
        is_padding: The batch is borrowed, at weight 0, so that every process runs the step.
        is_throwaway: This is a check, a replay or a dry run. A hook should then publish and send nothing.
        optimizer: A list. A list of one also stands in for its item, as do `scheduler` and `criterion`.
        scaler: The `GradScaler` of fp16, or None.
        is_main: Whether this is process 0.
        is_distributed: Whether there are several processes.
        dashboard_logger: Takes figures, audio and text for the dashboards.
        default_optimizer: The name that is used where the config has none. A subclass may set it.
        default_lr_scheduler: The same for the schedule.
    """

    default_optimizer: str = "adam"
    default_lr_scheduler: str | None = None

    # The names of files in the run folder and in an export
    trainer_csv_log_file = CSV_FILE
    trainer_subfolder = Names.subfolder
    trainer_config_file = Names.config
    dataset_config_file = Names.dataset_config
    optimizer_file = Names.optimizer
    lr_scheduler_file = Names.lr_scheduler
    trainer_state_file = Names.state

    # What hooks and overrides read
    batch = Forwarded[Any]("_parts.run.step.batch", writable=True)
    result = Forwarded[dict[str, Any]]("_parts.run.step.result", writable=True)
    training = Forwarded[bool]("_parts.run.step.training", writable=True)
    is_padding = Forwarded[bool]("_parts.run.step.is_padding")
    is_throwaway = Forwarded[bool]("_parts.launch.is_throwaway")
    is_main = Forwarded[bool]("_parts.launch.processes.is_main")
    is_distributed = Forwarded[bool]("_parts.launch.processes.is_distributed")
    total_steps_done = Forwarded[int]("state.steps_done", writable=True)
    epochs_done = Forwarded[int]("state.epoch", writable=True)
    history = Forwarded[list[dict[str, Any]]]("state.history")
    grad_accum_steps = Forwarded[int]("args.grad_accum_steps", writable=True)
    train_loader = Forwarded[Any]("_parts.datasets.train.loader", writable=True)
    eval_loader = Forwarded[Any]("_parts.datasets.eval.loader", writable=True)
    optimizer = Forwarded[OneOrMany]("_parts.optimizers", remedy="Pass optimizer= to the constructor.")
    scaler = Forwarded[torch.amp.GradScaler | None]("_parts.optimization.scaler", remedy="Set use_grad_scaler.")
    planned_epochs = Forwarded[int]("_parts.length.planned_epochs")
    steps_per_epoch = Forwarded[int | None]("_parts.durations.steps_per_epoch")
    last_checkpoint = Forwarded[str | None]("_parts.checkpointer.last_checkpoint")
    c_logger = Forwarded[ConsoleLogger]("_parts.reporter.console", writable=True)
    dashboard_logger = Forwarded[Any]("_parts.reporter.dashboards.public")
    state = Computed[RunState](lambda self: self._parts.settled_state())
    criterion = Computed[Any](lambda self: self._parts.criteria)
    task = Computed[Any](lambda self: self._parts.task)
    target = Computed[Any](lambda self: self._parts.target)
    skip_train_epoch = Computed[bool](lambda self: self.args.skip_train_epoch)
    start_with_eval = Computed[bool](lambda self: self.args.start_with_eval)

    @explaining_keywords
    def __init__(
        self,
        args: TrainerArgs | None = None,
        config: TrainerConfig | None = None,
        output_path: str | os.PathLike[str] | None = None,
        *,
        model: nn.Module,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        data_collator: Callable[[list[Any]], Any] | None = None,
        train_loader: Iterable[Any] | None = None,
        eval_loader: Iterable[Any] | None = None,
        train_samples: Any = None,
        eval_samples: Any = None,
        task: Task | None = None,
        train_step: Callable[[Any, Any], Any] | None = None,
        eval_step: Callable[[Any, Any], Any] | None = None,
        predict_step: Callable[[Any, Any], Any] | None = None,
        evaluate_fn: Callable[[Any], Mapping[str, Any] | None] | None = None,
        stateful: Mapping[str, Any] | None = None,
        criterion: Any = None,
        metrics: Any = None,
        optimizer: Any = None,
        lr_scheduler: Any = None,
        hooks: Iterable[BaseHook] = (),
        callbacks: Mapping[str, Any] | None = None,
        dashboard_logger: Any = None,
        c_logger: Any = None,
        preprocessor: Any = None,
        accelerator: Any = None,
        parse_command_line_args: bool = True,
        gpu: int | None = None,
        training_assets: dict[str, Any] | None = None,
        test_samples: Any = None,
    ) -> None:
        check_installation()
        given = build.Given(
            model=model,
            train=GivenData(train_dataset, train_loader, train_samples),
            evaluation=GivenData(eval_dataset, eval_loader, eval_samples),
            task=task,
            train_step=train_step,
            eval_step=eval_step,
            predict_step=predict_step,
            evaluate_fn=evaluate_fn,
            stateful=stateful,
            criterion=criterion,
            metrics=metrics,
            optimizer=optimizer,
            lr_scheduler=lr_scheduler,
            hooks=hooks,
            callbacks=callbacks,
            dashboards=dashboard_logger,
            console=c_logger,
        )
        build.check_arguments(given)
        self._parts = parts = Parts()
        parts.model = unwrap(model)
        may_take_mps = not isinstance(parts.model, TrainerModel)  # Coqui's models are known to fail on it
        launch = Launch(args, config, parse_command_line_args, gpu, accelerator, self._foreign_runs, may_take_mps)
        parts.launch = launch
        self.args = launch.args
        self.config = launch.config
        self.device = launch.device
        self.model: Any = parts.model
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        self.train_samples = train_samples
        self.eval_samples = eval_samples
        self.test_samples = test_samples
        self.data_collator = data_collator
        self.preprocessor = preprocessor
        self.training_assets = training_assets or {}

        log_files = [LOG_FILE, JSONL_FILE, self.trainer_csv_log_file, RUN_IDS, EVENTS_FILE, STARTS_FILE]
        with launch.starting(output_path, log_files):
            build.make_context(parts, self)
            with parts.generators.in_use():
                parts.adapter = self._make_model_adapter()
                job = build.make_job(parts, given)
                build.make_run(parts, given, job)
                self.output_path: Any = launch.open_folder().public_path
                self._attach_front()
                launch.check_flags(Job(parts.optimization, train_loader, eval_loader, job.unread))
                build.restore(parts, job.meta_model)

    # The loop

    def fit(self) -> None:
        """Train to the end of the run, from wherever it stands."""
        parts = self._parts
        parts.finished.refuse_another_job(parts.control)
        with parts.session.call("fit", closes_run=True):
            self._open_run_once()
            while not self._is_run_over():
                self.train_epoch()
                self.end_epoch()

    def train_epoch(self) -> dict[str, Any]:
        """Train on what is left of the current epoch, and return its means. `end_epoch` comes next."""
        parts, state = self._parts, self.state
        with parts.session.call("train_epoch"):
            if not self._is_run_at_limit():
                self._open_run_once()
            while state.has_training_left:
                if self._is_run_at_limit():
                    return {}
                parts.epochs.open()  # before_epoch
                means = {} if self.skip_train_epoch else self.inner_training_loop(state.epoch)
                parts.control.is_whole = True
                if parts.rewinder.load_if_agreed():
                    continue
                if parts.control.was_cut_short:
                    return means
                parts.epochs.close_training(means)
            return state.train_means

    def inner_training_loop(self, epoch_num: int) -> dict[str, Any]:
        """Run the updates of epoch `epoch_num`, from 0, and return the means of their scalars."""
        parts = self._parts
        source = parts.feeder.start(epoch_num)
        decision = self._at_safe_point(source)  # a continued run may owe an evaluation
        while not decision.leave and (window := parts.feeder.next_window(source)):
            self._run_update(parts.engine.update(window), window)
            decision = self._at_safe_point(source)
        parts.control.was_cut_short = decision.leave and self._has_more_batches(source)
        return parts.reporter.epoch_means()

    def end_epoch(self) -> dict[str, Any]:
        """Advance the schedules, evaluate, extend the history and save the best model. Returns the history's entry."""
        parts, state = self._parts, self.state
        with parts.session.call("end_epoch"):
            if state.has_training_left:  # the run has been stopped within the epoch
                parts.session.record_partial_epoch()
                return state.history[-1] if state.history else {}
            self._open_run_once()
            parts.epochs.prepare_end()
            if state.phase == Phase.TRAINED:  # a continued run enters at its own phase
                parts.epochs.advance_schedules()
            if state.phase == Phase.EVALUATING:
                parts.scores.score_epoch()
            parts.epochs.close()  # after_epoch
            entry = state.history[-1]
            if parts.control.wants_save_after_epoch():
                parts.checkpointer.save()
            parts.rewinder.load_if_agreed()
            return entry

    def _run_update(self, update: Update, batches: Iterable[Batch]) -> None:
        """Train on the `batches`, which complete the update. Saves wait for it, and an error in it saves nothing."""
        parts, window = self._parts, update.window
        parts.control.is_whole = False
        parts.hooks.tell("window_taken", window)
        try:
            with parts.run.clock.doing(Activity.COMPUTING), update:
                for batch in batches:
                    # before_step, prepare_input_batch, training_step; after the last batch, optimization_step
                    update.add(batch)
        except CannotCutError:
            parts.feeder.give_back(window)  # so that the run is saved on the way out
            raise
        if update.awaits_verdict:  # a device is still at work on it, so the next window is loaded first
            parts.late_read.put_off(window, lambda: self._end_update(update))
        else:
            self._end_update(update)

    def _end_update(self, update: Update) -> None:
        parts, state, window = self._parts, self._parts.run.state, update.window
        if update.awaits_verdict:
            update.conclude()
        window.source.commit()
        result = update.result
        state.count_step()
        state.count_update(window.samples, window.total_tokens, result.applied, result.skipped, result.split)
        parts.hooks.tell("window_done", window, result)
        if result.applied:
            parts.hooks.fire("after_update")
        parts.control.is_whole = True
        try:
            parts.hooks.fire("after_step")
        finally:  # an error saves the run too
            state.leave_step()
            parts.run.step.is_padding = False
            parts.optimizer_state.follow_changes(self.config.lr)

    def _at_safe_point(self, source: Feed) -> Decision:
        """Between two updates: the processes agree, and the run evaluates or saves."""
        parts = self._parts
        if parts.late_read.pending:  # which it is only if nothing is due
            return Decision(evaluate=False, save=False, leave=False)
        decision = parts.control.decide()
        if decision.evaluate and parts.scores.score_within_epoch(self._has_more_batches(source)):
            parts.optimizer_state.follow_changes(self.config.lr)
            decision |= parts.control.decide()  # the evaluation's hooks may have asked for more
        parts.hooks.tell("at_safe_point", decision)
        if decision.save:
            parts.checkpointer.save()
        return decision

    def _open_run_once(self) -> None:
        """Print the summary and fire `before_fit`. The call that finds the run over closes it, with `after_fit`."""
        parts = self._parts
        if parts.start_events.is_run_open:
            return
        if not parts.datasets.train.exists:
            raise ValueError("There is no training data. Pass train_dataset, train_loader or train_samples.")
        is_new = not self.state.has_begun
        parts.session.open_run()
        if self.start_with_eval and parts.evaluations.has_data:
            if is_new:
                parts.reporter.open_logs(parts.checkpointer.store)
            parts.evaluations.run_extra(record=is_new)

    def _is_run_over(self) -> bool:
        self._parts.control.settle_requests()
        self._parts.rewinder.load_if_agreed()
        return self._parts.control.is_over()

    def _is_run_at_limit(self) -> bool:
        return self.state.has_training_left and self.state.is_recorded and self._parts.control.has_reached_limit()

    def _has_more_batches(self, source: Feed) -> bool:
        return self._parts.run.processes.any(not source.exhausted())

    # Override points. Every process calls them, unless one says otherwise.

    def prepare_input_batch(self, input_batch: Any) -> Any:
        """Format the raw `input_batch` and move it to the device. It runs before each step, outside autocast."""
        model = self._parts.adapter
        if model.format_on_cpu:
            input_batch = model.format_on_cpu(input_batch)
        input_batch = transfer.to_device(input_batch, self.device)
        return model.format_on_device(input_batch) if model.format_on_device else input_batch

    def training_step(self, input_batch: Any) -> dict[str, Any]:
        """Train on the prepared `input_batch`, under autocast. Returns a dict with `loss` and any scalars to report.

        An override need only return that dict: unless it has called `self.backward`, the loop does. `super()` has
        called it already. With several optimizers, a step that reads `self.optimizer_idx` runs for each in turn.
        """
        step = self._parts.step
        result = step.train(input_batch)  # the job's or the model's own step, or else `_forward_and_loss`
        self._parts.run.step.result = result
        if result.get("loss") is not None and not step.is_manual:  # a model's `optimize` has done that itself
            self.backward(result["loss"])
        return result

    def _forward_and_loss(self, input_batch: Any) -> dict[str, Any]:
        """The step of a job that has none of its own. It gives `loss`, `logits`, `labels` and `outputs`."""
        parts = self._parts
        labels = parts.labels.for_loss(input_batch)  # first, in case `forward` takes them out of the batch
        others = parts.entries_for_loss(input_batch) if parts.entries_for_loss else {}
        outputs = self.forward(input_batch)
        loss = self.compute_loss(outputs, labels, **others)
        return results.of_forward(loss, outputs, labels)

    def forward(self, input_batch: Any) -> Any:
        """Call the model on the prepared `input_batch`: in training, in evaluation and in `predict`."""
        args, kwargs = self._parts.inputs.of(input_batch)
        if (plan := self._parts.skipper.plan) is not None and plan.batch is input_batch:
            return plan.run()  # the same call, without the work on padding
        return self._parts.model_call(*args, **kwargs)

    def compute_loss(self, model_outputs: Any, labels: Any, **kwargs: Any) -> Any:
        """The batch's mean loss, in training and in evaluation.

        Args:
            model_outputs: What `forward` returned.
            labels: The batch's "labels", or a pair's second item.
            **kwargs: The batch's other entries.
        """
        losses = self._parts.losses
        if (replaced := self._parts.step.replaces) and self.training and not self.state.updates_done:
            raise default_loss_refused(replaced)
        if self._parts.task is not None:
            return losses.of_task(model_outputs, labels)
        if not losses.criterion_wins and (loss := losses.of_model(model_outputs, labels, kwargs)) is not None:
            return loss
        return losses.of_criterion(model_outputs, labels)

    def backward(self, loss: torch.Tensor | Mean) -> None:
        """Weight `loss` by the batch's share of the update, scale it for fp16, and propagate it."""
        step = self._parts.run.step
        if step.training:
            update = step.update or self._parts.engine.update_on_demand()  # in an inner loop of your own there is none
            update.backward(loss)  # after_loss, the backward pass, after_backward
        else:  # a step that serves evaluation too
            step.result["loss"] = loss

    def optimization_step(self) -> None:
        """Step `self.optimizer_idx` and clear its gradients, once for each applied update and optimizer.

        The gradients are complete, unscaled, finite and clipped. The schedule advances afterwards.
        """
        parts, update, index = self._parts, self._parts.run.step.update, self._parts.run.step.optimizer_idx
        if update is None or not update.has_begun:  # the trainer's inner loop is not running
            return self._step_in_own_inner_loop()
        if "optimization_step" in parts.run.overridden:  # which may have raised the gradients
            parts.optimization.clip_again(index)
        parts.optimization.each[index].step()
        parts.optimization.zero(index)

    def evaluation_step(self, input_batch: Any) -> dict[str, Any]:
        """The loss of the prepared `input_batch`, other scalars, and `logits` and `labels` for the metrics.

        It runs in eval mode, without gradients.
        """
        # This is the job's or the model's `eval_step`, else its training step, else `_forward_and_loss`.
        if (evaluate := self._parts.step.evaluate) is None:
            raise ValueError("The model defines optimize and no eval_step, so it cannot be evaluated.")
        return evaluate(input_batch)

    def batch_weight(self, batch: Any) -> float:
        """The number of items that the raw `batch`'s mean loss covers. It is asked before the update's first step.

        What an override returns is final. By default the labels or samples are counted, and the loss may tell better.
        """
        for of_model_or_task in self._parts.own_methods["batch_weight"]:
            if (weight := of_model_or_task(batch)) is not None:
                return cast(float, weight)
        counter, labels = self._parts.counter, self._parts.losses.count_labels(batch)
        # An override that returns this very number has stated nothing, so the loss may still correct it.
        counter.default_weight = (counter.count(batch), Basis.GUESSED) if labels is None else (labels, Basis.COUNTED)
        return counter.default_weight[0]

    def split_batch(self, batch: Any, parts: int) -> list[Any]:
        """Cut the raw `batch` into as many pieces as `parts`, after memory has run out. A collator makes each anew."""
        if of_model_or_task := self._parts.own_methods["split_batch"]:
            return list(of_model_or_task[0](batch, parts))
        return self._parts.counter.split(batch, parts)

    def count_tokens(self, batch: Any) -> int | None:
        """The tokens in the raw `batch`: the items of `input_ids` that `attention_mask` does not hide."""
        for of_model_or_task in self._parts.own_methods["count_tokens"]:
            if (tokens := of_model_or_task(batch)) is not None:
                return cast(int, tokens)
        return None if type(batch) is list else count_input_ids(batch)

    def create_train_dataloader(self, dataset: Any) -> Any:
        """A loader for the training `dataset`, from the settings."""
        config = self.config
        sizes: dict[str, Any] = {"batch_size": config.batch_size, "workers": config.num_loader_workers}
        order = {"shuffle": config.shuffle, "drop_last": config.drop_last}
        return dataset_loader(dataset, self.data_collator, build.default_collator(self._parts), **sizes, **order)

    def create_eval_dataloader(self, dataset: Any) -> Any:
        """A loader for an evaluation `dataset`, from the settings."""
        training_collator = getattr(self.train_dataset, "data_collator", None)
        collator = self.data_collator or getattr(dataset, "data_collator", training_collator)
        size, workers = self.config.eval_batch_size, self.config.num_eval_loader_workers
        return dataset_loader(dataset, collator, build.default_collator(self._parts), batch_size=size, workers=workers)

    def log(self, logs: dict[str, Any], step: int) -> None:
        """Write `logs`, numbers and text by name, to the metric files and dashboards at `step`. Main process only."""
        self._parts.reporter.write(logs, step)

    def print_info(self) -> None:
        """Print the start-up summary, before `before_fit`. Main process only."""
        log.info("%s", "\n".join(f"{name + ':':<11}{text}" for name, text in summarise_job(self._parts).items()))

    def _step_in_own_inner_loop(self) -> None:
        """An `inner_training_loop` that was written from scratch: we know no position within its epoch."""
        parts, index = self._parts, self._parts.run.step.optimizer_idx
        parts.control.is_whole = not parts.control.is_running
        if self.is_distributed and not self.total_steps_done:
            log.warning("A loop of your own over train_loader is not sharded. Give it a DistributedSampler.")
        (parts.run.step.update or parts.engine.update_on_demand()).apply_on_demand(index)

    # Where Coqui's front comes in. The parts call these when the work is due.

    _foreign_runs: ClassVar[ForeignRuns]

    @abc.abstractmethod
    def _make_model_adapter(self) -> ModelAdapter: ...

    @abc.abstractmethod
    def _attach_front(self) -> None:
        """The parts are built, and no weights have been restored."""

    @abc.abstractmethod
    def _run_due_test(self) -> None:
        """The epoch has been evaluated."""

    def _make_part(self, method: str, default: Callable[[], Any], **known: Any) -> Any:
        """The criteria, optimizers or schedulers, by the name of the `method` that makes them."""
        return default()

    def _evaluates_by_itself(self) -> bool:
        """Whether an evaluation can do without the trainer's data."""
        return False

    def _measure_due_evaluation(self) -> dict[str, float]:
        return self._parts.evaluations.measure_own_data(scheduled=True)

    def _write_due_checkpoint(self) -> None:
        self._parts.checkpointer.write_checkpoint()

    def _save_model_if_best(self, value: float | None, for_good: bool) -> None:
        self._parts.checkpointer.save_if_best(value, for_good)

    # Steering and measuring

    def train(self) -> None:
        """Another name for `fit`."""
        self.fit()

    def request_stop(self) -> None:
        """Stop after the current update, with a checkpoint. The run can be continued."""
        self._parts.control.request_stop()

    def request_evaluation(self) -> None:
        """Evaluate after the current update, as part of the run: it is recorded, and may give the best model."""
        if not self._parts.evaluations.has_data:
            raise ValueError("There is no data to evaluate on. Pass eval_dataset, eval_loader or eval_samples.")
        self._parts.control.request_evaluation()

    def save_checkpoint(self) -> str | None:
        """Write a checkpoint, and return its path once it is complete. Every process must call it.

        From a hook, the event first goes to the hooks that come later. Inside an update or evaluation, or from a hook
        on several processes, it is put off to the next boundary and None is returned.
        """
        parts = self._parts
        if not parts.control.request_save():
            return parts.control.repeated_checkpoint
        parts.launch.open_log()
        with parts.launch.messages.attached():
            parts.rewinder.settle()
            return parts.checkpointer.save_now()

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Take the run back to its own checkpoint at `path`, from which it goes on exactly.

        While the run is training, it is put off to the next boundary. Otherwise every process must call it.
        """
        self._parts.rewinder.request(path)

    def restore_best(self) -> None:
        """Load the best model's weights into `model`."""
        self._parts.checkpointer.restore_best()

    def evaluate(self, eval_dataset: Any = None) -> dict[str, Any]:
        """Measure the model. It changes nothing: no history, best model, schedule or random state.

        Args:
            eval_dataset: A dataset, a loader or a dict of them. The default is the run's evaluation data.
        """
        parts = self._parts
        with parts.launch.messages.attached(), parts.evaluator.with_whoever_is_here("evaluate"):
            parts.datasets.eval.refresh()
            means = parts.evaluations.measure(
                None if eval_dataset is None else parts.datasets.sources_for(eval_dataset)
            )
            if not (parts.control.is_running or parts.hooks.is_firing):
                parts.control.save_if_requested()
            return means

    def predict(self, dataset: Any) -> Any:
        """The outputs of `forward` or `predict_step` for each sample of a `dataset` or loader, in order, on the CPU.

        What is random in it, such as dropout that stays on, is drawn anew at each call.
        """
        parts = self._parts
        generators = parts.generators.callers(parts.launch.processes.rank)
        with parts.launch.messages.attached(), parts.evaluator.with_whoever_is_here("predict"), generators:
            return Predictor(parts.engine, parts.evaluator).predict(parts.datasets.source_for(dataset, "predict"))

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """A block in which the model holds the weights that evaluation uses, such as those of an `EMAHook`.

        A checkpoint that is asked for meanwhile waits for the next boundary.
        """
        with self._parts.control.not_saving(is_repeat=False), self._parts.evaluator.averaged_weights():
            yield

    def log_images(self, name: str, images: Any) -> None:
        """Send `images` to every dashboard under `name`, at the current step. Several become one grid.

        They are a tensor or an array of `[H, W]`, `[C, H, W]` or `[N, C, H, W]`, or a list of those. Floats go from 0
        to 1, and are scaled into that if they do not. Off the main process and in a check, nothing is sent.
        """
        self._parts.reporter.dashboards.add_picture(name, picture_of(images), self.total_steps_done)

    # Tuning

    def fit_with_largest_batch_size(self, starting_batch_size: int = 2048) -> None:
        """Halve the batch size until real updates fit in memory, then train as a fresh run at that size would.

        Args:
            starting_batch_size: The first size to try.
        """
        self._parts.launch.processes.meet("fit_with_largest_batch_size")
        batch_size.find_batch_size(self._parts, starting_batch_size)
        self.fit()

    def find_lr(self, start_lr: float = 1e-7, end_lr: float = 10.0, num_updates: int = 100) -> RangeTest:
        """Raise the rate from update to update, and suggest one from the loss. The run is left untouched.

        Args:
            start_lr: The first update's rate.
            end_lr: The last one's, unless the loss blows up before.
            num_updates: The updates over which the rate rises, by equal factors.
        """
        self._parts.launch.processes.meet("find_lr")
        return learning_rate.find_lr(self._parts, start_lr, end_lr, num_updates)

    def profile_fit(self, torch_profiler: Any, epochs: int | None = None, small_run: int | None = None) -> Any:
        """Train under a profiler, stepping it after each batch, and return it.

        Args:
            torch_profiler: A `torch.profiler.profile`.
            epochs: How many to train, from where the run stands. It holds for this call only.
            small_run: Use only this many samples. It holds for this call only.
        """
        profile.profile(self._parts, self.fit, torch_profiler, epochs, small_run)
        return torch_profiler

    # Export

    def save(
        self,
        path: str | os.PathLike[str],
        config_filename: str | None = None,
        model_filename: str | None = None,
        model_config_filename: str | None = None,
        subfolder: str | None = None,
        dataset_config_file: str | None = None,
        optimizer_file: str | None = None,
        lr_scheduler_file: str | None = None,
    ) -> None:
        """Export the model, its config, the preprocessor and the training files to a folder or URL.

        The main process writes. With sharding, every process must call it.

        Args:
            path: The folder or URL.
            config_filename: Another name for the trainer's config.
            model_filename: Another name for the weights.
            model_config_filename: Another name for the model's config.
            subfolder: Another name for the folder of training files.
            dataset_config_file: Another name for the dataset's config.
            optimizer_file: Another name for the optimizers' state.
            lr_scheduler_file: Another name for the schedules' state.
        """
        names = file_names(
            self,
            config=config_filename,
            model=model_filename,
            model_config=model_config_filename,
            subfolder=subfolder,
            dataset_config=dataset_config_file,
            optimizer=optimizer_file,
            lr_scheduler=lr_scheduler_file,
        )
        if self._parts.launch.is_throwaway:  # it must not replace a real run's export
            path = self._parts.launch.open_folder().file("export")
        with self._parts.launch.messages.attached():
            build.make_exporter(self._parts).save(
                path, ExportRequest(names, preprocessor_in_use(self), dataset_in_use(self))
            )

    def push_to_hub(
        self,
        repo_id: str,
        *,
        push_model: bool = True,
        push_optimizer: bool = True,
        push_logs: bool = True,
        commit_message: str | None = None,
        private: bool | None = None,
        token: str | None = None,
        subfolder: str | None = None,
        config_filename: str | None = None,
        model_filename: str | None = None,
        model_config_filename: str | None = None,
        optimizer_filename: str | None = None,
        dataset_config_filename: str | None = None,
    ) -> str | None:
        """Send an export and a model card to the Hugging Face Hub in one commit, and return the commit's URL.

        The main process sends, and the others get None. With sharding, every process must call it and gets the URL.

        Args:
            repo_id: Such as `"user/model"`. It is made if need be.
            push_model: Whether to send the weights and the model's config.
            push_optimizer: Whether to send the optimizers' state.
            push_logs: Whether to send the metrics.
            commit_message: In place of the default one.
            private: A new repository is private unless this is false. True also refuses an existing public one.
            token: In place of `HF_TOKEN` or the stored login.
            subfolder: As for `save`.
            config_filename: As for `save`.
            model_filename: As for `save`.
            model_config_filename: As for `save`.
            optimizer_filename: As `optimizer_file` of `save`.
            dataset_config_filename: As `dataset_config_file` of `save`.
        """
        names = file_names(
            self,
            config=config_filename,
            model=model_filename,
            model_config=model_config_filename,
            subfolder=subfolder,
            dataset_config=dataset_config_filename,
            optimizer=optimizer_filename,
        )
        dataset = dataset_in_use(self)
        request = ExportRequest(names, preprocessor_in_use(self), dataset, push_model, push_optimizer, push_logs)
        with self._parts.launch.messages.attached():
            if self._parts.launch.is_throwaway:
                log.info("This is no real run, so nothing is pushed.")
                return None
            return build.make_exporter(self._parts).push(repo_id, request, commit_message, private, token)

    # More for hooks and overrides to read

    @property
    def optimizer_idx(self) -> int:
        """Which optimizer the current step or update is for."""
        step = self._parts.run.step
        if not self._parts.hooks.is_firing:
            step.has_read_optimizer_idx = True
        return step.optimizer_idx

    @optimizer_idx.setter
    def optimizer_idx(self, index: int) -> None:
        self._parts.run.step.optimizer_idx = index

    @property
    def scheduler(self) -> OneOrMany:
        """A list with an entry for each optimizer, which is None where that has no schedule."""
        return public_schedulers(self._parts.optimization.schedules, self._parts.optimizers)

    @scheduler.setter
    def scheduler(self, value: object) -> None:
        raise AttributeError("The trainer's scheduler cannot be replaced. Pass lr_scheduler= to the constructor.")

    @property
    def is_finished(self) -> bool:
        """Whether the run has done its `epochs`, or has ended by another limit or a hook. Every process must ask."""
        has_done_epochs = self.state.has_training_left and self.state.epoch >= self._parts.length.epochs
        return has_done_epochs or self._is_run_at_limit()

    @property
    def accelerator(self) -> Any:
        """The `accelerate.Accelerator` that was given, or one that is made on first use."""
        return self._parts.launch.accelerator()

    @property
    def learning_rates(self) -> list[float]:
        """The current rate of each optimizer's first group."""
        return self._parts.optimization.rates()

    @property
    def latest_values(self) -> dict[str, float]:
        """This process's scalars from the last update. With `on_nonfinite="off"`, from the last printed one."""
        return self._parts.reporter.latest_values(read_device=self._parts.engine.guard.is_on)

    @property
    def run_limit(self) -> Limit | None:
        """What will end the run, as `done`, `total` and `unit`. None if its epochs will."""
        return self._parts.length.limit()

    @property
    def best(self) -> dict[str, Any] | None:
        """The best result so far: its `name`, `mode`, `value`, `step`, `epoch` and `file`."""
        return self._parts.checkpointer.store.best

    def load_csv_logs(self, logs_dir: str | os.PathLike[str] | None = None) -> dict[str, list[Any]]:
        """The run's records as a list per column, with None where a step has no such value.

        Args:
            logs_dir: Another run's folder.
        """
        return read_csv(storage.join(logs_dir or self._parts.launch.open_folder().local, self.trainer_csv_log_file))

    def get_hook(self, cls: type[T], default: Any = _NO_DEFAULT) -> T:
        """The first hook of the class `cls`. Failing that, `default` if one is given, else a `KeyError`."""
        found = next((hook for hook in self._parts.hooks.hooks if isinstance(hook, cls)), default)
        if found is _NO_DEFAULT:
            raise KeyError(
                f"The trainer has no {cls.__name__}, only {[type(h).__name__ for h in self._parts.hooks.hooks]}."
            )
        return found

    def describe_hooks(self) -> str:
        """Who listens to each event, in the order in which they are called."""
        return self._parts.hooks.describe()

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        parts = self._parts
        summary = summarise_job(parts) | {"Trained": parts.reporter.progress()}
        records = read_rows(storage.join(parts.launch.open_folder().local, JSONL_FILE))
        return curves.as_html(summary, self.best, records, parts.events.read())
