"""The trainer's constructor, which wires its parts together, and the attributes through which they are read."""

import abc
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import nn
from torch.utils.data import DataLoader

from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints.store import CheckpointStore
from trainer.config import TrainerArgs, TrainerConfig
from trainer.coqui import checkpoints as coqui_checkpoints
from trainer.coqui.adapters import adapter_for, own_method
from trainer.coqui.callbacks import listen_to_methods, listen_to_saves, listen_to_train_log
from trainer.core import rng, storage, torch_internals
from trainer.core.one_or_many import OneOrMany
from trainer.core.state import RunState, StepContext
from trainer.core.weights import unwrap
from trainer.data.loaders import LoaderSlot, check_data
from trainer.data.source import Source
from trainer.data.window import Repeated, make_source
from trainer.engine import wiring
from trainer.engine.evaluation import Evaluator
from trainer.engine.manual_update import ManualUpdater
from trainer.engine.steps import Defaults, StepResolver, forward_step
from trainer.engine.update import Overrides, Updater, Workbench
from trainer.errors import SettingError
from trainer.hooks import BaseHook, ProgressBarHook
from trainer.hooks.dispatcher import Dispatcher
from trainer.installation import check_installation
from trainer.logging.async_dashboards import AsyncDashboards
from trainer.logging.console_logger import ConsoleLogger
from trainer.logging.dashboards import RUN_IDS, check_dashboards, open_dashboards
from trainer.logging.files import CSV_FILE, JSONL_FILE, MetricFiles
from trainer.logging.messages import LOG_FILE, Messages
from trainer.model import record_of
from trainer.optim.optimization import Optimization
from trainer.parallel import environment, fsdp, reducers
from trainer.run import restore
from trainer.run.checkpointer import Checkpointer, Owners
from trainer.run.launch import Launch
from trainer.run.reporter import Reporter
from trainer.run.session import Supervisor
from trainer.scoring.metric_set import MetricSet, Target
from trainer.settings.values import as_data
from trainer.tasks import Task

log = logging.getLogger("trainer")

T = TypeVar("T")
_DATASET_SETTINGS = {
    "train": ("batch_size", "shuffle", "drop_last", "num_loader_workers"),
    "eval": ("eval_batch_size", "num_eval_loader_workers"),
}
_NO_DEFAULT: Any = object()


class _Part(Generic[T]):
    """An attribute that lives on one of the trainer's parts."""

    def __init__(self, part: str, name: str, writable: bool = True) -> None:
        self._part, self._name, self._writable = part, name, writable

    def __get__(self, trainer: Any, owner: type) -> T:
        return self if trainer is None else getattr(getattr(trainer, self._part), self._name)  # type: ignore[return-value]

    def __set__(self, trainer: Any, value: T) -> None:
        if not self._writable:
            raise AttributeError(f"The trainer's {self._name} cannot be replaced. Pass it to the constructor.")
        setattr(getattr(trainer, self._part), self._name, value)


