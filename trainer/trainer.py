"""The trainer: its constructor, the loop, the override points and the other public methods, in that order."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from trainer import attachments, build
from trainer.config import TrainerArgs, TrainerConfig
from trainer.coqui.by_hand import Loop, StepResult
from trainer.coqui.checkpoints import COQUI_RUNS
from trainer.coqui.overrides import replaceable
from trainer.core import rng, serialization, storage
from trainer.core.checksums import checksum_of_model
from trainer.core.events import EVENTS_FILE
from trainer.core.forwarding import Computed, Forwarded
from trainer.core.one_or_many import OneOrMany
from trainer.core.starts import STARTS_FILE
from trainer.core.state import Phase, RunState, StepContext
from trainer.core.weights import unwrap
from trainer.data.loaders import dataset_loader
from trainer.data.source import Feed, Source
from trainer.data.window import Window
from trainer.engine import results
from trainer.engine.attempt import UpdateResult
from trainer.engine.protocols import Overrides
from trainer.errors import DataError, NonFiniteError
from trainer.export import notebook
from trainer.export.exporter import ExportRequest
from trainer.export.folder import Names, preprocessor_of
from trainer.export.pretrained import can_save_pretrained
from trainer.hooks import BaseHook
from trainer.installation import check_installation
from trainer.logging import BaseDashboardLogger, ConsoleLogger
from trainer.logging.dashboards import RUN_IDS
from trainer.logging.files import CSV_FILE, JSONL_FILE, read_csv, read_rows
from trainer.logging.messages import LOG_FILE, log
from trainer.run.activity import Activity
from trainer.run.datasets import GivenData
from trainer.run.launch import Launch
from trainer.run.length import Limit
from trainer.run.session import EpochOutcome
from trainer.run.strays import explaining_keywords
from trainer.tasks import Task
from trainer.tuning.learning_rate import RangeTest

__all__ = ["Trainer"]

T = TypeVar("T")
_NO_DEFAULT: Any = object()


class Trainer:
    """Trains a model: `Trainer(args, config, model=...).fit()`. Subclass it to override any part of a step.

    It owns the order of things. The work is done by its parts, which `build.py` makes, and each piece of state
    belongs to one of them. Between two updates, and only there, that state is whole and can be saved.

    Args:
        args: How this launch starts: continuing, accumulation, a dry run. None gives the defaults.
        config: What the run does. A path to a JSON or YAML file, or a mapping, is read by `TrainerConfig.load`.
        output_path: The folder or URL in which run folders are made, in place of `config.output_path`.
        model: Any `torch.nn.Module`. It is moved to the device and trained in place.
        train_dataset: A map-style dataset, a list, or any iterable of samples.
        eval_dataset: The same for evaluation, or a dict of them by name.
        data_collator: Makes a batch from a list of samples. The default is `dataset.data_collator`, else torch's.
        train_loader: In place of a dataset: a `DataLoader`, or any iterable of batches.
        eval_loader: The same for evaluation, or a dict of them by name.
        train_samples: In place of a dataset: what the model's `get_data_loader` is given.
        eval_samples: The same for evaluation.
        task: The loss and its metrics, such as `Classifier()`.
        train_step: In place of a task: a function of the batch and the trainer, which returns a dict with `loss`.
        eval_step: The same for evaluation. The default is the training step.
        criterion: A loss of the outputs and the labels, which wins over the model's own.
        metrics: A list of names such as `"f1"`, or a dict of objects with `update`, `compute` and `reset`.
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
        optimizer_idx: Which optimizer the current step or update is for.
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
    batch = Forwarded[Any]("_step_context.batch", writable=True)
    result = Forwarded[dict[str, Any]]("_step_context.result", writable=True)
    training = Forwarded[bool]("_step_context.training", writable=True)
    is_padding = Forwarded[bool]("_step_context.is_padding")
    is_throwaway = Forwarded[bool]("_launch.is_throwaway")
    optimizer_idx = Forwarded[int]("_step_context.optimizer_idx", writable=True)
    total_steps_done = Forwarded[int]("state.steps_done", writable=True)
    epochs_done = Forwarded[int]("state.epoch", writable=True)
    history = Forwarded[list[dict[str, Any]]]("state.history")
    grad_accum_steps = Forwarded[int]("args.grad_accum_steps", writable=True)
    train_loader = Forwarded[Any]("_parts.datasets.train.loader", writable=True)
    eval_loader = Forwarded[Any]("_parts.datasets.eval.loader", writable=True)
    optimizer = Forwarded[OneOrMany]("_parts.optimizers", remedy="Pass optimizer= to the constructor.")
    scheduler = Forwarded[OneOrMany]("_parts.schedulers", remedy="Pass lr_scheduler= to the constructor.")
    scaler = Forwarded[torch.amp.GradScaler | None]("_parts.optimization.scaler", remedy="Set use_grad_scaler.")
    planned_epochs = Forwarded[int]("_parts.length.planned_epochs")
    is_main = Forwarded[bool]("_launch.processes.is_main")
    is_distributed = Forwarded[bool]("_launch.processes.is_distributed")
    last_checkpoint = Forwarded[str | None]("_parts.checkpointer.last_checkpoint")
    steps_per_epoch = Forwarded[int | None]("_parts.durations.steps_per_epoch")
    c_logger = Forwarded[ConsoleLogger]("_parts.reporter.console", writable=True)
    dashboard_logger = Forwarded[Any]("_parts.reporter.dashboards.public")
    model_logger = Forwarded[BaseDashboardLogger]("_parts.reporter.dashboards.for_models")

    target = Computed(lambda self: self._run_target)

    # What scripts for Coqui's and Hezar's trainers read
    keep_avg_train = Computed(lambda self: self._parts.means.train(self._parts.updater.pending_terms))
    keep_avg_eval = Computed(lambda self: self._parts.means.evaluation())
    best_loss = Computed(lambda self: self._parts.means.best_loss(self.best))
    use_amp_scaler = Computed(lambda self: self.scaler is not None)
    use_cuda = Computed(lambda self: self.device.type == "cuda")
    num_gpus = Computed(lambda self: self._launch.processes.world_size if self.device.type == "cuda" else 0)
    skip_train_epoch = Computed(lambda self: self.args.skip_train_epoch)
    start_with_eval = Computed(lambda self: self.args.start_with_eval)
    lr_scheduler = Computed(lambda self: self.scheduler[0] if len(self.scheduler) == 1 else self.scheduler or None)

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
        train_data = GivenData(train_dataset, train_loader, train_samples)
        eval_data = GivenData(eval_dataset, eval_loader, eval_samples)
        build.check_arguments(model, train_data, eval_data, task=task, train_step=train_step, criterion=criterion)
        self._launch = launch = Launch(args, config, parse_command_line_args, gpu, accelerator, COQUI_RUNS)
        self.args = launch.args
        self.config = launch.config
        self.device = launch.device
        self.model: Any = unwrap(model)
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.train_samples, self.eval_samples, self.test_samples = train_samples, eval_samples, test_samples
        self.data_collator = data_collator
        self.preprocessor = preprocessor
        self.training_assets = training_assets or {}
        self.state = RunState()
        self._step_context = StepContext()
        self._awaits_first_update = False  # of the current epoch
        self._parts = parts = build.Parts(self, launch, self.model, self.state, self._step_context)
        self._hooks = parts.hooks

        log_files = [LOG_FILE, JSONL_FILE, self.trainer_csv_log_file, RUN_IDS, EVENTS_FILE, STARTS_FILE]
        with launch.starting(output_path, log_files), parts.generators.in_use():
            parts.make_data(train_data, eval_data, self.training_assets, dashboard_logger)
            self.criterion = parts.make_criteria(criterion)
            parts.describe_job(task, train_loader)
            parts.make_strategy(optimizer)
            self.task = parts.make_task(task)
            parts.make_optimizers(optimizer, self.default_optimizer)
            self._run_target = parts.make_target(metrics)
            parts.make_schedules(lr_scheduler, self.default_lr_scheduler)
            parts.make_step(self._overrides(), model, train_step, eval_step)
            parts.make_hooks(hooks, callbacks)
            parts.make_reporter(dashboard_logger, c_logger, self.trainer_csv_log_file)
            parts.make_checkpointer()
            parts.make_loop()
            parts.make_coqui_front(self._loop())
            self._observers = attachments.attach(parts)
            self.output_path: Any = launch.open_folder().public_path
            self._train_data = parts.datasets.train
            self._run_session = parts.session
            self._run_control = parts.control
            self._checkpointer = parts.checkpointer
            self._reporter = parts.reporter
            self._evaluations = parts.validation
            self._durations = parts.durations
            self._run_length = parts.length
            self._assigned = parts.assignments
            parts.check_settings(train_loader, eval_loader)
            parts.restore()

    def __setattr__(self, name: str, value: Any) -> None:
        """Once the trainer is built, an assignment to one of its parts takes effect, or the script is told."""
        if (assignments := vars(self).get("_assigned")) is None:
            super().__setattr__(name, value)
        else:
            assignments.check(name, value)
            super().__setattr__(name, value)
            assignments.apply(name, value)

    def _loop(self) -> Loop:
        return Loop(
            begin=self._begin_by_hand,
            start_epoch=self._start_epoch,
            train_update=self._train_update,
            between_updates=self._between_updates,
            end_training=self._end_training,
            has_reached_limit=self._has_reached_limit,
            announce_end=self._announce_end,
        )

    def _overrides(self) -> Overrides:
        names = [each.name for each in dataclasses.fields(Overrides) if each.name != "replaced"]
        replaced = {name for name in names if getattr(type(self), name) is not getattr(Trainer, name)}
        return Overrides(**{name: getattr(self, name) for name in names}, replaced=replaced)

    # The loop

    def fit(self) -> None:
        """Train to the end of the run, from wherever it stands."""
        self._launch.processes.meet("fit")
        if not self.skip_train_epoch:
            self._parts.finished.refuse_another_job()
        self._parts.opening.close_fit()
        self._run_session.outcome = EpochOutcome.NONE
        with self._run_session.running(whole_run=True):
            self._begin()
            was_over = not self.skip_train_epoch
            if self.skip_train_epoch:
                self._parts.partial_epoch.close_without_training()
            else:
                while not self._is_over():
                    was_over = False
                    self._train_whole_epoch()
                    if self.state.phase == Phase.TRAINING:  # stopped within the epoch
                        break
                    self.end_epoch()
                self._finish()
                if not (self._run_control.is_stopping or self.is_throwaway):
                    self._evaluations.warn_if_never_run()
            self._announce_end()
            was_over = was_over and self.state.has_begun and not self._run_control.is_stopping
            if not self.is_throwaway:
                self._reporter.summarise(self._checkpointer.store, self.last_checkpoint, was_over)
            self._assigned.has_trained = True
            self._parts.opening.announce_end()
            self._run_control.save_if_requested()

    def train_epoch(self) -> dict[str, Any]:
        """Train on what is left of the current epoch, and return its means. `end_epoch` comes next."""
        state, session = self.state, self._run_session
        self._run_control.meet_unless_running("train_epoch")
        with session.running():
            if session.outcome is EpochOutcome.AWAITS_END:
                self.end_epoch()
            self._begin()
            while state.has_training_left:
                if state.is_recorded and self._has_reached_limit():
                    return {}
                self._start_epoch()
                is_skipped = session.is_whole_run and self.skip_train_epoch  # by a callback, for this epoch
                means = {} if is_skipped else self.inner_training_loop(state.epoch)
                self._run_control.mark(consistent=True)
                if self._parts.rewinder.load_if_agreed():
                    continue
                if session.outcome is EpochOutcome.CUT_SHORT:
                    return means
                self._end_training(means)
            session.outcome = EpochOutcome.AWAITS_END
            return state.train_means

    def inner_training_loop(self, epoch_num: int) -> dict[str, Any]:
        """Run the updates of epoch `epoch_num`, from 0, and return the means of their scalars."""
        source = self._train_data.source
        source.signals = self._run_control.signals
        source.start(epoch_num)
        self._durations.steps_per_epoch = source.length()
        stop = self._between_updates(source, self.state.steps_done)  # a continued run may owe an evaluation
        while not stop and (window := self._next_window(source)):
            steps_before = self.state.steps_done
            self._train_update(source, window)
            stop = self._between_updates(source, steps_before)
        if stop and self._has_more(source):
            self._run_session.outcome = EpochOutcome.CUT_SHORT
        if not stop and not self.state.batch_idx:
            raise ValueError(
                f"The training data gave no batch in epoch {epoch_num + 1}. A generator can be read only once: pass "
                "something that can be iterated again. With drop_last, there must be one full batch. "
                "A batch that is None does not count."
            )
        return self._reporter.epoch_means()

    def _next_window(self, source: Source) -> Window | None:
        """The batches of the next update, or None at the end of the data."""
        parts, processes = self._parts, self._launch.processes
        while True:
            # If loading fails, the checkpoint must be from before the random augmentation of the batches that did load.
            generators = rng.RngSnapshot(rng.CPU) if source.uses_training_rng else None
            try:
                with self._reporter.clock.doing(Activity.LOADING), parts.stall_save.waiting(source, generators):
                    may_be_edited = self._hooks.may_edit_batches
                    window = parts.weigher.next_window(source, parts.steps_per_update, processes, may_be_edited)
            except BaseException as error:
                self._run_control.mark(consistent=source.can_retake)
                if generators is not None:
                    generators.restore()
                if isinstance(error, DataError) and source.can_retake:  # all processes are here
                    self._checkpointer.finish(save=True)
                raise
            if window is None or window.steps:
                return window
            source.commit()  # the collator has dropped all of its samples

    def _train_update(self, source: Feed, window: Window) -> None:
        state, reporter, parts = self.state, self._reporter, self._parts
        steps_before = state.steps_done
        parts.commands.before_update(window.steps)
        self._durations.before_update(window)
        self._run_length.estimate(window)
        self._run_control.mark(consistent=False)  # saves wait, and an error in here saves nothing
        for observer in self._observers:
            observer.before_update(source, window)
        reporter.before_update(window.steps)
        result = self._run_update(source, window)
        source.commit()
        state.count_step()
        state.count_update(
            window.samples, window.total_tokens, applied=result.applied, skipped=result.skipped, split=result.split
        )
        self._durations.after_update()
        state.evaluation_due |= self._evaluations.is_due(steps_before)
        reporter.after_update(result.terms)
        for observer in self._observers:
            observer.after_update(window, result)
        if result.applied:
            self._hooks.fire("after_update")
        self._run_control.mark(consistent=True)
        try:
            self._hooks.fire("after_step")
        finally:
            state.leave_step()
            self._step_context.is_padding = False
            parts.optimizer_state.follow_changes(self.config.lr)
        if result.applied and self._awaits_first_update:
            self._look_at_first_update()

    def _run_update(self, source: Feed, window: Window) -> UpdateResult:
        parts, step = self._parts, self.state.steps_done
        try:
            with self._reporter.clock.doing(Activity.COMPUTING), parts.preflight.watching(source, window):
                result = parts.updater.run(window)
        except NonFiniteError:  # all processes are here
            parts.incidents.record_update(step, source, None)
            raise
        if parts.guard.faults or result.is_spoilt or result.split:
            parts.incidents.record_update(step, source, result)
        return result

    def _between_updates(self, source: Feed, steps_before: int) -> bool:
        """The safe point: agree, evaluate, save. Returns whether to stop."""
        state, control, guard = self.state, self._run_control, self._parts.guard
        has_updated = state.steps_done != steps_before
        is_settled = has_updated and not guard.anyone_may_have_requests  # by the update's own message
        save = not is_settled and control.agree()
        has_evaluated = state.evaluation_due and self._evaluate_within_epoch(source)
        has_ended = control.has_ended()
        if has_evaluated:
            self._parts.optimizer_state.follow_changes(self.config.lr)
            save = control.agree() or save
        if guard.has_failing_streak:
            self._raise_if_diverged()
        for observer in self._observers:
            save = observer.at_safe_point() or save
        if self._checkpointer.is_due(steps_before) or save:
            self._checkpointer.save()
        is_leaving = control.is_stopping or self._checkpointer.to_load is not None
        return has_ended or is_leaving or self._run_length.is_reached_by_updates

    def end_epoch(self) -> dict[str, Any]:
        """Advance the schedules, evaluate, extend the history and save the best model. Returns the history's entry."""
        state, parts = self.state, self._parts
        self._run_control.meet_unless_running("end_epoch")
        with self._run_session.running():
            if self._run_session.outcome is EpochOutcome.AWAITS_END:
                self._run_session.outcome = EpochOutcome.NONE
            if state.phase == Phase.TRAINING:
                self._finish()
            if state.has_training_left:
                self._announce_end()
                return state.history[-1] if state.history else {}
            self._begin()
            self._check_data()
            self._reporter.open_logs(parts.store)
            if not parts.opening.has_opened_epoch:
                parts.opening.open_epoch()  # the evaluation needs their flags too

            # A continued run enters at its own phase.
            if state.phase == Phase.TRAINED:
                self._reporter.epoch_trained()
                parts.unshared.take_from_main()
                parts.optimization.advance_after_epoch()
                state.phase = Phase.EVALUATING
            if state.phase == Phase.EVALUATING:
                self._evaluate_epoch()
            state.phase = Phase.DONE
            try:
                self._hooks.fire("after_epoch")
            finally:  # an error saves the run too
                parts.optimizer_state.follow_changes(self.config.lr)
            state.next_epoch()

            save = self._run_control.agree()
            # A loop of the user's own has no end for a stop to lead to, so the stop is carried out here.
            is_stopped = self._run_control.is_stopping and not self._run_session.is_whole_run
            is_last = is_stopped or state.epoch == self._run_length.epochs
            is_due = is_last or self._durations.is_due_after("checkpoint_every", state.epoch)
            if save or (is_due and self.config.save_checkpoints):
                self._checkpointer.save(wait=is_last)
            if is_stopped:
                self._run_control.forget_stop()
            entry = state.history[-1]
            has_loaded = parts.rewinder.load_if_agreed()
            if not (self._run_session.is_whole_run or has_loaded) and (
                is_last or self._run_length.is_reached_by_updates
            ):
                self._announce_end()
            return entry

    # What the loop calls

    def _begin(self) -> None:
        """Once for each `fit`, or for a loop of the user's own."""
        parts = self._parts
        parts.hand_fed.drop_open_update()
        if parts.opening.has_opened_fit:
            return
        if not self.skip_train_epoch and not self._train_data.exists:
            raise ValueError("There is no training data. Pass train_dataset, train_loader or train_samples.")
        if not self.skip_train_epoch:
            parts.check_methods()
        is_new = not self.state.has_begun
        self._open_fit()
        if self.start_with_eval and self._evaluations.has_data and not self.skip_train_epoch:
            if is_new:
                self._reporter.open_logs(parts.store)
            self._evaluations.run_extra(record=is_new)

    def _begin_by_hand(self) -> None:
        if not self._parts.opening.has_opened_fit:
            self._open_fit()
            self._parts.optimizer_modes.train()
        self._reporter.open_logs(self._parts.store)

    def _open_fit(self) -> None:
        self._parts.use_criterion(self.criterion)
        if self.is_main:
            self.print_info()
        self._parts.opening.open_fit()
        self._checkpointer.watch_weights()
        self._checkpointer.check_state()
        self._checkpointer.keep_tokenizer(self._preprocessor())
        self._durations.warn_of_idle_ones(self._evaluations.has_data)
        self._durations.start_timing()
        self._parts.commands.follow_own_record()
        for observer in self._observers:
            observer.fit_opened()
        if self._run_length.reached_setting() is None:
            step = self.state.steps_done
            self._launch.record_start(step, None if step else checksum_of_model(self._parts.model))

    def _announce_end(self) -> None:
        for observer in self._observers:
            observer.run_ended()

    def _train_whole_epoch(self) -> None:
        before = self.state.epoch, self.state.phase, self.state.steps_done
        self.train_epoch()
        self._parts.hand_fed.close_epoch()
        is_unmoved = before == (self.state.epoch, Phase.NEW, self.state.steps_done) and self.state.phase == Phase.NEW
        if is_unmoved and not self._has_reached_limit():
            raise RuntimeError(
                "An override of train_epoch must call super().train_epoch(), or train_step for each batch."
            )

    def _end_training(self, means: dict[str, Any]) -> None:
        self._parts.preflight.end_epoch()
        self.state.train_means = serialization.copied(results.as_numbers(means))
        self.state.phase = Phase.TRAINED
        self._hooks.fire("on_train_epoch_end")

    def _check_data(self) -> None:
        if self._parts.datasets.record.check(self.state):
            self._checkpointer.forget_best()

    def _start_epoch(self) -> None:
        parts = self._parts
        self._check_data()
        self._reporter.open_logs(parts.store)
        parts.partial_epoch.reopen()
        self._run_session.outcome = EpochOutcome.NONE
        parts.provenance.record(self.state.epoch)
        parts.opening.open_epoch()
        parts.use_criterion(self.criterion)  # an item of the list may have been replaced
        self._reporter.epoch_started(self.output_path)
        parts.optimizer_state.follow_changes(self.config.lr)
        parts.updater.buffers.find()
        parts.length.stretch(parts.optimization.schedules)
        self._awaits_first_update = True
        self._durations.start_timing()
        self.state.enter_epoch()

    def _look_at_first_update(self) -> None:
        """Of each epoch. Lazy layers have their shapes by now, and optimizers their state."""
        self._awaits_first_update = False
        self._parts.updater.buffers.find()
        if self.state.updates_done == 1:
            self._checkpointer.check_state(self._train_data)

    def _evaluate_within_epoch(self, source: Feed) -> bool:
        """Returns whether it did. At the end of the data it does not, if the epoch brings its own evaluation."""
        validation = self._evaluations
        is_wanted = self._has_more(source) or not validation.ends_epoch
        means = validation.run() if is_wanted and validation.has_data else None
        self.state.evaluation_due = False
        if means is not None and validation.is_on:
            self.state.eval_means = means
            self.state.evaluated_at = self.state.steps_done
            self._record_score(self._run_target.value(means, validation.must_give_target))
        return means is not None

    def _evaluate_epoch(self) -> None:
        state, validation = self.state, self._evaluations
        self._checkpointer.gather()
        is_scored = validation.ends_epoch or not validation.is_on
        means = validation.run() if validation.ends_epoch else state.eval_means
        validation.test()
        is_required = validation.ends_epoch and validation.must_give_target
        value = self._run_target.value(means if validation.is_on else state.train_means, is_required)
        state.history.append({"epoch": state.epoch, "train": state.train_means, "eval": means})
        state.phase = Phase.RECORDED
        if is_scored:
            self._record_score(value)

    def _record_score(self, value: float | None) -> None:
        """Give the target's value to all who go by it."""
        self.state.count_evaluation(value)
        self._parts.optimization.feed_plateaus(value)
        self._checkpointer.save_if_best(value)

    def _raise_if_diverged(self) -> None:
        try:
            self._parts.guard.raise_if_diverged(self.state.steps_done)
        except NonFiniteError:
            self._checkpointer.gather()  # so that the main process can save on the way out
            raise

    def _has_more(self, source: Feed) -> bool:
        return self._launch.processes.any(not source.exhausted())

    def _has_reached_limit(self) -> bool:
        return self._run_length.is_reached_by_updates or self._run_control.has_ended()

    def _is_over(self) -> bool:
        state = self.state
        if state.has_training_left and self._run_control.agree():
            self._checkpointer.save()
        self._parts.rewinder.load_if_agreed()
        if not state.has_training_left:  # the epoch's end is still to come
            return False
        if self._run_control.is_stopping or state.epoch >= self._run_length.epochs:
            return True
        return state.is_recorded and self._has_reached_limit()

    def _finish(self) -> None:
        if self.state.phase == Phase.TRAINING and not self.state.is_recorded:
            self._parts.partial_epoch.close(at_limit=self._has_reached_limit())
        self._checkpointer.finish(save=self.config.save_checkpoints)

    # Override points

    def prepare_input_batch(self, input_batch: Any) -> Any:
        """Format the raw `input_batch` and move it to the device."""
        parts = self._parts
        if (own := parts.script.own("format_batch")) and "prepare_input_batch" not in parts.overrides.replaced:
            return own(input_batch)
        return parts.adapter.prepare_batch(input_batch, self._launch.device)

    def forward(self, input_batch: Any) -> Any:
        """Call the model on the prepared `input_batch`."""
        return self._parts.defaults.forward(input_batch)

    def compute_loss(self, model_outputs: Any, labels: Any, **kwargs: Any) -> Any:
        """The batch's mean loss.

        Args:
            model_outputs: What `forward` returned.
            labels: The batch's "labels", or a pair's second item.
            **kwargs: The batch's other entries.
        """
        return self._parts.defaults.loss(model_outputs, labels, kwargs)

    def training_step(self, input_batch: Any) -> dict[str, Any]:
        """Compute the loss of the prepared `input_batch` for `self.optimizer_idx`, and call `self.backward`."""
        step, style = self._parts.step, self._parts.updater.style
        if step.owns_update and not style.is_manual:
            raise TypeError("An override of training_step replaces the model's optimize, so it cannot call super().")
        self._step_context.result = result = step.train(input_batch)
        if not style.is_manual and result.get("loss") is not None:
            style.expect_last_backward()
            self.backward(result["loss"])
        return result

    def backward(self, loss: torch.Tensor) -> None:
        """Weight `loss` by the batch's share of the update, scale it if need be, and propagate it."""
        self._parts.updater.style.backward(loss)

    def optimization_step(self) -> None:
        """Step `self.optimizer_idx` and clear its gradients. They are complete, unscaled, finite and clipped."""
        style = self._parts.updater.style
        if not style.is_in_update:  # an inner loop written from scratch: we know no position within its epoch
            self._run_control.mark(consistent=not self._run_control.is_running)
            if self.is_distributed and not self.total_steps_done:
                log.warning("A loop of your own over train_loader is not sharded. Give it a DistributedSampler.")
        style.step_optimizer()

    def evaluation_step(self, input_batch: Any) -> dict[str, Any]:
        """The loss of the prepared `input_batch`, other scalars, and `logits` and `labels` for the metrics."""
        if self._parts.step.evaluate is None:
            raise ValueError("The model defines optimize and no eval_step, so it cannot be evaluated.")
        return self._parts.step.evaluate(input_batch)

    def batch_weight(self, batch: Any) -> float:
        """The number of items that the raw `batch`'s mean loss covers."""
        return self._parts.defaults.weigh(batch)

    def split_batch(self, batch: Any, parts: int) -> list[Any]:
        """Cut the raw `batch` into as many pieces as `parts`, after memory has run out."""
        return self._parts.defaults.split(batch, parts)

    def count_tokens(self, batch: Any) -> int | None:
        """The tokens in the raw `batch`: the items of `input_ids` that `attention_mask` does not hide."""
        return self._parts.defaults.count_tokens(batch)

    def create_train_dataloader(self, dataset: Any) -> Any:
        """A loader for the training `dataset`, from the settings."""
        config = self.config
        sizes = {"batch_size": config.batch_size, "workers": config.num_loader_workers}
        return dataset_loader(dataset, self.data_collator, **sizes, shuffle=config.shuffle, drop_last=config.drop_last)

    def create_eval_dataloader(self, dataset: Any) -> Any:
        """A loader for an evaluation `dataset`, from the settings."""
        training_collator = getattr(self.train_dataset, "data_collator", None)
        collator = self.data_collator or getattr(dataset, "data_collator", training_collator)
        size, workers = self.config.eval_batch_size, self.config.num_eval_loader_workers
        return dataset_loader(dataset, collator, batch_size=size, workers=workers)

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
        return self._parts.adapter.data_loader(self.config, old[0] if old else samples, False, verbose)

    def get_eval_dataloader(
        self, samples: Any = None, *old: Any, verbose: bool = True, training_assets: Any = None
    ) -> Any:
        """The model's evaluation loader. `samples`, `old`, `verbose` and `training_assets` are as for training."""
        return self._parts.adapter.data_loader(self.config, old[0] if old else samples, True, verbose)

    def log(self, logs: dict[str, Any], step: int) -> None:
        """Write `logs`, numbers and text by name, to the metric files and dashboards at `step`. Main process only."""
        self._reporter.write(logs, step)

    def print_info(self) -> None:
        """Print the start-up summary."""
        self._reporter.introduce(self._summary())

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        summary = self._summary() | {"Trained": self._reporter.progress()}
        records = read_rows(storage.join(self._launch.open_folder().local, JSONL_FILE))
        return notebook.as_html(summary, self.best, records, self._parts.events.read())

    def _summary(self) -> dict[str, str]:
        parts, evaluates = self._parts, self._evaluations.is_on
        data = [parts.datasets.train, parts.datasets.eval] if evaluates else [parts.datasets.train]
        facts = {
            "Step": "the trainer's training_step" if "training_step" in parts.overrides.replaced else parts.step.source,
            "Data": "; ".join(each.describe() for each in data),
            "Best by": f"{self._run_target.mode} {'eval' if evaluates else 'train'} {self._run_target.name}",
        }
        return self._reporter.summary(facts, parts.steps_per_update)

    # Steering and measuring

    def train(self) -> None:
        """Another name for `fit`."""
        self.fit()

    def request_stop(self) -> None:
        """Stop after the current update, with a checkpoint. The run can be continued."""
        self._run_control.request_stop()

    def request_evaluation(self) -> None:
        """Evaluate after the current update, as part of the run: it is recorded, and may give the best model."""
        if not self._evaluations.has_data:
            raise ValueError("There is no data to evaluate on. Pass eval_dataset, eval_loader or eval_samples.")
        self._run_control.request_evaluation()

    @replaceable
    def save_checkpoint(self) -> str | None:
        """Write a checkpoint, and return its path once it is complete. Every process must call it.

        From a hook, the event first goes to the hooks that come later. Inside an update or evaluation, or from a hook
        on several processes, it is put off to the next boundary and None is returned.
        """
        if due := self._parts.script.due("save_checkpoint"):
            path: str | None = due()
            return path
        return self._run_control.request_save(self._save_now)

    def _save_now(self) -> None:
        self._launch.open_log()
        with self._launch.messages.attached():
            self._parts.rewinder.settle()
            self._checkpointer.save(wait=True, direct=True)

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Take the run back to its own checkpoint at `path`, from which it goes on exactly.

        While the run is training, it is put off to the next boundary. Otherwise every process must call it.
        """
        self._parts.rewinder.request(path)

    def restore_best(self) -> None:
        """Load the best model's weights into `model`."""
        self._checkpointer.restore_best()

    def evaluate(self, eval_dataset: Any = None) -> dict[str, float]:
        """Measure the model. It changes nothing: no history, best model, schedule or random state.

        Args:
            eval_dataset: A dataset, a loader or a dict of them. The default is the run's evaluation data.
        """
        datasets = self._parts.datasets
        with self._launch.messages.attached(), self._parts.evaluator.with_whoever_is_here("evaluate"):
            datasets.eval.refresh()
            means = self._evaluations.measure(None if eval_dataset is None else datasets.sources_for(eval_dataset))
            if not (self._run_control.is_running or self._hooks.is_firing):
                self._run_control.save_if_requested()
            return means

    def predict(self, dataset: Any) -> Any:
        """The outputs of `forward` for each sample of `dataset`, or of a loader, in its order, on the CPU.

        What is random in it, such as dropout that stays on, is drawn anew at each call.
        """
        parts = self._parts
        generators = parts.generators.callers(self._launch.processes.rank)
        with self._launch.messages.attached(), parts.evaluator.with_whoever_is_here("predict"), generators:
            return parts.predictor().predict(parts.datasets.source_for(dataset, "predict"))

    # The methods of Coqui's trainer. The loop calls a script's own, in which `super()` does the work that is due.

    @replaceable
    def train_step(self, batch: Any, batch_n_steps: int, step: int, loader_start_time: float = 0.0) -> StepResult:
        """Train on one batch, with its events, schedule, records and checkpoints.

        Args:
            batch: A raw batch.
            batch_n_steps: The batches in the epoch.
            step: This one's number, from 0.
            loader_start_time: Accepted for Coqui's scripts. The trainer times the loading itself.
        """
        return self._parts.hand_fed.step(batch, batch_n_steps, step, self._parts.steps_per_update)

    @replaceable
    def eval_epoch(self) -> None:
        """Evaluate, and leave the means in `keep_avg_eval`."""
        self._due_or_by_hand("eval_epoch", self._evaluations.run_by_hand)

    @replaceable
    def test_run(self) -> None:
        """Call the model's `test_run` and `test_log`."""
        self._due_or_by_hand("test_run", self._evaluations.test_by_hand)

    @replaceable
    def save_best_model(self) -> None:
        """Save the model if its last result is the best so far."""
        self._due_or_by_hand("save_best_model", self._parts.best_by_hand.save)

    def _due_or_by_hand(self, name: str, by_hand: Callable[[], None]) -> None:
        if due := self._parts.script.due(name):
            due()
        else:
            with self._launch.messages.attached(), self._parts.evaluator.with_whoever_is_here(name):
                by_hand()

    @replaceable
    def format_batch(self, batch: Any) -> Any:
        """The raw `batch`, formatted by the model and on the device."""
        return self._parts.adapter.prepare_batch(batch, self._launch.device)

    @replaceable
    def get_criterion(self, *old: Any) -> Any:
        """New criteria, as the model gives them. `old` takes what Coqui's older versions passed."""
        return self._parts.default_criteria()

    @replaceable
    def get_optimizer(self, *old: Any) -> Any:
        """New optimizers, as the model or the config gives them. `old` is as for `get_criterion`."""
        return self._parts.default_optimizers()

    @replaceable
    def get_scheduler(self, *old: Any) -> Any:
        """New schedulers, as the model or the config gives them. `old` is as for `get_criterion`."""
        return self._parts.default_schedulers()

    # Tuning

    def fit_with_largest_batch_size(self, starting_batch_size: int = 2048) -> None:
        """Halve the batch size until real updates fit in memory, then train as a fresh run at that size would.

        Args:
            starting_batch_size: The first size to try.
        """
        self._launch.processes.meet("fit_with_largest_batch_size")
        self._parts.tuner().find_batch_size(self._parts.trial, starting_batch_size)
        self.fit()

    def find_lr(self, start_lr: float = 1e-7, end_lr: float = 10.0, num_updates: int = 100) -> RangeTest:
        """Raise the rate from update to update, and suggest one from the loss. The run is left untouched.

        Args:
            start_lr: The first update's rate.
            end_lr: The last one's, unless the loss blows up before.
            num_updates: The updates over which the rate rises, by equal factors.
        """
        self._launch.processes.meet("find_lr")
        return self._parts.tuner().find_lr(self._parts.trial, start_lr, end_lr, num_updates)

    def profile_fit(self, torch_profiler: Any, epochs: int | None = None, small_run: int | None = None) -> Any:
        """Train under a profiler, stepping it after each batch, and return it.

        Args:
            torch_profiler: A `torch.profiler.profile`.
            epochs: How many to train, from where the run stands. It holds for this call only.
            small_run: Use only this many samples. It holds for this call only.
        """
        self._parts.tuner().profile(self.fit, torch_profiler, epochs, small_run)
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
        names = self._export_names(
            config=config_filename,
            model=model_filename,
            model_config=model_config_filename,
            subfolder=subfolder,
            dataset_config=dataset_config_file,
            optimizer=optimizer_file,
            lr_scheduler=lr_scheduler_file,
        )
        if self._launch.is_throwaway:  # it must not replace a real run's export
            path = self._launch.open_folder().file("export")
        with self._launch.messages.attached():
            self._parts.exporter().save(path, ExportRequest(names, self._preprocessor(), self._dataset_to_export()))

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
        names = self._export_names(
            config=config_filename,
            model=model_filename,
            model_config=model_config_filename,
            subfolder=subfolder,
            dataset_config=dataset_config_filename,
            optimizer=optimizer_filename,
        )
        dataset = self._dataset_to_export()
        request = ExportRequest(names, self._preprocessor(), dataset, push_model, push_optimizer, push_logs)
        with self._launch.messages.attached():
            if self._launch.is_throwaway:
                log.info("This is no real run, so nothing is pushed.")
                return None
            return self._parts.exporter().push(repo_id, request, commit_message, private, token)

    def _export_names(self, **given: str | None) -> Names:
        own = {
            "subfolder": self.trainer_subfolder,
            "config": self.trainer_config_file,
            "dataset_config": self.dataset_config_file,
            "optimizer": self.optimizer_file,
            "lr_scheduler": self.lr_scheduler_file,
            "state": self.trainer_state_file,
            "logs": self.trainer_csv_log_file,
        }
        return Names(**own | {part: name for part, name in given.items() if name is not None})

    def _preprocessor(self) -> Any:
        """The one that was given, else the model's, else the tokenizer of the task or the collator."""
        tokenizers = (getattr(each, "tokenizer", None) for each in (self.task, self.data_collator))
        found = [self.preprocessor, preprocessor_of(self.model), *filter(can_save_pretrained, tokenizers)]
        return next((each for each in found if each is not None), None)

    def _dataset_to_export(self) -> Any:
        return self.train_dataset if self.train_dataset is not None else getattr(self.train_loader, "dataset", None)

    # More for hooks and overrides to read

    @property
    def accelerator(self) -> Any:
        """The `accelerate.Accelerator` that was given, or one that is made on first use."""
        return self._launch.accelerator()

    @property
    def learning_rates(self) -> list[float]:
        """The current rate of each optimizer's first group."""
        return self._parts.optimization.rates()

    @property
    def latest_values(self) -> dict[str, float]:
        """This process's scalars from the last update. With `on_nonfinite="off"`, from the last printed one."""
        return self._reporter.latest_values(read_device=self._parts.guard.is_on)

    @property
    def run_limit(self) -> Limit | None:
        """What will end the run, as `done`, `total` and `unit`. None if its epochs will."""
        return self._run_length.limit()

    @property
    def best(self) -> dict[str, Any] | None:
        """The best result so far: its `name`, `mode`, `value`, `step`, `epoch` and `file`."""
        return self._parts.store.best

    def load_csv_logs(self, logs_dir: str | os.PathLike[str] | None = None) -> dict[str, list[Any]]:
        """The run's records as a list per column, with None where a step has no such value.

        Args:
            logs_dir: Another run's folder.
        """
        return read_csv(storage.join(logs_dir or self._launch.open_folder().local, self.trainer_csv_log_file))

    def get_hook(self, cls: type[T], default: Any = _NO_DEFAULT) -> T:
        """The first hook of the class `cls`. Failing that, `default` if one is given, else a `KeyError`."""
        found = next((hook for hook in self._hooks.hooks if isinstance(hook, cls)), default)
        if found is _NO_DEFAULT:
            raise KeyError(f"The trainer has no {cls.__name__}, only {[type(h).__name__ for h in self._hooks.hooks]}.")
        return found

    def describe_hooks(self) -> str:
        """Who listens to each event, in the order in which they are called."""
        return self._hooks.describe()
