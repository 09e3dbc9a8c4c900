"""Making a trainer's parts in order, and the one table of its saved state."""

import contextlib
import copy
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from trainer.checkpoints.provenance import Provenance
from trainer.checkpoints.store import CheckpointStore
from trainer.config import TrainerConfig
from trainer.coqui import callbacks as coqui_callbacks
from trainer.coqui.adapters import NOT_GIVEN, adapter_for, optimizer_class
from trainer.coqui.assignments import Assignments
from trainer.coqui.by_hand import HandFed, Loop
from trainer.coqui.calls import BestByHand, raise_limit_of_open_files
from trainer.coqui.means import Means
from trainer.coqui.overrides import ScriptOverrides
from trainer.coqui.steps import ModelSteps
from trainer.core import rng, storage, torch_internals
from trainer.core.events import EVENTS_FILE, EventLog
from trainer.core.model_record import record_of
from trainer.core.modes import TrainingModes
from trainer.core.one_or_many import OneOrMany
from trainer.core.parts import Part, Scope, StateTable
from trainer.core.starts import STARTS_FILE
from trainer.core.state import RunState, StepContext
from trainer.core.weights import is_sharded
from trainer.data.counter import SampleCounter
from trainer.data.source import Feed
from trainer.data.window import Weigher, Window
from trainer.engine import steps
from trainer.engine.automatic_update import AutomaticUpdate
from trainer.engine.compiled import Compiler
from trainer.engine.defaults import Defaults
from trainer.engine.evaluation import Evaluator
from trainer.engine.generation import TEXT_KEYS, Generation, check_task
from trainer.engine.gradient_watch import GradientWatch
from trainer.engine.labels import Labels
from trainer.engine.manual_update import ManualUpdate
from trainer.engine.oom import OomPolicy, PieceSize
from trainer.engine.optimizer_step import OptimizerStep
from trainer.engine.prediction import Predictor
from trainer.engine.protocols import Overrides, Step, StepFunction
from trainer.engine.unshared import UnsharedTensors
from trainer.engine.update import Updater
from trainer.engine.update_style import UpdateStyle
from trainer.errors import SettingError, nearest
from trainer.export import adapter_base
from trainer.export.exporter import Exporter
from trainer.hooks import BaseHook, ProgressBarHook
from trainer.hooks.dispatcher import Dispatcher
from trainer.hooks.evaluation_weights import EvaluationWeights
from trainer.logging.async_dashboards import AsyncDashboards
from trainer.logging.console_logger import ConsoleLogger
from trainer.logging.dashboards import Given, check_dashboards, open_dashboards
from trainer.logging.files import JSONL_FILE, MetricFiles
from trainer.optim import factories, schedules
from trainer.optim.guard import Guard
from trainer.optim.master_weights import is_torchs
from trainer.optim.modes import OptimizerModes
from trainer.optim.optimization import Optimization
from trainer.optim.optimizer_state import OptimizerState
from trainer.optim.placing import move_state_to_parameters
from trainer.optim.rates import base_rate
from trainer.parallel import environment
from trainer.parallel.blocks import blocks_of, set_recomputing
from trainer.parallel.fsdp import Fsdp, FsdpAlone
from trainer.parallel.meta import MetaModel, has_meta_tensors
from trainer.parallel.processes import Processes
from trainer.parallel.strategy import Feature, Replicated, Strategy
from trainer.run import restore, strays
from trainer.run.activity import ActivityClock
from trainer.run.checkpointer import Checkpointer, will_save
from trainer.run.commands import Commands
from trainer.run.control import Control
from trainer.run.datasets import Datasets, GivenData
from trainer.run.durations import Durations
from trainer.run.finished import FinishedRun, describe_job
from trainer.run.foreign_methods import refuse_foreign_methods
from trainer.run.given_rate import RateFlag, SentRate
from trainer.run.held_modules import HeldModules
from trainer.run.incidents import Incidents
from trainer.run.launch import Launch
from trainer.run.length import RunLength
from trainer.run.model_state import AboutModel, CriterionWeights, OutsideParameters, TrainableFlags, Weights
from trainer.run.opening import OpeningEvents
from trainer.run.partial_epoch import PartialEpoch
from trainer.run.preflight import Preflight
from trainer.run.reporter import Reporter
from trainer.run.rewind import Rewinder
from trainer.run.session import Session
from trainer.run.stall_save import StallSave
from trainer.run.validation import Validation
from trainer.scoring.metric_set import MetricSet
from trainer.scoring.target import Target
from trainer.settings.privacy import without_secrets
from trainer.tasks import LanguageModel, Seq2Seq, Task
from trainer.tuning.trial import Trial, attributes_kept, refuse_lazy_layers
from trainer.tuning.tuner import Tuner

log = logging.getLogger("trainer")

_OPTIMIZER_SETTINGS = ("optimizer", "optimizer_params")
_SCHEDULE_SETTINGS = ("lr_scheduler", "lr_scheduler_params")


def check_arguments(model: object, train: GivenData, evaluation: GivenData, **others: object) -> None:
    if not isinstance(model, nn.Module):
        raise SettingError(f"model must be a torch.nn.Module, not {model!r:.80}.")
    pairs = [{name: others[name] for name in ("task", other)} for other in ("train_step", "criterion")]
    for group in (train.by_argument("train"), evaluation.by_argument("eval"), *pairs):
        if len(present := [name for name, value in group.items() if value is not None]) > 1:
            raise SettingError(f"{' and '.join(present)} conflict. Pass only one of them.")


