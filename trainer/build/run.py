"""The parts that run a job and keep it, the table of its saved state, and the order of its loop hooks."""

import functools
import weakref

from torch import nn

from trainer.build.job import Given, JobFacts
from trainer.checkpoints.provenance import Provenance
from trainer.checkpoints.store import CheckpointStore
from trainer.core import rng
from trainer.core.buffers import BufferSnapshot
from trainer.core.events import EventLog
from trainer.core.methods import weakly
from trainer.core.model_record import record_of
from trainer.core.modes import TrainingModes
from trainer.core.table import Part, Scope, StateTable
from trainer.data.window import Window, WindowBuilder
from trainer.engine.cutting import Cutter
from trainer.engine.engine import Engine
from trainer.engine.evaluation import Evaluator
from trainer.engine.rank_local import RankLocalTensors
from trainer.errors import SettingError
from trainer.export.exporter import Exporter
from trainer.hooks import RollbackHook
from trainer.hooks.evaluation_weights import EvaluationWeights
from trainer.hooks.loop import LoopHook
from trainer.logging.async_dashboards import AsyncDashboards
from trainer.logging.console_logger import ConsoleLogger
from trainer.logging.dashboards import open_dashboards
from trainer.logging.files import MetricFiles
from trainer.monitors.health import Health
from trainer.monitors.heartbeat import Heartbeat
from trainer.monitors.incidents import Incidents
from trainer.monitors.preflight import Preflight
from trainer.monitors.records import Records
from trainer.monitors.rollback import Rollback
from trainer.monitors.threads import MonitorThreads
from trainer.monitors.watchdog import Watchdog
from trainer.optim.guard import Guard
from trainer.optim.modes import OptimizerModes
from trainer.optim.optimizer_state import OptimizerState
from trainer.parts import Parts
from trainer.probes.check import CheckProbe
from trainer.probes.dry_run import DryRun
from trainer.probes.exit import ProbeExit
from trainer.probes.replay import ReplayProbe
from trainer.run.checkpointer import Checkpointer
from trainer.run.commands import Commands
from trainer.run.control import Control
from trainer.run.epochs import Epochs
from trainer.run.evaluations import EvaluationRunner
from trainer.run.feeder import Feeder, StallSave
from trainer.run.finished import FinishedRun
from trainer.run.given_rate import SentRate
from trainer.run.held_modules import HeldModules
from trainer.run.late_read import LateRead
from trainer.run.model_state import AboutModel, CriterionWeights, OutsideParameters, TrainableFlags, Weights
from trainer.run.reporter import Reporter
from trainer.run.rewind import Rewinder
from trainer.run.scores import Scores
from trainer.run.session import Session
from trainer.run.start_events import StartEvents


def make_run(parts: Parts, given: Given, job: JobFacts) -> None:
    """Makes the run folder, unless the run goes on in one."""
    launch = parts.launch
    parts.events = EventLog(launch.open_folder().local)
    if launch.checkpoint_path is None:
        launch.open_log()
        launch.processes.on_main(launch.write_settings)
    _make_engine(parts)
    parts.datasets.generating = weakly(parts.engine.generating)
    _make_reporter(parts, given)
    _make_checkpointer(parts)
    _make_loop(parts, given, job)
    _attach_loop_hooks(parts)
    _lend_state_to_model(parts)


