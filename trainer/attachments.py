"""Making what follows the loop from outside: the monitor's threads and the observers."""

import functools

from trainer.build import Parts
from trainer.core.parts import Part, Scope
from trainer.engine.held_loss import HeldLoss
from trainer.errors import SettingError
from trainer.hooks import RollbackHook
from trainer.optim.rates import base_rate
from trainer.probes.check import CheckProbe
from trainer.probes.digests import Digests
from trainer.probes.dry_run import DryRun
from trainer.probes.ending import Ending
from trainer.probes.gradients import GradientMeter
from trainer.probes.replay import ReplayProbe
from trainer.run.drift_stop import DriftStop
from trainer.run.heartbeat import Heartbeat
from trainer.run.monitor import Monitor
from trainer.run.observer import Observer
from trainer.run.packing_watch import PackingWatch
from trainer.run.rollback import Rollback
from trainer.run.watchdog import Watchdog


def attach(parts: Parts) -> list[Observer]:
    """Returns the observers, in the order in which the loop is to call them."""
    parts.session.monitoring = _monitor(parts).watching
    packing_watch = PackingWatch(parts.defaults.packing) if parts.defaults.packing.applies else None
    drift_stop = DriftStop(parts.strategy, parts.checkpointer) if parts.launch.processes.is_distributed else None
    observers = (packing_watch, parts.sent_rate, drift_stop, _rollback(parts), _probe(parts))
    return [each for each in observers if each is not None]


def _monitor(parts: Parts) -> Monitor:
    launch, state, length = parts.launch, parts.state, parts.length
    folder, processes, control = launch.open_folder(), launch.processes, parts.control
    watchdog = Watchdog(
        launch.config, parts.clock, state, processes, folder, parts.events, control.signals, parts.stall_save
    )
    heartbeat = Heartbeat(folder, state, length, parts.reporter, parts.store) if processes.is_main else None
    look = parts.commands.look if processes.is_main and folder.is_remote else None

    def is_finished() -> bool:
        return state.is_recorded and (length.reached_setting() is not None or control.was_ended_by_hook)

    return Monitor(watchdog, heartbeat, look, is_finished)


def _rollback(parts: Parts) -> Rollback | None:
    launch, optimization = parts.launch, parts.optimization
    if not (hooks := [each for each in parts.hooks.hooks if isinstance(each, RollbackHook)]):
        return None
    if len(hooks) > 1 or optimization.count > 1:
        raise SettingError(
            "A RollbackHook must be the only one, in a run with one optimizer. A GAN's losses tell nothing."
        )
    if parts.is_manual and parts.step.evaluate is None:
        raise SettingError("RollbackHook compares losses without training, so a model with optimize needs eval_step.")
    if not parts.datasets.train.can_be_read_again:
        raise SettingError("RollbackHook goes back in the data, which a generator cannot. Pass an iterable instead.")
    if launch.order is not None and launch.order.run:  # what a rollback has undone is no part of the replayed run
        return None

    def scale_rate(factor: float) -> float:
        parts.sent_rate.set(base_rate(optimization) * factor)
        return base_rate(optimization)

    rollback = Rollback(
        hook=hooks[0],
        state=parts.state,
        processes=launch.processes,
        guard=parts.guard,
        checkpointer=parts.checkpointer,
        rewinder=parts.rewinder,
        commands=parts.commands,
        events=parts.events,
        weights=parts.model_weights,
        loss_on=HeldLoss(
            parts.evaluator, parts.overrides, optimization, parts.hooks, launch.processes, parts.is_manual
        ),
        scale_rate=scale_rate,
    )
    parts.table.add(Part("rollback", rollback, Scope.POSITION, per_rank=True))
    return rollback


def _probe(parts: Parts) -> Observer | None:
    launch, order = parts.launch, parts.launch.order
    parts.validation.is_brief = launch.is_throwaway and not (order and order.run)
    if launch.dry_run:
        return DryRun(launch, parts.state, parts.length, parts.validation, parts.checkpointer, parts.clock)
    if order is None:
        return None
    ending = Ending(order, launch.processes, parts.hooks, parts.datasets, parts.store)
    meter = GradientMeter(functools.partial(parts.trial, may_join=True), parts.modules, parts.strategy, parts.context)
    if order.run:
        return ReplayProbe(
            ending, meter, parts.model, parts.model_weights, parts.state, parts.checkpointer, parts.commands, launch
        )
    return CheckProbe(
        ending=ending,
        meter=None if parts.is_manual or launch.args.grad_accum_steps == 1 else meter,
        digests=Digests(parts.modules, parts.optimization, parts.hooks, parts.datasets.train),
        modules=parts.modules,
        optimization=parts.optimization,
        hooks=parts.hooks,
        state=parts.state,
        validation=parts.validation,
        checkpointer=parts.checkpointer,
    )