def _is_criterion(given: object) -> bool:
    return given is None or (callable(given) and not isinstance(given, type))


class Parts:
    """The parts of one trainer, which calls the `make_` methods once each, in the order in which they stand.

    Only the trainer holds this object, and lends it to `attachments.py`. A part is handed the few others that it needs,
    and the trainer itself only to pass on to the user's code.
    """

    def __init__(self, trainer: Any, launch: Launch, model: nn.Module, state: RunState, context: StepContext) -> None:
        self._trainer = trainer
        self.launch = launch
        self._config = launch.config
        self._processes = launch.processes
        self.model = model
        self.state = state
        self.context = context
        self.script = ScriptOverrides(trainer)
        self.hooks = Dispatcher(trainer, launch.processes.is_main, launch.device)
        self._compiler = Compiler(context)
        self._rate_flag = RateFlag(launch)
        self._unread: dict[str, str] = {}  # settings that the job passes by, each with the reason
        self._left_to_user_code: dict[str, str] = {}
        self.generators = rng.GlobalGenerators(
            launch.device, lambda rank: rng.derive_seed(launch.config.training_seed, rank, state.steps_done)
        )

    def _state_table(self) -> StateTable:
        """All that a checkpoint holds. A new piece of state is a `Stateful` class and a line here."""
        model = self.model
        parts = [
            Part(Weights.KEYS, self.model_weights, Scope.LEARNED),
            Part("criteria", self._criterion_weights, Scope.LEARNED),
            Part("held_modules", self._held_modules, Scope.LEARNED),
            Part(TrainableFlags.KEYS, self._flags, Scope.LEARNED),
            Part(OptimizerState.KEYS, self.optimizer_state, Scope.LEARNED),
            Part("outside_parameters", self._outside_parameters, Scope.LEARNED),
            Part("hooks", self.hooks, Scope.LEARNED),
            Part("guard", self.guard, Scope.LEARNED),
            Part("spikes", self.guard.spikes, Scope.LEARNED),
            Part("failures", self.guard.failures, Scope.LEARNED),
            Part("tensors", self.unshared, Scope.LEARNED, per_rank=True, overlay=True),
            Part("hooks", self.hooks.per_rank, Scope.LEARNED, per_rank=True, overlay=True),
            Part("state", self.state, Scope.POSITION),
            Part("rng", self.generators, Scope.POSITION, per_rank=True),
            Part("data", self.datasets.train, Scope.POSITION, per_rank=True),
            Part("data_record", self.datasets.record, Scope.POSITION, per_rank=True),
            Part("averages", self.reporter.averages, Scope.POSITION, per_rank=True),
            Part("pieces", self.piece_size, Scope.POSITION, per_rank=True),
            Part("fields", self._counter, Scope.POSITION, per_rank=True),
            Part("problem", self._labels.problem, Scope.POSITION, per_rank=True),
            Part("shapes", self._compiler, Scope.POSITION, per_rank=True),
            Part("about_model", AboutModel(model, self.launch.device), Scope.RECORD),
            Part("training_seconds", self.durations, Scope.RECORD),
            Part("provenance", self.provenance, Scope.RECORD),
            Part("last_record", self.reporter.metric_files, Scope.RECORD),
            Part("keeper", self.store, Scope.RECORD),
        ]
        return StateTable(parts, self._processes.rank, self._processes.world_size)

    # The job. A mistake in it is found before the run folder is made.

    def make_data(self, train: GivenData, evaluation: GivenData, assets: dict[str, Any], dashboards: Given) -> None:
        if dashboards is None or isinstance(dashboards, str):
            check_dashboards(dashboards or self._config.dashboard_logger)
        self.adapter = adapter_for(self.model, self._trainer, assets, self._processes)
        self.datasets = Datasets(self._trainer, self.launch, train, evaluation, self.adapter.has_loaders())
        self._counter = SampleCounter()
        self.clock = ActivityClock()
        self.durations = Durations(self._config, self.state, self._processes, self.clock)
        self.length = RunLength(self.launch, self.state, self.datasets.train, self.durations)

    def make_criteria(self, given: Any) -> OneOrMany:
        """Seeds the generators first: from here on, the model's own code may draw numbers."""
        environment.set_backend_flags(self._config)
        if self.launch.args.use_accelerate:
            self.launch.accelerator()
        self.adapter.import_libraries()
        rng.seed_all(self._config.training_seed, self.launch.device)
        self.adapter.prepare_for_training()
        self._has_given_criterion = given is not None and not self.launch.has_old_maths
        self._criteria = OneOrMany.of(
            self.script.ask("get_criterion", self.default_criteria) if given is None else given
        )
        for criterion in self._criteria:
            if not _is_criterion(criterion):
                raise SettingError(f"A criterion must be a loss object or a function, not {criterion!r:.80}.")
        self.modules = [self.model]
        self._criterion_weights = CriterionWeights(self.modules)
        self._adopt_criteria()
        return self._criteria

    def default_criteria(self) -> OneOrMany:
        given = self.adapter.ask("get_criterion")
        return OneOrMany.of(None if given is NOT_GIVEN else given)

    def _adopt_criteria(self) -> None:
        self._adopted = list(self._criteria)
        self.modules[1:] = [each.to(self.launch.device) for each in self._criteria if isinstance(each, nn.Module)]

    def use_criterion(self, given: Any) -> None:
        """One that the script assigns to the trainer, or puts into its list."""
        new, old = OneOrMany.of(given), self._adopted
        if list(map(id, new)) == list(map(id, old)):
            return
        if not all(map(_is_criterion, new)):
            raise SettingError(f"A criterion must be a loss object or a function, not {given!r:.80}.")
        if self._is_default_step and self._task is not None:
            raise SettingError("The trainer has a task, so it would not use the criterion that was assigned.")
        self._has_given_criterion = bool(new) and not self.launch.has_old_maths
        self._criteria[:] = new
        self._criteria.names, self._criteria.was_bare = new.names, new.was_bare
        self._adopt_criteria()
        if self._has_named_optimizer and not self.launch.has_old_maths:
            self._check_parameters_of_criteria()
        if not self.opening.has_opened_epoch:  # the last launch assigned it too, and saved its state
            self._criterion_weights.load_state_dict(self._criterion_weights.loaded)
        self.hooks.forget(lambda each: id(getattr(each.call, "__self__", each)) in map(id, old))
        coqui_callbacks.listen_to_methods(self.hooks, self._criteria)
        self.defaults.follow_criteria()
        self._settle_loss()

    def _check_parameters_of_criteria(self) -> None:
        optimized = set(self.optimization.all_parameters())
        own = factories.parameters_of_criteria(self.modules[1:], self.model)
        if any(each.requires_grad and each not in optimized for each in own):
            raise SettingError(
                "The criterion that was assigned has parameters to train, and the optimizer is built already. Pass "
                "criterion= to the constructor, or freeze them."
            )

    def describe_job(self, task: object, train_loader: object) -> None:
        """Before the model is wrapped or sharded."""
        self._job = describe_job(
            self.model, task, self._criteria, train_loader, os.fspath(self.launch.args.restore_path or "")
        )

    def make_strategy(self, optimizer: object) -> None:
        """Puts the model on its device, and spreads it over the processes."""
        config, model, processes = self._config, self.model, self._processes
        is_placed = bool(getattr(model, "hf_device_map", None))  # Transformers has spread it over devices
        self._meta = self._meta_model() if has_meta_tensors(model) and not is_placed else None
        if not (is_placed or self._meta):
            model.to(self.launch.device)
        if record := record_of(model):
            record.move_to(model, self.launch.device)
        if config.channels_last:
            for tensor in (each for each in model.parameters() if each.ndim == 4):
                tensor.data = tensor.data.to(memory_format=torch.channels_last)
        self._take_weights_from_main()
        self.strategy: Strategy
        if config.shard_size and config.sharding != "hsdp":
            log.warning('shard_size has no effect without sharding="hsdp".')
        if config.sharding != "none":
            self.strategy = (Fsdp if processes.is_distributed else FsdpAlone)(processes, config, self.launch.device)
        else:
            self.strategy = (Replicated if processes.is_distributed else Strategy)(processes)
        if not (isinstance(optimizer, str | None) or factories.is_function(optimizer)):
            self.strategy.require(Feature.BUILT_OPTIMIZER)
        if self.adapter.has("optimize"):
            self.strategy.require(Feature.MANUAL_UPDATE)
        self.strategy.prepare(model, self._meta)
        self._wrap_blocks()

    def _meta_model(self) -> MetaModel:
        """A checkpoint that leaves out frozen parameters may need those that the model's own initialisation gives."""
        launch, config = self.launch, self._config
        from_file = config.save_frozen if launch.checkpoint_path is not None else bool(launch.args.restore_path)
        skipped = self.adapter.tensors_to_skip(config)
        return MetaModel(self.model, launch.device, config.training_seed, from_file, skipped)

    def _wrap_blocks(self) -> None:
        config, blocks = self._config, blocks_of(self.model)
        is_compiled = config.compile and self.strategy.compiles_blocks
        if not blocks and (is_compiled or config.activation_checkpointing):
            setting = "compile, with sharding," if is_compiled else "activation_checkpointing"
            log.warning("%s has no effect: the model has no blocks in a ModuleList or Sequential.", setting)
        for block in blocks if is_compiled else ():
            vars(block)["forward"] = self._compiler.function(block.forward)
        set_recomputing(self.model, config.activation_checkpointing)

    def _take_weights_from_main(self) -> None:
        tensors = (tensor for module in self.modules for tensor in (*module.parameters(), *module.buffers()))
        self._processes.broadcast_tensors(each for each in tensors if not (is_sharded(each) or each.is_meta))

    def make_task(self, given: object) -> Task | None:
        if given is not None and not isinstance(given, Task):
            raise SettingError(f"task must be a Task object, such as Classifier(), not {given!r:.80}.")
        own = getattr(self.model, "task", None)
        self._task = given or (own if isinstance(own, Task) and not self._has_given_criterion else None)
        check_task(self.model, self._task)
        return self._task

    def make_optimizers(self, given: Any, default: str) -> None:
        """From the argument, else the model, else the config."""
        self._default_optimizer = default
        self._has_named_optimizer = False
        self._has_given_optimizer = given is not None
        is_ready_made = not (isinstance(given, str | None) or factories.is_function(given))
        self.optimizers = self._rate_flag.build(lambda: self._optimizers_for(given), is_ready_made)
        self.optimizers.remedy = "Pass optimizer= to the constructor, or override get_optimizer."
        if is_ready_made:
            self._unread |= dict.fromkeys(_OPTIMIZER_SETTINGS, "the script has built the optimizer")
        elif isinstance(given, str):
            self._unread["optimizer"] = "the script has named the optimizer"
        elif not self._has_named_optimizer:
            self._left_to_user_code |= dict.fromkeys(_OPTIMIZER_SETTINGS, "the optimizer was built without it")
        if self._config.weight_decay_on != "all" and not self._has_named_optimizer:
            self._unread["weight_decay_on"] = "the script or the model has built the optimizer"
            log.warning("weight_decay_on has no effect on an optimizer that the script or the model has built.")
        for each in self.optimizers:
            move_state_to_parameters(each)
        if len(self.optimizers) > 1:
            self.strategy.require(Feature.SEVERAL_OPTIMIZERS)

    def _optimizers_for(self, argument: Any) -> OneOrMany:
        if factories.is_function(argument):
            return factories.from_function(argument, self.model)
        if argument is None:
            argument = self.script.ask("get_optimizer", self.default_optimizers)
        return self._optimizers_from(argument)

    def default_optimizers(self) -> OneOrMany:
        return self._optimizers_from(self.adapter.ask("get_optimizer"))

    def _optimizers_from(self, given: Any) -> OneOrMany:
        if given is None or given is NOT_GIVEN:
            given = factories.single_value("optimizer", self._config.optimizer) or self._default_optimizer
        return factories.checked_optimizers(self._named_optimizer(given) if isinstance(given, str) else given)

    def _named_optimizer(self, name: str) -> object:
        rate = self.adapter.ask("get_lr")
        rate = factories.single_value("lr", self._config.lr if rate is NOT_GIVEN or rate is None else rate)
        arguments = factories.single_value("optimizer_params", self._config.optimizer_params) or {}
        of_criteria = (
            [] if self.launch.has_old_maths else factories.parameters_of_criteria(self.modules[1:], self.model)
        )
        if any(each.requires_grad for each in of_criteria):
            self.strategy.require(Feature.TRAINED_CRITERION)
        if not (parameters := [*self.model.parameters(), *(each for each in of_criteria if each.requires_grad)]):
            raise SettingError("The model has no parameters to train.")
        cls = optimizer_class(name)
        if self.strategy.allows_fused_kernels:
            arguments = factories.fused_if_possible(cls, arguments, self.model)
        self._has_named_optimizer = True
        if self._config.weight_decay_on == "matrices":
            return factories.decaying_matrices_only(cls, arguments, rate, parameters)
        return factories.make_optimizer(cls, arguments, rate, parameters)

    def make_target(self, metrics: object) -> Target:
        from_task = self._task and self._task.metrics()
        self._labels = Labels(self.model, self._task, self.launch.has_old_maths)
        keys = TEXT_KEYS if isinstance(self._task, Seq2Seq) else ()
        is_language = isinstance(self._task, LanguageModel)
        count = len(self.optimizers)
        self._metrics = MetricSet(from_task, metrics, self.launch.device, count, self._labels, keys, is_language)
        name = self._config.target_loss or "loss"
        mode = self._config.target_mode or self._metrics.stated_mode(name)
        if mode is None and self.launch.has_old_maths:
            mode = "min"
        if mode is None:
            meant = nearest(name, ["loss", *self._metrics.names], cutoff=0.8)
            raise SettingError(
                f"Nothing says whether a higher or a lower {name} is better, so the worst model might be kept. Set "
                "target_mode='max' or 'min'." + f" Did you mean {meant!r}?" * (meant not in (None, name))
            )
        self._target = Target(name, mode)
        return self._target

    def make_schedules(self, given: Any, default: str | None) -> None:
        """From the argument, else the model, else the config."""
        config, optimizers = self._config, self.optimizers
        if isinstance(given, str):
            self._unread["lr_scheduler"] = "the script has named the schedule"
        elif hasattr(given, "step"):
            self._unread |= dict.fromkeys(_SCHEDULE_SETTINGS, "the script has built the schedule")
        else:
            self._left_to_user_code["lr_scheduler"] = "the schedule was built without it"
        self._default_schedule = default
        self._default_schedules: list[schedules.Schedule] = []
        if given is None and self.script.own("get_scheduler"):
            shaped = self.adapter.shaped(optimizers)
            made = self._schedules_from(self.script.ask("get_scheduler", self.default_schedulers, optimizer=shaped))
            # Those of ours that it has handed on know their length.
            ours = {id(each.scheduler): each for each in self._default_schedules}
            made = [ours.get(id(each.scheduler), each) for each in made]
        else:
            made = self._schedules_from(self._models_schedulers() if given is None else given)
        self.optimization = Optimization(optimizers, made, config, self.launch.device)
        self._rate_flag.apply(self.optimization)
        if self.launch.checkpoint_path is None:
            self.length.choose_units(made)

    @property
    def schedulers(self) -> OneOrMany:
        return schedules.public_schedulers(self.optimization.schedules, self.optimizers)

    def default_schedulers(self) -> OneOrMany:
        self._default_schedules = self._schedules_from(self._models_schedulers())
        return OneOrMany.of(schedules.public_schedulers(self._default_schedules, self.optimizers) or [None])

    def _models_schedulers(self) -> Any:
        return self.adapter.ask("get_scheduler", self.adapter.shaped(self.optimizers))

    def _schedules_from(self, given: Any) -> list[schedules.Schedule]:
        config, optimizers = self._config, self.optimizers
        if not (isinstance(given, str) or given is NOT_GIVEN):
            return schedules.make_schedules(given, optimizers, config)
        names = given if isinstance(given, str) else config.lr_scheduler or self._default_schedule
        if not self.launch.has_old_maths:
            factories.refuse_ambiguous_schedule(names, config.lr_scheduler_params)
        return schedules.make_named_schedules(names, optimizers, config, self._target.mode, self.length)

    def make_step(self, overrides: Overrides, given_model: nn.Module, train_step: object, eval_step: object) -> None:
        self.overrides = overrides
        is_compiled = torch_internals.COMPILED_MODULE in torch_internals.children_of(given_model)
        call = given_model if is_compiled else self.model
        is_old = self.launch.has_old_maths
        self.defaults = Defaults(
            self.model, call, self._task, self._criteria, self._labels, self._counter, self.context, is_old
        )
        self.weigher = Weigher(self._counter, overrides.batch_weight, overrides.split_batch, overrides.count_tokens)
        if self._metrics.has_classes:
            self.weigher.on_window = self._preview_labels
        passes_batch = "compute_loss" in overrides.replaced or bool(self.defaults.loss_keywords)
        plain = steps.forward_step(overrides.forward, overrides.compute_loss, self._labels.for_loss, passes_batch)
        self.step = step = self._choose_step(plain, train_step)
        self._is_default_step = step.calls_forward and not overrides.replaced & {"training_step", "compute_loss"}
        if self._is_default_step:
            self._counter.passes_over_none = not overrides.replaced & {"forward", "prepare_input_batch"}
        self._settle_loss()
        self._has_own_evaluation = eval_step is not None or "evaluation_step" in overrides.replaced
        self._metrics.is_default_step = step.calls_forward and step.evaluate is plain and not self._has_own_evaluation
        if eval_step is not None:
            step.evaluate = steps.function_step(eval_step, "eval_step", self._trainer)
        self.is_manual = step.owns_update and "training_step" not in overrides.replaced
        steps_it = not (self.is_manual or "optimization_step" in overrides.replaced)
        for each in self.optimizers:
            factories.refuse_other_protocols(each, steps_it, will_save(self._config))
        is_evaluated = (self._config.run_eval or self._config.evaluate_every) and self.datasets.eval.exists
        self._reported: list[str] = []  # all that an evaluation gives, where that is known beforehand
        if is_evaluated and not (
            overrides.replaced & {"training_step", "evaluation_step"} or self.script.has_evaluation
        ):
            if step.evaluate is None:
                raise SettingError("There is evaluation data, but the model defines optimize and no eval_step.")
            if step.evaluate is plain and not self._metrics.has_objects:
                prefixes = ["", *(f"{name}/" for name in self.datasets.eval.set_names)]
                self._reported = [prefix + name for prefix in prefixes for name in ("loss", *self._metrics.names)]
        if not step.calls_forward:
            step.train = self.strategy.around_step(self.model, step.train)
            step.evaluate = step.evaluate and self.strategy.around_step(self.model, step.evaluate)
        self._generation = None
        if isinstance(self._task, Seq2Seq) and step.evaluate is not None:
            self._generation = Generation(self.model, self._task, self.strategy, self.context)
            step.evaluate = self._generation.after(step.evaluate)
        if self._config.compile and not self.strategy.compiles_blocks:
            self._compile()
        if self._metrics.has_classes and not (self._config.compile or is_compiled):
            self._watch_for_sigmoid()

    def _watch_for_sigmoid(self) -> None:
        """In the steps whose outputs may have no graph."""
        problem, step = self._labels.problem, self.step

        def is_open() -> bool:
            return problem.stated.gives_probabilities is None and not self.state.steps_done

        if not self._is_default_step:
            step.train = problem.sigmoids.over_first_call(step.train, is_open)
        step.evaluate = step.evaluate and problem.sigmoids.over_first_call(step.evaluate, is_open)

    def _preview_labels(self, source: Feed, window: Window) -> None:
        if not self.state.updates_done:
            self._labels.preview(source, window, self._processes)

    def _settle_loss(self) -> None:
        self.defaults.criterion_wins = self._has_given_criterion
        self._labels.state_problem(self.defaults.criterion, self._is_default_step)
        if self._is_default_step:
            self.defaults.take_charge_of_loss()
            self._metrics.loss_is_summed = self.defaults.loss_is_summed
        if self.launch.args.grad_accum_steps > 1 or self._processes.is_distributed:
            self.defaults.check_summing()

    def _choose_step(self, plain: StepFunction, train_step: object) -> Step:
        """An override on the trainer wins, then a function, then the model's own methods."""
        count = self.optimization.count
        if self.overrides.replaced & {"forward", "compute_loss"}:
            return Step(plain, plain, "the trainer's overrides", calls_forward=True)
        if train_step is not None:
            train = steps.function_step(train_step, "train_step", self._trainer)
            return Step(train, steps.for_each_optimizer(train, count, self.context, self.adapter), "a function")
        own = ModelSteps(self.adapter, self._criteria, count, self.context)
        source = f"the task {type(self._task).__name__}" if self._task else "the model's forward"
        return own.step() or Step(plain, own.evaluation() or plain, source, calls_forward=True)

    def _compile(self) -> None:
        if self.is_manual:
            for child in self.model.children():
                self._compiler.module(child)
        elif "training_step" in self.overrides.replaced:
            vars(self._trainer)["backward"] = torch.compiler.disable(self.overrides.backward)
            self.overrides.training_step = self._compiler.function(self.overrides.training_step)
        else:
            self.step.train = self._compiler.function(self.step.train)

    @property
    def steps_per_update(self) -> int:
        return 1 if self.is_manual else self.launch.args.grad_accum_steps

    def make_hooks(self, hooks: Iterable[BaseHook] | BaseHook, callbacks: Mapping[str, Any] | None) -> None:
        if self._processes.is_main:
            coqui_callbacks.listen_to_train_log(self.hooks, self.adapter)
            if self._config.log_model_step:
                coqui_callbacks.listen_to_saves(self.hooks, lambda: self.reporter.dashboards)
        coqui_callbacks.listen_to_methods(self.hooks, [self.model, *self._criteria, *self.optimizers])
        self.hooks.add_callbacks(callbacks)
        for hook in [hooks] if isinstance(hooks, BaseHook) else hooks:
            self.hooks.add_hook(hook)
        if self._config.progress and not any(isinstance(each, ProgressBarHook) for each in self.hooks.hooks):
            self.hooks.add_hook(ProgressBarHook())
        may_add_numbers = self._processes.any(self.hooks.listens("after_valid"))
        if self._reported and not may_add_numbers:
            self._target.check(self._reported)

    # The run

    def make_reporter(self, given_dashboards: Given, console: ConsoleLogger | None, csv_name: str) -> None:
        """Makes the run folder, unless the run goes on in one."""
        launch, is_main = self.launch, self._processes.is_main
        local = launch.open_folder().local
        if launch.checkpoint_path is None:
            launch.open_log()
            self._processes.on_main(launch.write_settings)
        has_dashboards = is_main and not launch.is_throwaway
        self.events = EventLog(local)
        self.reporter = Reporter(
            launch=launch,
            model=self.model,
            state=self.state,
            optimization=self.optimization,
            metrics=self._metrics,
            hooks=self.hooks,
            console=console or ConsoleLogger(),
            metric_files=MetricFiles(local if is_main else None, csv_name),
            dashboards=open_dashboards(self._config, local, given_dashboards) if has_dashboards else AsyncDashboards(),
            log_record=self._trainer.log,
            clock=self.clock,
            length=self.length,
        )

    def make_checkpointer(self) -> None:
        config, launch, state = self._config, self.launch, self.state
        may_read_rate = self._has_named_optimizer or not self._has_given_optimizer
        self.optimizer_state = OptimizerState(self.optimization, self.modules, config.lr, may_read_rate)
        self.sent_rate = SentRate(self.optimization, self.optimizer_state)
        self._outside_parameters = OutsideParameters(self.modules, self.optimization)
        self.guard = Guard(self.optimization, config, self._processes)
        self.unshared = UnsharedTensors(self.modules, self.optimization, self.strategy)
        self.optimizer_modes = OptimizerModes(list(self.optimizers), self.model)
        self._weights = EvaluationWeights(self.model, self.hooks, self.optimizer_modes)
        self.model_weights = Weights(self.model, config)
        self._held_modules = HeldModules(self.modules, config)
        self._flags = TrainableFlags(self.model)
        self.piece_size = PieceSize()
        self.provenance = Provenance()
        self.store = CheckpointStore(
            launch.open_folder(), config, self._processes, self.strategy.splits_weights, self.reporter.flush_logs
        )
        self.table = self._state_table()
        self.checkpointer = Checkpointer(
            table=self.table,
            store=self.store,
            launch=launch,
            strategy=self.strategy,
            model=self.model,
            state=state,
            target=self._target,
            hooks=self.hooks,
            weights=self._weights,
            optimization=self.optimization,
            guard=self.guard,
            clock=self.clock,
            detours=self.script,
            durations=self.durations,
            model_weights=self.model_weights,
        )
        self.commands = Commands(
            launch.open_folder(),
            self.events,
            self._processes,
            state,
            self.sent_rate.set,
            self.optimization.count,
        )
        self.control = Control(self._processes, self.hooks, self.context, self.checkpointer, state, self.commands)
        self.stall_save = StallSave(self.checkpointer, self.table, state, self._processes, launch.open_folder())
        if record := record_of(self.model):
            record.earlier_history = record.earlier_history + record.history
            record.history = state.history
            record.training_state = lambda: self.checkpointer.single_file(self.control.is_in_step)

    def make_loop(self) -> None:
        """The parts that the loop drives."""
        config, state, context, hooks = self._config, self.state, self.context, self.hooks
        checkpointer, reporter, datasets = self.checkpointer, self.reporter, self.datasets
        oom = OomPolicy(config, self.piece_size)
        folder = self.launch.open_folder().path
        self.incidents = Incidents(
            self.events, self.guard, self.piece_size, self.model, self._processes, state, context, folder
        )
        self.weigher.on_unreadable = self.incidents.record_unreadable
        self.preflight = Preflight(
            self.launch,
            self.modules,
            self.optimization,
            self.guard,
            self._metrics,
            self.length,
            state,
            context,
            self.is_manual,
            self._has_user_code_in_updates,
        )
        self.finished = FinishedRun(
            self.launch, state, self.length, self.control, datasets, self.optimizer_state, self._job
        )
        self.table.add(Part("job", self.finished, Scope.RECORD))
        self.updater = self._updater(
            self.strategy, hooks, self.guard, oom, self._may_have_requests, self._before_stepping
        )
        self.evaluator = Evaluator(
            config,
            self.modules,
            self.optimization,
            self.strategy,
            self.unshared,
            self._metrics,
            self.weigher,
            self._weights,
            self.overrides,
            hooks,
            context,
        )
        self.validation = Validation(
            config,
            datasets.eval,
            self.evaluator,
            self.adapter,
            hooks,
            self.control,
            checkpointer,
            reporter,
            state,
            context,
            self.script,
            self.durations,
            self._generation,
            self.launch.has_old_maths,
        )
        self.partial_epoch = PartialEpoch(state, self._target, self.validation, checkpointer, reporter, self._processes)
        self._modes = TrainingModes(self.modules, self.optimization.all_parameters, self.adapter.trains_all_modules)
        self.opening = OpeningEvents(
            hooks,
            self.table,
            self.generators,
            state,
            self._flags,
            self._modes,
            self.optimizer_modes,
            datasets.train,
            self.control,
        )
        closers = [
            self.opening.close_fit,
            context.release_batch,
            datasets.train.close,
            datasets.eval.close,
            self.store.writer.release,
            reporter.close_logs,
        ]
        self.session = Session(
            self.launch, self.control, checkpointer, hooks, state, self.generators, reporter.flush_logs, closers
        )
        self.rewinder = Rewinder(
            self.launch,
            self.session,
            self.control,
            checkpointer,
            reporter,
            self.opening,
            self.generators,
            datasets.train,
            hooks,
        )

    def make_coqui_front(self, loop: Loop) -> None:
        """What Coqui's scripts read, call and assign."""
        raise_limit_of_open_files()
        self.means = Means(self.state, self.reporter, self.validation)
        self.best_by_hand = BestByHand(
            self.means, self._target, self.validation, self.checkpointer, self.control, self.hooks, self.rewinder.settle
        )
        self.hand_fed = HandFed(
            loop,
            self.session,
            self.control,
            self.updater,
            self.weigher,
            self.optimization,
            self.reporter,
            self._processes,
            self.state,
            self.context,
            self.durations,
        )
        self.assignments = Assignments(
            self._trainer, self.script, self.overrides, self.datasets, self.use_criterion, self.means, self.session
        )
        self.script.check_all()

    def check_settings(self, train_loader: object, eval_loader: object) -> None:
        unread = self.datasets.unread_settings | self._unread
        self.launch.check_strays(
            strays.Job(self.optimization, train_loader, eval_loader, unread, self._left_to_user_code)
        )

    def check_methods(self) -> None:
        """As the loop begins: a job that only evaluates needs none of them."""
        if self.launch.has_old_maths:
            return
        self.script.refuse_idle_ones()
        is_evaluated_otherwise = self._has_own_evaluation or self.script.has_evaluation or not self.validation.is_on
        served = {
            "get_optimizer": self._has_given_optimizer or not self._has_named_optimizer,
            "get_scheduler": bool(self.optimization.schedules),
            "train_step": not self._is_default_step,
            "eval_step": is_evaluated_otherwise,
            "evaluation_step": is_evaluated_otherwise,
        }
        refuse_foreign_methods(self.model, self._trainer, self.hooks.hooks, [name for name in served if served[name]])

    def _has_user_code_in_updates(self) -> bool:
        events = ("before_step", "after_loss", "after_backward", "before_update", "after_update", "after_step")
        is_wrapped = not all(map(is_torchs, self.optimizers))
        is_overridden = not self._is_default_step or "optimization_step" in self.overrides.replaced
        return is_overridden or is_wrapped or self.hooks.may_act_on(*events, "before_epoch", "after_epoch")

    def _before_stepping(self, index: int) -> None:
        self.preflight.judge(index)
        self.model_weights.keep_thawed()

    def _may_have_requests(self) -> bool:
        """Asked just before an optimizer steps: whether there is a request, or user code to come that may make one."""
        if not self._processes.is_distributed:
            return True  # agreeing costs nothing
        user_code = "optimization_step" in self.overrides.replaced or self.hooks.listens("after_update", "after_step")
        return user_code or self.reporter.is_due or self.control.has_requests()

    def _updater(
        self,
        strategy: Strategy,
        hooks: Dispatcher,
        guard: Guard,
        oom: OomPolicy,
        may_have_requests: Callable[[], bool] = lambda: True,
        before_stepping: Callable[[int], None] = lambda index: None,
    ) -> Updater:
        optimization, overrides, adapter = self.optimization, self.overrides, self.adapter
        state, context, processes = self.state, self.context, strategy.processes
        has_one_loss = optimization.count == 1 or self._optimizers_share_a_loss()
        single_backward = has_one_loss and not adapter.edits_losses and not self.is_manual
        reducer = strategy.reducer(self.model, optimization.all_parameters, single_backward)
        always_has_loss = self._is_default_step or strategy.splits_weights
        step = OptimizerStep(
            optimization,
            guard,
            reducer,
            hooks,
            adapter,
            state,
            context,
            may_have_requests,
            before_stepping,
            always_has_loss,
        )
        style: UpdateStyle
        if self.is_manual:
            style = ManualUpdate(step, optimization, reducer, guard, processes, overrides, hooks, state, context)
        else:
            watch = None if self._is_default_step else GradientWatch(optimization)
            style = AutomaticUpdate(
                step, optimization, reducer, strategy, overrides, adapter, hooks, state, context, watch, has_one_loss
            )
        return Updater(
            style,
            oom,
            self.weigher,
            self.modules,
            optimization,
            reducer,
            processes,
            self._metrics,
            overrides,
            hooks,
            state,
            context,
        )

    def _optimizers_share_a_loss(self) -> bool:
        """A task or a criterion gives each the same. User code in the step may tell them apart, by `optimizer_idx`."""
        user_code = self.overrides.replaced & {"forward", "backward"} or self.adapter.edits_losses
        return self._is_default_step and not (user_code or self.optimization.have_parameters_in_common())

    def restore(self) -> None:
        """Continue the run, or take the weights that it starts from."""
        launch, args = self.launch, self.launch.args
        self.opening.start_construction()
        self._held_modules.note_base()
        if launch.checkpoint_path is not None:
            self._continue_from(launch.checkpoint_path)
        elif args.restore_path:
            self._restore_weights(args.restore_path, self._meta.to_load if self._meta else ())
        if self._meta is not None:
            self._meta.check(self._processes)
        if launch.checkpoint_path is None:
            self.model_weights.note_base(args.restore_path)
        if args.best_path and self.store.best is None:
            self.store.best = restore.best_to_beat(args.best_path, self._target, launch.foreign.best_in)
        self.opening.end_construction(continued=launch.checkpoint_path is not None)
        launch.hold_model_settings()
        if launch.checkpoint_path is None and self._processes.is_distributed:
            self._take_weights_from_main()
            held = [each for module in self._held_modules.found().values() for each in module.state_dict().values()]
            self._processes.broadcast_tensors([*self._outside_parameters.state_dict(), *filter(torch.is_tensor, held)])
            if not self._processes.is_main:  # its own dropout and augmentation
                rng.seed_all(rng.derive_seed(self._config.training_seed, self._processes.rank), launch.device)

    def _restore_weights(self, path: str, needed: Collection[str] = ()) -> None:
        restore.restore_weights(self.model, path, self.adapter.tensors_to_skip(self._config), self.strategy, needed)

    def _continue_from(self, path: str) -> None:
        launch = self.launch
        saved = launch.read_checkpoint(path, self.strategy.mesh, self.optimization.count, self._target)
        log.info("Continuing from %s.", storage.without_credentials(path))
        if launch.is_branching:
            logs = [JSONL_FILE, self._trainer.trainer_csv_log_file, EVENTS_FILE, STARTS_FILE]
            path = launch.branch_off(path, saved, logs)
            self._processes.on_main(lambda: self.events.keep_before(saved["step"]))
        if base := self.model_weights.base_to_restore(saved, launch.args.restore_path):
            self._restore_weights(base)
        self.model_weights.note_base(base)
        built_rate = base_rate(self.optimization)
        with adapter_base.following(self.model, saved):
            self.checkpointer.load(saved, path, launch.continues_in_place)
        changes = launch.changes_since(saved)
        for name, pair in changes.items():
            log.info("Changed on continuing: %s, from %.80r to %.80r.", name, *without_secrets(list(pair), name))
        self.finished.note_changes(changes)
        if launch.has_new_flag("lr") or "lr" in self.optimizer_state.changed:
            self.commands.overrule(built_rate, self.optimizer_state.has_other_rate)
        # A kill may have come before a best model's copy.
        if launch.is_branching or storage.split(path)[1].startswith("best_model_"):
            self._processes.on_main(self.store.point_at_best)
        if launch.is_branching:  # it is whole from here on
            self._processes.on_main(launch.write_settings)

    # Made when they are asked for

    def exporter(self) -> Exporter:
        return Exporter(
            args=self.launch.args,
            config=self._config,
            model=self.model,
            state=self.state,
            target=self._target,
            optimization=self.optimization,
            optimizer_state=self.optimizer_state,
            weights=self._weights,
            strategy=self.strategy,
            folder=self.launch.open_folder(),
            store=self.store,
            provenance=self.provenance,
        )

    def predictor(self) -> Predictor:
        return Predictor(self.evaluator, self.weigher, self.overrides, self.optimization, self._processes, self.context)

    def tuner(self) -> Tuner:
        return Tuner(self.launch, self.state, self.datasets, self.optimizer_state, self.hooks)

    @contextlib.contextmanager
    def trial(self, may_join: bool = False) -> Iterator[Trial]:
        """Real updates, on this process alone and unseen by hooks, that are undone afterwards.

        With `may_join`, the processes of a sharded model run them together.
        """
        is_joint = may_join and self.strategy.splits_weights
        if not is_joint:
            self.strategy.require(Feature.TRIAL_UPDATES)
        strategy = self.strategy if is_joint else Strategy(Processes())
        refuse_lazy_layers(self.model)
        hooks = Dispatcher(self._trainer)
        coqui_callbacks.listen_to_methods(hooks, [self.model])
        config: TrainerConfig = copy.copy(self._config)
        config.on_oom = "raise"
        config.on_nonfinite = config.on_spike = "off"
        guard = Guard(self.optimization, config, Processes())
        own_updater = self.updater
        self.updater = self._updater(strategy, hooks, guard, OomPolicy(config, PieceSize()))
        self.optimization.holds_schedules = True
        try:
            with (
                self.control.requests_dropped(),
                self.generators.in_use(),
                self.table.undone(Scope.LEARNED, Scope.POSITION),
                attributes_kept(self.modules),
            ):
                yield Trial(
                    updater=self.updater,
                    hooks=hooks,
                    optimization=self.optimization,
                    metrics=self._metrics,
                    modes=copy.copy(self._modes),
                    optimizer_modes=self.optimizer_modes,
                    state=self.state,
                    data=self.datasets.train,
                    weigher=self.weigher,
                    steps_per_update=self.steps_per_update,
                )
        finally:
            self.updater = own_updater
            self.optimization.holds_schedules = False
            self.context.release()