class Assembly(abc.ABC):
    default_optimizer: str = "adam"
    default_lr_scheduler: str | None = None
    trainer_csv_log_file = CSV_FILE

    batch: _Part[Any] = _Part("_current", "batch")
    result: _Part[dict[str, Any]] = _Part("_current", "result")
    training: _Part[bool] = _Part("_current", "training")
    optimizer_idx: _Part[int] = _Part("_current", "optimizer_idx")
    total_steps_done: _Part[int] = _Part("state", "steps_done")
    epochs_done: _Part[int] = _Part("state", "epoch")
    history: _Part[list[dict[str, Any]]] = _Part("state", "history", writable=False)
    grad_accum_steps: _Part[int] = _Part("args", "grad_accum_steps")
    train_loader: _Part[Any] = _Part("_train_data", "loader")
    eval_loader: _Part[Any] = _Part("_eval_data", "loader")
    optimizer: _Part[OneOrMany] = _Part("_optimization", "optimizers", writable=False)
    scaler: _Part[Any] = _Part("_optimization", "scaler", writable=False)
    is_main: _Part[bool] = _Part("_processes", "is_main", writable=False)
    is_distributed: _Part[bool] = _Part("_processes", "is_distributed", writable=False)
    last_checkpoint: _Part[str | None] = _Part("_saver", "last_checkpoint", writable=False)
    steps_per_epoch: _Part[int | None] = _Part("_reporter", "steps_per_epoch", writable=False)
    c_logger: _Part[Any] = _Part("_reporter", "console")
    dashboard_logger: _Part[Any] = _Part("_dashboards", "public", writable=False)
    model_logger: _Part[Any] = _Part("_dashboards", "for_models", writable=False)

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
        if not isinstance(model, nn.Module):
            raise SettingError(f"model must be a torch.nn.Module, not {model!r:.80}.")
        data = {"train_dataset": train_dataset, "train_loader": train_loader, "train_samples": train_samples}
        data |= {"eval_dataset": eval_dataset, "eval_loader": eval_loader, "eval_samples": eval_samples}
        wiring.refuse_conflicts(**data, task=task, train_step=train_step, criterion=criterion)
        self._launch = launch = Launch(args, config, parse_command_line_args, gpu, accelerator)
        self.args, self.config, self.device = launch.args, launch.config, launch.device
        self.train_dataset, self.eval_dataset, self.data_collator = train_dataset, eval_dataset, data_collator
        self.train_samples, self.eval_samples, self.test_samples = train_samples, eval_samples, test_samples
        self.training_assets, self.preprocessor = training_assets or {}, preprocessor
        self.model: Any = unwrap(model)
        self.state, self._current = RunState(), StepContext()
        self._accelerator, self._processes = accelerator, launch.processes
        self._messages = Messages(self.is_main)
        self._log_files = [LOG_FILE, JSONL_FILE, self.trainer_csv_log_file, RUN_IDS]
        with self._messages.attached():
            try:
                launch.find_run(output_path, self._log_files)
                if dashboard_logger is None or isinstance(dashboard_logger, str):
                    check_dashboards(dashboard_logger or self.config.dashboard_logger)
                self._set_up_data(data)
                self._set_up_model(criterion, own_optimizer=optimizer is not None and not isinstance(optimizer, str))
                self._set_up_optimization(task, metrics, optimizer, lr_scheduler)
                self._set_up_step(model, train_step, eval_step)
                self._set_up_hooks(hooks, callbacks)
                self._set_up_run(dashboard_logger, c_logger)
                self._restore()
            except BaseException:
                self._release_folder()
                raise

    # What the subclass with the loop provides

    @abc.abstractmethod
    def _overrides(self) -> Overrides: ...

    @abc.abstractmethod
    def compute_loss(self, model_outputs: Any, labels: Any, **kwargs: Any) -> Any: ...

    @abc.abstractmethod
    def create_train_dataloader(self, dataset: Any) -> Any: ...

    @abc.abstractmethod
    def create_eval_dataloader(self, dataset: Any) -> Any: ...

    @abc.abstractmethod
    def log(self, logs: dict[str, Any], step: int) -> None: ...

    # Wiring, in the order of the constructor

    def _set_up_data(self, data: dict[str, Any]) -> None:
        self._conventions = adapter_for(self.model, self.training_assets, self._processes)
        for name, given in data.items():
            if given is not None:
                check_data(name, given)
                if name.endswith("samples") and not self._conventions.has_loaders():
                    raise SettingError(f"{name} is for a model with get_data_loader. Pass a dataset or a loader.")
        self._model_has_data = all(data[f"train_{form}"] is None for form in ("dataset", "loader", "samples"))
        self._train_data = self._loader_slot("train", data["train_dataset"], data["train_loader"])
        self._eval_data = self._loader_slot("eval", data["eval_dataset"], data["eval_loader"])

    def _loader_slot(self, kind: str, dataset: Any, loader: Any) -> LoaderSlot:
        if isinstance(dataset, DataLoader):
            dataset, loader = None, dataset
        if loader is not None:
            self._launch.warn_of_idle_flags(f"{kind}_loader", _DATASET_SETTINGS[kind])

        def from_dataset() -> Any:
            return getattr(self, f"create_{kind}_dataloader")(getattr(self, f"{kind}_dataset"))

        def from_samples() -> Any:
            samples, limit = getattr(self, f"{kind}_samples"), self.args.small_run
            samples = samples[:limit] if limit and isinstance(samples, list | tuple) else samples
            return getattr(self, f"get_{kind}_dataloader")(samples, verbose=self.is_main)

        def settings() -> Any:
            if dataset is None:  # the model may have read any of them
                return as_data(self.config), self.args.small_run
            return (
                [getattr(self.config, name) for name in _DATASET_SETTINGS[kind]],
                self.args.small_run,
                id(getattr(self, f"{kind}_dataset")),
            )

        wanted = getattr(self, f"{kind}_samples") is not None or self._model_has_data
        by_model = loader is None and wanted and self._conventions.has_loaders()
        build = from_dataset if dataset is not None else from_samples if by_model else None
        seed = rng.derive_seed(self.config.training_seed, kind)
        samples = getattr(self, f"{kind}_samples") if dataset is None else dataset
        return LoaderSlot(
            f"{kind}_loader", loader, build, settings, lambda each: self._source(each, kind), seed, samples
        )

    def _source(self, loader: Any, purpose: str, whole: bool = False) -> Source:
        seed, limit = self.config.training_seed, None if whole else self.args.small_run
        if purpose == "train" and self.args.overfit_batch:
            loader, limit = Repeated(loader, seed, limit), None
        return make_source(loader, seed, self._processes, limit, purpose, pin=self.device.type == "cuda")

    def _set_up_model(self, criterion: Any, own_optimizer: bool) -> None:
        config, self._mesh = self.config, None
        environment.set_backend_flags(config)
        if self.args.use_accelerate and self._accelerator is None:
            self._accelerator = environment.make_accelerator(self.device)
        self._conventions.import_libraries()
        rng.seed_all(config.training_seed, self.device)
        self._conventions.prepare_for_training()
        self.criterion = wiring.make_criteria(criterion, self._conventions, self.device)
        self._modules: list[nn.Module] = [self.model, *(c for c in self.criterion if isinstance(c, nn.Module))]
        if not getattr(self.model, "hf_device_map", None):  # one that Transformers has spread over devices stays
            self.model.to(self.device)
        if config.channels_last:
            for tensor in (each for each in self.model.parameters() if each.ndim == 4):
                tensor.data = tensor.data.to(memory_format=torch.channels_last)
        self._share_weights()
        if config.sharding == "fsdp":
            fsdp.refuse(
                {
                    "an optimizer built before sharding (name it, or use get_optimizer)": own_optimizer,
                    "a custom optimize": own_method(self.model, "optimize"),
                    "fp16 or a scaler (use bf16)": config.use_grad_scaler
                    or (config.mixed_precision and config.precision == "fp16"),
                    "compile, channels_last or model_param_stats": config.compile
                    or config.channels_last
                    or config.model_param_stats,
                }
            )
            if self.is_distributed:
                self._mesh = fsdp.shard(self.model, self.device, self._processes.world_size)
            else:
                log.info("With one process there is nothing to shard.")

    def _share_weights(self) -> None:
        tensors = (tensor for module in self._modules for tensor in (*module.parameters(), *module.buffers()))
        self._processes.broadcast_tensors(each for each in tensors if not hasattr(each, "placements"))

    def _set_up_optimization(self, task: Any, metrics: Any, optimizer: Any, lr_scheduler: Any) -> None:
        config = self.config
        if task is not None and not isinstance(task, Task):
            raise SettingError(f"task must be a Task object, such as Classifier(), not {task!r:.80}.")
        own_task = getattr(self.model, "task", None)
        self.task: Task | None = task or (own_task if isinstance(own_task, Task) else None)
        if not isinstance(optimizer, str | None):
            self._launch.warn_of_idle_flags("optimizer", ("lr", "optimizer", "optimizer_params"))
        if not isinstance(lr_scheduler, str | None):
            self._launch.warn_of_idle_flags("lr_scheduler", ("lr_scheduler", "lr_scheduler_params"))
        optimizers = wiring.make_optimizers(optimizer, self._conventions, config, self.default_optimizer)
        fsdp.refuse({"several optimizers": config.sharding == "fsdp" and len(optimizers) > 1})
        self._measures = MetricSet(self.task and self.task.metrics(), metrics, self.device, len(optimizers))
        name = config.target_loss or "loss"
        self.target = Target(name, config.target_mode or self._measures.mode_of(name))
        self._owns_update = own_method(self.model, "optimize") is not None
        default = self.default_lr_scheduler
        made = wiring.make_schedules(
            lr_scheduler, optimizers, self._conventions, config, default, self.target.mode, self._run_length
        )
        self._optimization = Optimization(optimizers, made, config, self.device)

    def _set_up_step(self, model: nn.Module, train_step: Any, eval_step: Any) -> None:
        overrides = self._overrides()
        compiled = model if torch_internals.COMPILED_MODULE in torch_internals.children_of(model) else self.model
        self._defaults = Defaults(self.model, compiled, self.task, self.criterion, self.device)
        plain = forward_step(overrides.forward, self.compute_loss, self._defaults.labels)
        resolver = StepResolver(self, self._conventions, self.criterion, self._optimization.count, self._current)
        own_forward = bool(overrides.replaced & {"forward", "compute_loss"})
        plain_name = f"the task {type(self.task).__name__}" if self.task else "the model's forward"
        self._step = step = resolver.resolve(plain, own_forward, train_step, eval_step, plain_name)
        self._owns_update = step.owns_update and "training_step" not in overrides.replaced
        if self._evaluates and not overrides.replaced & {"training_step", "evaluation_step"}:
            if step.evaluate is None:
                raise SettingError("There is evaluation data, but the model defines optimize and no eval_step.")
            if step.evaluate is plain and not self._measures.has_objects:
                self.target.check(["loss", *self._measures.names])
        if self._mesh is not None and not step.calls_forward:
            step.train = fsdp.gathered(self.model, step.train)
            step.evaluate = step.evaluate and fsdp.gathered(self.model, step.evaluate)
        if self.config.compile:
            self._compile(overrides)
        self._hooks = Dispatcher(self, self.is_main)
        self._bench = Workbench(
            self.config,
            self.device,
            self._modules,
            overrides,
            self._conventions,
            self._optimization,
            self._measures,
            self._hooks,
            self._processes,
            self.state,
            self._current,
        )
        self._updater = self._make_updater(self._bench)
        self._evaluator = Evaluator(self._bench, sharded=self._mesh is not None)

    def _compile(self, overrides: Overrides) -> None:
        # With dynamic shapes, the kernel would depend on the batches seen before, and a continued run could differ.
        if self._owns_update:
            for child in self.model.children():
                child.compile(dynamic=False)
        elif "training_step" in overrides.replaced:
            vars(self)["backward"] = torch.compiler.disable(overrides.backward)
            overrides.training_step = torch.compile(overrides.training_step, dynamic=False)
        else:
            self._step.train = torch.compile(self._step.train, dynamic=False)

    def _make_updater(self, bench: Workbench) -> Updater:
        sparse = any(getattr(module, "sparse", False) is True for module in self.model.modules())
        simple = self._optimization.count == 1 and not own_method(self.model, "before_backward_pass")
        simple = simple and all(isinstance(each, nn.Parameter) for each in self._optimization.all_parameters())
        reducer = reducers.Reducer()
        if self._mesh is not None:
            reducer = fsdp.Sharded()
        elif bench.processes.is_distributed and simple and not (sparse or self._owns_update):
            reducer = reducers.DuringBackward(self._optimization.all_parameters)
        elif bench.processes.is_distributed:
            reducer = reducers.AfterBackward(bench.processes)
        if self._owns_update:
            return ManualUpdater(bench, reducer)
        ours_alone = self._step.calls_forward and not bench.overrides.replaced & {"training_step", "compute_loss"}
        return Updater(bench, reducer, user_written=not ours_alone)

    def _set_up_hooks(self, hooks: Iterable[BaseHook], callbacks: Mapping[str, Any] | None) -> None:
        if self.is_main:
            listen_to_train_log(self._hooks, self._conventions)
            if self.config.log_model_step:
                listen_to_saves(self._hooks)
        listen_to_methods(self._hooks, [self.model, *self.criterion, *self.optimizer])
        self._hooks.add_callbacks(callbacks)
        for hook in [hooks] if isinstance(hooks, BaseHook) else hooks:
            self._hooks.add_hook(hook)
        if self.config.progress and self.get_hook(ProgressBarHook, None) is None:
            self._hooks.add_hook(ProgressBarHook())

    def _set_up_run(self, dashboard_logger: Any, c_logger: Any) -> None:
        self._continues_in_place = self._launch.folder is not None
        self._folder = folder = self._launch.open_folder()
        self.output_path = folder.public_path
        self._messages.write_to(folder.local)
        if self._launch.checkpoint_path is None:
            self._launch.write_settings()
        self._dashboards = (
            open_dashboards(self.config, folder.local, dashboard_logger) if self.is_main else AsyncDashboards()
        )
        journal = MetricFiles(folder.local if self.is_main else None, self.trainer_csv_log_file)
        console = c_logger or ConsoleLogger()
        self._reporter = Reporter(self._bench, console, self._messages, journal, self._dashboards, self.log)
        keeper = CheckpointStore(folder, self.config, self._processes, self._mesh is not None, self._flush_logs)
        unshared = self._evaluator.unshared_tensors
        owners = Owners(self._updater, self._train_data, self._reporter.averages, journal, self._launch, unshared)
        self._saver = Checkpointer(self._bench, owners, keeper, folder, self.target, self._mesh)
        self._supervisor = Supervisor(self._bench, self._saver, folder.lock)
        if self.is_distributed:
            self._updater.may_have_requests = lambda: self._supervisor.may_have_requests() or self._reporter.is_due
        if record := record_of(self.model):
            record.earlier_history = record.earlier_history + record.history
            record.history = self.state.history
            record.training_state = lambda: self._saver.single_file(self._supervisor.is_midway)

    def _restore(self) -> None:
        launch, args = self._launch, self.args
        self._hooks.fire("on_init_start")
        if launch.checkpoint_path is not None:
            saved, launch.saved = launch.saved, None
            if saved is None or saved.get("shards"):
                saved = checkpoint_format.read(launch.checkpoint_path, mesh=self._mesh)
            if "state" not in saved:
                saved = coqui_checkpoints.upgrade(
                    saved, launch.checkpoint_path, self._optimization.count, vars(self.target)
                )
            self._saver.load(saved, self._continues_in_place)
            self._saver.last_checkpoint = launch.checkpoint_path
            log.info("Continuing from %s.", storage.without_credentials(launch.checkpoint_path))
            launch.report_changes(saved)
            launch.write_settings()
            _, name = storage.split(launch.checkpoint_path)
            if name.startswith("best_model_"):  # a kill may have come before its copy
                self._processes.on_main(self._saver.keeper.point_at_best)
        elif args.restore_path:
            reinit = getattr(self.config, "reinit_layers", None) or ()
            restore.restore_weights(self.model, args.restore_path, restore.read_weights(args.restore_path), reinit)
        if args.best_path and self._saver.keeper.best is None:
            self._saver.keeper.best = restore.best_to_beat(args.best_path, self.target)
        with self._saver.undone(launch.checkpoint_path is not None and self._hooks.listens("on_init_end")):
            self._hooks.fire("on_init_end")
        launch.hold_model_settings()
        if launch.checkpoint_path is None and self.is_distributed:
            self._share_weights()
            self._processes.broadcast_tensors(self._bench.outside_parameters())
            if not self.is_main:  # its own dropout and augmentation
                rng.seed_all(rng.derive_seed(self.config.training_seed, self._processes.rank), self.device)

    def _flush_logs(self) -> None:
        self._dashboards.flush()
        self._folder.send_logs()

    def _release_folder(self) -> None:
        if self._launch.folder is not None and self._launch.folder.lock is not None:
            self._launch.folder.lock.release()

    # Derived facts

    @property
    def _evaluates(self) -> bool:
        return self.config.run_eval and self._eval_data.exists

    @property
    def _steps_per_update(self) -> int:
        return 1 if self._owns_update else self.args.grad_accum_steps

    def _run_length(self, unit: str, left: bool = False) -> int | None:
        """The epochs or updates of the whole run, or those that are left of it, where that can be known."""
        config, state = self.config, self.state
        steps = self._train_data.source.length() if self._train_data.exists else 0
        if steps is None:
            updates = config.max_updates and config.max_updates - state.updates_done * left
            return config.epochs - state.epoch * left if unit == "epoch" else updates
        per_epoch = max(1, -(-steps // self.args.grad_accum_steps))
        done = state.epoch * per_epoch + min(per_epoch, state.batch_idx // self.args.grad_accum_steps) if left else 0
        updates = config.epochs * per_epoch - done
        if config.max_updates:
            updates = min(updates, config.max_updates - state.updates_done * left)
        return updates if unit == "update" else -(-(updates + done % per_epoch) // per_epoch)

    # Read by hooks and user code

    @property
    def scheduler(self) -> OneOrMany:
        return wiring.public_schedulers(self._optimization.schedules, self.optimizer)

    @property
    def accelerator(self) -> Any:
        if self._accelerator is None:
            self._accelerator = environment.make_accelerator(self.device)
        return self._accelerator

    @property
    def learning_rates(self) -> list[float]:
        """The current rate of each optimizer's first group."""
        return self._optimization.rates()

    @property
    def latest_values(self) -> dict[str, float]:
        """This process's scalars from the last update. With `on_nonfinite="off"`, from the last printed one."""
        if self._updater.guard.is_on:
            self._reporter.averages.fold()
        return self._measures.finish(dict(self._reporter.averages.latest))

    @property
    def best(self) -> dict[str, Any] | None:
        """The best result so far: its `name`, `mode`, `value`, `step`, `epoch` and `file`."""
        return self._saver.keeper.best

    def get_hook(self, cls: type[T], default: Any = _NO_DEFAULT) -> T:
        found = next((hook for hook in self._hooks.hooks if isinstance(hook, cls)), default)
        if found is _NO_DEFAULT:
            raise KeyError(f"The trainer has no {cls.__name__}, only {[type(h).__name__ for h in self._hooks.hooks]}.")
        return found

    def describe_hooks(self) -> str:
        """Who listens to each event, in the order in which they are called."""
        return self._hooks.describe()

    def get_train_dataloader(
        self, samples: Any = None, *old: Any, verbose: bool = True, training_assets: Any = None
    ) -> Any:
        """The model's loader for these samples. Coqui's trainer 0.3 put the assets first."""
        return self._conventions.data_loader(self.config, old[0] if old else samples, False, verbose)

    def get_eval_dataloader(
        self, samples: Any = None, *old: Any, verbose: bool = True, training_assets: Any = None
    ) -> Any:
        return self._conventions.data_loader(self.config, old[0] if old else samples, True, verbose)