def _state_table(parts: Parts, store: CheckpointStore) -> StateTable:
    """All that a checkpoint holds. A new piece of state is a `Stateful` class and a line here."""
    run, guard = parts.run, parts.engine.guard
    table = [
        Part(Weights.KEYS, parts.model_weights, Scope.LEARNED),
        Part("criteria", parts.criterion_weights, Scope.LEARNED),
        Part("held_modules", parts.held_modules, Scope.LEARNED),
        Part(TrainableFlags.KEYS, parts.trainable_flags, Scope.LEARNED),
        Part(OptimizerState.KEYS, parts.optimizer_state, Scope.LEARNED),
        Part("outside_parameters", parts.outside_parameters, Scope.LEARNED),
        Part("hooks", parts.hooks, Scope.LEARNED),
        Part("guard", guard, Scope.LEARNED),
        Part("spikes", guard.spikes, Scope.LEARNED),
        Part("failures", guard.failures, Scope.LEARNED),
        Part("tensors", parts.rank_local, Scope.LEARNED, per_rank=True, overlay=True),
        Part("hooks", parts.hooks.per_rank, Scope.LEARNED, per_rank=True, overlay=True),
        Part("stateful", parts.given_state, Scope.LEARNED, per_rank=True),
        Part("state", run.state, Scope.POSITION),
        Part("rng", parts.generators, Scope.POSITION, per_rank=True),
        Part("data", parts.datasets.train, Scope.POSITION, per_rank=True),
        Part("data_record", parts.datasets.record, Scope.POSITION, per_rank=True),
        Part("averages", parts.reporter.averages, Scope.POSITION, per_rank=True),
        Part("weighing", parts.losses.reader, Scope.POSITION, per_rank=True),
        Part("skipping", parts.skipper, Scope.POSITION, per_rank=True),
        Part("pieces", parts.engine.cutter, Scope.POSITION, per_rank=True),
        Part("fields", parts.counter, Scope.POSITION, per_rank=True),
        Part("problem", parts.labels.problem, Scope.POSITION, per_rank=True),
        Part("shapes", parts.compiler, Scope.POSITION, per_rank=True),
        Part("about_model", AboutModel(parts.model, run.device), Scope.RECORD),
        Part("training_seconds", parts.durations, Scope.RECORD),
        Part("provenance", parts.provenance, Scope.RECORD),
        Part("last_record", parts.reporter.metric_files, Scope.RECORD),
        Part("keeper", store, Scope.RECORD),
    ]
    return StateTable(table, run.processes.rank, run.processes.world_size)


def _attach_loop_hooks(parts: Parts) -> None:
    """All that follows the loop, in the order in which it hears of each event. A new feature is a line here."""
    engine = parts.engine
    hooks: list[LoopHook | None] = [
        parts.commands,
        parts.durations,
        parts.length,
        parts.incidents,
        parts.evaluations,
        parts.reporter,
        parts.control,
        parts.start_events,
        Health(engine, parts.checkpointer, parts.datasets.train),
        parts.sent_rate,
        _rollback(parts),
        _probe(parts),
        Records(engine, parts.launch, parts.length, parts.checkpointer, parts.provenance),
        Preflight(engine, parts.length),
        parts.model_weights,
    ]
    parts.loop_hooks = [each for each in hooks if each is not None]
    for hook in parts.loop_hooks:
        parts.hooks.attach(hook)


def _make_engine(parts: Parts) -> None:
    run, model, step, optimization = parts.run, parts.model, parts.step, parts.optimization
    guard, cutter = Guard(optimization, run.config, run.processes), Cutter(run, parts.counter)
    parts.incidents = Incidents(run, parts.events, guard, cutter, model, parts.launch.open_folder().path)
    labels = parts.labels
    modules = [*parts.modules, *parts.given_state.modules.values()]
    alive: Parts = weakref.proxy(parts)

    def preview_labels(window: Window) -> None:
        if not run.state.updates_done:
            labels.preview(window, run.processes)

    on_weighed = preview_labels if parts.metrics.has_classes else None
    single_backward = step.shares_loss is True and not (parts.adapter.edits_losses or step.is_manual)
    parts.engine = Engine(
        run=run,
        modules=modules,
        step=step,
        adapter=parts.adapter,
        optimization=optimization,
        strategy=parts.strategy,
        reducer=parts.strategy.reducer(model, optimization.all_parameters, single_backward),
        guard=guard,
        hooks=parts.hooks,
        metrics=parts.metrics,
        windows=WindowBuilder(run, parts.counter, parts.incidents.record_unreadable, on_weighed),
        losses=parts.losses,
        packing=parts.packing,
        readers=parts.readers,
        skipper=parts.skipper,
        cutter=cutter,
        buffers=BufferSnapshot(modules),
        runs_steps_once=parts.given_state.may_record_steps,
        has_synced_norms=any(isinstance(each, nn.SyncBatchNorm) for each in model.modules()),
        has_dropout_of_cudnn=rng.has_dropout_of_cudnn(parts.modules, run.device),
        may_have_requests=functools.partial(_may_have_requests, alive),
        may_read_late=lambda window: alive.late_read.is_possible_after(window),
    )


