"""From the constructor's arguments to what is trained, on what, and how."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from torch import nn

from trainer.build import optimizers, placing, steps
from trainer.build.collator import settle_columns
from trainer.context import STEP_METHODS, RunContext
from trainer.core import rng
from trainer.core.methods import takes_positional
from trainer.core.one_or_many import OneOrMany
from trainer.core.state import RunState
from trainer.engine.adapter import NOT_GIVEN
from trainer.engine.criteria import checked_criteria
from trainer.engine.labels import Labels
from trainer.errors import SettingError, nearest
from trainer.hooks import BaseHook, ProgressBarHook
from trainer.hooks.dispatcher import Dispatcher
from trainer.huggingface.generation import TEXT_KEYS, Generation, check_task
from trainer.logging.dashboards import check_dashboards
from trainer.parallel import environment
from trainer.parallel.meta import MetaModel
from trainer.parts import Parts
from trainer.run.datasets import Datasets, GivenData
from trainer.run.durations import Durations
from trainer.run.finished import describe_job
from trainer.run.length import RunLength
from trainer.run.stateful import GivenState
from trainer.run.unused_flags import UnreadSettings
from trainer.scoring.metric_set import MetricSet
from trainer.scoring.target import Target
from trainer.tasks import GeneratingTask, LanguageModel, Task

if TYPE_CHECKING:
    from trainer.base import BaseTrainer


@dataclass(frozen=True)
class Given:
    """Those of the constructor's arguments from which parts are made."""

    model: nn.Module  # with any wrapper
    train: GivenData
    evaluation: GivenData
    task: Any
    train_step: Any
    eval_step: Any
    predict_step: Any
    evaluate_fn: Any
    stateful: Any
    criterion: Any
    metrics: Any
    optimizer: Any
    lr_scheduler: Any
    hooks: Iterable[BaseHook] | BaseHook
    callbacks: Mapping[str, Any] | None
    dashboards: Any
    console: Any


class JobFacts(NamedTuple):
    """What the rest of the building needs to know of the job."""

    checksums: dict[str, int]  # by which a finished run is told from another job
    meta_model: MetaModel | None
    unread: UnreadSettings
    generation: Generation | None


def check_arguments(given: Given) -> None:
    if not isinstance(given.model, nn.Module):
        raise SettingError(f"model must be a torch.nn.Module, not {given.model!r:.80}.")
    if given.evaluate_fn is not None and not (callable(given.evaluate_fn) and takes_positional(given.evaluate_fn, 1)):
        raise SettingError("evaluate_fn must be a function of the trainer.")
    if given.task is not None and not isinstance(given.task, Task):
        raise SettingError(f"task must be a Task object, such as Classifier(), not {given.task!r:.80}.")
    pairs = [{name: getattr(given, name) for name in ("task", other)} for other in ("train_step", "criterion")]
    for group in (given.train.by_argument("train"), given.evaluation.by_argument("eval"), *pairs):
        if len(present := [name for name, value in group.items() if value is not None]) > 1:
            raise SettingError(f"{' and '.join(present)} conflict. Pass only one of them.")


def make_context(parts: Parts, trainer: "BaseTrainer") -> None:
    """Once the launch has settled the settings."""
    launch, state, cls = parts.launch, RunState(), type(trainer)
    ours = next(each for each in cls.__mro__ if each.__module__.startswith("trainer."))
    parts.run = RunContext(
        trainer=cast("Callable[[], BaseTrainer]", weakref.ref(trainer)),
        overridden=frozenset(name for name in STEP_METHODS if getattr(cls, name) is not getattr(ours, name)),
        args=launch.args,
        config=launch.config,
        processes=launch.processes,
        device=launch.device,
        has_old_maths=launch.has_old_maths,
        state=state,
    )
    parts.hooks = Dispatcher(parts.run)
    parts.generators = rng.GlobalGenerators(
        launch.device, lambda rank: rng.derive_seed(launch.config.training_seed, rank, state.steps_done)
    )