def _may_have_requests(parts: Parts) -> bool:
    """Asked just before an optimizer steps: whether there is a request, or user code to come that may make one."""
    user_code = "optimization_step" in parts.run.overridden or parts.hooks.listens("after_update", "after_step")
    return user_code or parts.reporter.is_due or parts.control.has_requests()


def _make_reporter(parts: Parts, given: Given) -> None:
    launch, is_main = parts.launch, parts.run.processes.is_main
    folder = launch.open_folder().local
    files = MetricFiles(folder if is_main else None, parts.run.trainer().trainer_csv_log_file)
    has_dashboards = is_main and not launch.is_throwaway
    dashboards = open_dashboards(launch.config, folder, given.dashboards) if has_dashboards else AsyncDashboards()
    console = given.console or ConsoleLogger()
    parts.reporter = Reporter(parts.engine, launch, parts.length, parts.durations, console, files, dashboards)


def _make_checkpointer(parts: Parts) -> None:
    may_read_rate = parts.has_named_optimizer or not parts.has_given_optimizer
    config, model, modules, optimization = parts.run.config, parts.model, parts.modules, parts.optimization
    parts.optimizer_state = OptimizerState(optimization, modules, config.lr, may_read_rate)
    parts.optimizer_modes = OptimizerModes(list(parts.optimizers), model)
    parts.model_weights = Weights(model, config)
    parts.criterion_weights = CriterionWeights(modules)
    parts.evaluation_weights = EvaluationWeights(model, parts.hooks, parts.optimizer_modes)
    parts.held_modules = HeldModules(modules, parts.given_state.modules, config)
    parts.outside_parameters = OutsideParameters(modules, optimization)
    parts.rank_local = RankLocalTensors(parts.engine.modules, optimization, parts.strategy)
    parts.trainable_flags = TrainableFlags(model)
    parts.provenance = Provenance()
    folder, is_sharded = parts.launch.open_folder(), parts.strategy.splits_weights
    store = CheckpointStore(folder, config, parts.run.processes, is_sharded, parts.reporter.flush_logs)
    parts.table = _state_table(parts, store)
    parts.checkpointer = Checkpointer(
        engine=parts.engine,
        launch=parts.launch,
        table=parts.table,
        store=store,
        target=parts.target,
        weights=parts.evaluation_weights,
        model_weights=parts.model_weights,
    )


def _make_loop(parts: Parts, given: Given, job: JobFacts) -> None:
    run, launch, engine, hooks, datasets = parts.run, parts.launch, parts.engine, parts.hooks, parts.datasets
    checkpointer, reporter, folder = parts.checkpointer, parts.reporter, launch.open_folder()
    alive: Parts = weakref.proxy(parts)

    parts.sent_rate = SentRate(parts.optimization, parts.optimizer_state)
    parts.commands = Commands(run, folder, parts.events, parts.sent_rate.set, parts.optimization.count)
    parts.control = control = Control(
        run,
        hooks,
        checkpointer,
        parts.commands,
        parts.length,
        parts.durations,
        engine.guard,
        lambda: alive.evaluations.is_scheduled,
    )
    parts.finished = FinishedRun(launch, run.state, parts.length, datasets, parts.optimizer_state, job.checksums)
    parts.table.add(Part("job", parts.finished, Scope.RECORD))
    parts.rewinder = Rewinder(launch, control, checkpointer, reporter, parts.generators, datasets.train, hooks)

    parts.evaluator = Evaluator(engine, parts.rank_local, parts.evaluation_weights)
    parts.evaluations = EvaluationRunner(
        engine,
        parts.evaluator,
        datasets.eval,
        control,
        checkpointer,
        reporter,
        parts.durations,
        job.generation,
        given.evaluate_fn,
    )
    parts.scores = Scores(run, parts.target, parts.evaluations, parts.optimization, checkpointer, reporter)

    parts.modes = TrainingModes(parts.modules, parts.optimization.all_parameters, parts.adapter.trains_all_modules)
    parts.start_events = StartEvents(
        hooks=hooks,
        table=parts.table,
        generators=parts.generators,
        state=run.state,
        flags=parts.trainable_flags,
        modes=parts.modes,
        optimizer_modes=parts.optimizer_modes,
        train_data=datasets.train,
        control=control,
    )
    parts.epochs = Epochs(
        engine=engine,
        start_events=parts.start_events,
        scores=parts.scores,
        checkpointer=checkpointer,
        reporter=reporter,
        data_record=datasets.record,
        optimizer_state=parts.optimizer_state,
        rank_local=parts.rank_local,
    )
    parts.late_read = LateRead(engine, control, reporter)
    stall_save = StallSave(run, checkpointer, parts.table, folder, parts.late_read)
    parts.feeder = Feeder(engine, datasets.train, control, checkpointer, stall_save, parts.durations, parts.late_read)
    parts.session = Session(
        engine=engine,
        launch=launch,
        control=control,
        length=parts.length,
        checkpointer=checkpointer,
        reporter=reporter,
        evaluations=parts.evaluations,
        scores=parts.scores,
        start_events=parts.start_events,
        generators=parts.generators,
        watcher=_monitor_threads(parts, stall_save),
        closers=[
            run.step.release_batch,
            datasets.train.close,
            datasets.eval.close,
            checkpointer.store.writer.release,
            reporter.close_logs,
        ],
    )