def make_job(parts: Parts, given: Given) -> JobFacts:
    run, launch, model = parts.run, parts.launch, parts.model
    if given.dashboards is None or isinstance(given.dashboards, str):
        check_dashboards(given.dashboards or run.config.dashboard_logger)
    parts.datasets = Datasets(run, launch, given.train, given.evaluation, parts.adapter.has_loaders())
    parts.durations = Durations(run)
    parts.length = RunLength(launch, run.state, parts.datasets.train, parts.durations)

    environment.set_backend_flags(run.config)
    if run.args.use_accelerate:
        launch.accelerator()
    rng.seed_all(run.config.training_seed, run.device)  # from here on, the model's own code may draw numbers
    parts.adapter.prepare_for_training()

    parts.criteria = _criteria(parts, given.criterion)
    parts.modules = [model, *(each.to(run.device) for each in parts.criteria if isinstance(each, nn.Module))]
    parts.given_state = GivenState(given.stateful, model, run.device)
    base = os.fspath(run.args.restore_path or "")
    checksums = describe_job(model, given.task, parts.criteria, given.train.loader, base)  # before it is wrapped
    meta_model = placing.place_model(parts, given.optimizer)

    criterion_wins = given.criterion is not None and not run.has_old_maths
    of_model = getattr(model, "task", None)
    parts.task = given.task or (of_model if isinstance(of_model, Task) and not criterion_wins else None)
    check_task(model, parts.task)

    unread = UnreadSettings(dict(parts.datasets.unread_settings))
    rate_flag = optimizers.make_optimizers(parts, given.optimizer, unread)
    parts.labels = labels = Labels(model, parts.task, run.has_old_maths)
    parts.metrics = _metrics(parts, given.metrics, labels)
    parts.target = _target(parts)
    optimizers.make_optimization(parts, given.lr_scheduler, unread)
    rate_flag.apply(parts.optimization)
    if launch.checkpoint_path is None:
        parts.length.choose_units(parts.optimization.schedules)

    generation = steps.make_step(parts, given.model, given.train_step, given.eval_step, criterion_wins)
    _add_hooks(parts, given)
    steps.make_predict_step(parts, given.predict_step)
    settle_columns(parts)
    steps.check_evaluation(parts, has_evaluate_fn=given.evaluate_fn is not None)
    return JobFacts(checksums, meta_model, unread, generation)


def _criteria(parts: Parts, given: Any) -> OneOrMany:
    adapter = parts.adapter

    def of_model() -> OneOrMany:
        own = adapter.ask("get_criterion")
        return OneOrMany.of(None if own is NOT_GIVEN else own)

    return checked_criteria(parts.run.trainer()._make_part("get_criterion", of_model) if given is None else given)


def _metrics(parts: Parts, given: object, labels: Labels) -> MetricSet:
    task = parts.task
    keys = TEXT_KEYS if isinstance(task, GeneratingTask) and task.tokenizer is not None else ()
    is_language = isinstance(task, LanguageModel)
    return MetricSet(task and task.metrics(), given, parts.run.device, len(parts.optimizers), labels, keys, is_language)


def _target(parts: Parts) -> Target:
    config = parts.run.config
    name = config.target_loss or "loss"
    mode = config.target_mode or parts.metrics.stated_mode(name)
    if mode is None and parts.run.has_old_maths:
        mode = "min"
    if mode is None:
        meant = nearest(name, ["loss", *parts.metrics.names], cutoff=0.8)
        raise SettingError(
            f"Nothing says whether a higher or a lower {name} is better, so the worst model might be kept. Set "
            "target_mode='max' or 'min'." + f" Did you mean {meant!r}?" * (meant not in (None, name))
        )
    return Target(name, mode)


def _add_hooks(parts: Parts, given: Given) -> None:
    hooks = parts.hooks
    parts.adapter.add_listeners(hooks, [parts.model, *parts.criteria, *parts.optimizers])
    hooks.add_callbacks(given.callbacks)
    for hook in [given.hooks] if isinstance(given.hooks, BaseHook) else given.hooks:
        hooks.add_hook(hook)
    if parts.run.config.progress and not any(isinstance(each, ProgressBarHook) for each in hooks.hooks):
        hooks.add_hook(ProgressBarHook())