def _monitor_threads(parts: Parts, stall_save: StallSave) -> MonitorThreads:
    state, length, control, is_main = parts.run.state, parts.length, parts.control, parts.run.processes.is_main
    folder = parts.launch.open_folder()
    watchdog = Watchdog(parts.run, folder, parts.events, control.signals, stall_save)
    heartbeat = Heartbeat(folder, state, length, parts.reporter, parts.checkpointer.store) if is_main else None
    look = parts.commands.look if is_main and folder.is_remote else None

    def is_finished() -> bool:
        return state.is_recorded and (length.reached_setting() is not None or control.was_ended_by_hook)

    return MonitorThreads(watchdog, heartbeat, look, is_finished)


def _rollback(parts: Parts) -> Rollback | None:
    if not (hooks := [each for each in parts.hooks.hooks if isinstance(each, RollbackHook)]):
        return None
    if len(hooks) > 1 or parts.optimization.count > 1:
        raise SettingError(
            "A RollbackHook must be the only one, in a run with one optimizer. A GAN's losses tell nothing."
        )
    if parts.step.is_manual and parts.step.evaluate is None:
        raise SettingError("RollbackHook compares losses without training, so a model with optimize needs eval_step.")
    if not parts.datasets.train.can_be_read_again:
        raise SettingError("RollbackHook goes back in the data, which a generator cannot. Pass an iterable instead.")
    if parts.launch.probe is not None and parts.launch.probe.run:
        return None  # what a rollback has undone is no part of the replayed run
    rollback = Rollback(
        hook=hooks[0],
        engine=parts.engine,
        evaluator=parts.evaluator,
        checkpointer=parts.checkpointer,
        rewinder=parts.rewinder,
        commands=parts.commands,
        events=parts.events,
        weights=parts.model_weights,
        sent_rate=parts.sent_rate,
    )
    parts.table.add(Part("rollback", rollback, Scope.POSITION, per_rank=True))
    return rollback


def _probe(parts: Parts) -> LoopHook | None:
    launch, request = parts.launch, parts.launch.probe
    parts.evaluations.is_brief = launch.is_throwaway and not (request and request.run)
    if launch.dry_run:
        return DryRun(parts)
    if request is None:
        return None
    return (ReplayProbe if request.run else CheckProbe)(ProbeExit(request, parts), parts)


def _lend_state_to_model(parts: Parts) -> None:
    """For `TrainerModel.save`. The model must not keep the parts alive, so they leave it a last state as they go."""
    if (record := record_of(parts.model)) is None:
        return
    alive: Parts = weakref.proxy(parts)
    record.earlier_history = record.earlier_history + record.history
    record.history = parts.run.state.history
    record.training_state = lambda model: alive.checkpointer.single_file(alive.control.is_in_step)(model)
    parts.training_state = record.training_state


def make_exporter(parts: Parts) -> Exporter:
    return Exporter(
        args=parts.launch.args,
        config=parts.run.config,
        model=parts.model,
        state=parts.run.state,
        target=parts.target,
        optimization=parts.optimization,
        optimizer_state=parts.optimizer_state,
        weights=parts.evaluation_weights,
        strategy=parts.strategy,
        folder=parts.launch.open_folder(),
        store=parts.checkpointer.store,
        provenance=parts.provenance,
    )
