"""Giving a new trainer the run that it continues, or the weights that it starts from."""

import logging
from collections.abc import Collection

import torch

from trainer.build.placing import take_weights_from_main
from trainer.core import rng, storage
from trainer.core.events import EVENTS_FILE, STARTS_FILE
from trainer.export import adapter_base
from trainer.logging.files import JSONL_FILE
from trainer.optim.rates import base_rate
from trainer.parallel.meta import MetaModel
from trainer.parts import Parts
from trainer.run.restore import best_to_beat, restore_weights
from trainer.settings.privacy import without_secrets

log = logging.getLogger("trainer")


def restore(parts: Parts, meta_model: MetaModel | None) -> None:
    launch, args, store, processes = parts.launch, parts.run.args, parts.checkpointer.store, parts.run.processes
    parts.start_events.start_construction()
    parts.held_modules.note_base()
    if launch.checkpoint_path is not None:
        _continue_from(parts, launch.checkpoint_path)
    elif args.restore_path:
        _restore_weights(parts, args.restore_path, meta_model.to_load if meta_model else ())
    if meta_model is not None:
        meta_model.check(processes)
    if launch.checkpoint_path is None:
        parts.model_weights.note_base(args.restore_path)
    if args.best_path and store.best is None:
        store.best = best_to_beat(args.best_path, parts.target, launch.foreign.best_in)
    parts.start_events.end_construction(continued=launch.checkpoint_path is not None)
    launch.hold_model_settings()
    if launch.checkpoint_path is None and processes.is_distributed:
        _start_alike(parts)


def _start_alike(parts: Parts) -> None:
    """All processes get the main one's weights, and each its own dropout and augmentation."""
    run = parts.run
    take_weights_from_main(parts)
    held = [each for module in parts.held_modules.found().values() for each in module.state_dict().values()]
    run.processes.broadcast_tensors([*parts.outside_parameters.state_dict(), *filter(torch.is_tensor, held)])
    if not run.processes.is_main:
        rng.seed_all(rng.derive_seed(run.config.training_seed, run.processes.rank), run.device)


def _restore_weights(parts: Parts, path: str, needed: Collection[str] = ()) -> None:
    restore_weights(parts.model, path, parts.adapter.tensors_to_skip(parts.run.config), parts.strategy, needed)


def _continue_from(parts: Parts, path: str) -> None:
    launch = parts.launch
    saved = launch.read_checkpoint(path, parts.strategy.mesh, parts.optimization.count, parts.target)
    log.info("Continuing from %s.", storage.without_credentials(path))
    if launch.is_branching:
        logs = [JSONL_FILE, parts.run.trainer().trainer_csv_log_file, EVENTS_FILE, STARTS_FILE]
        path = launch.branch_off(path, saved, logs)
        launch.processes.on_main(lambda: parts.events.keep_before(saved["step"]))
    if base := parts.model_weights.base_to_restore(saved, launch.args.restore_path):
        _restore_weights(parts, base)
    parts.model_weights.note_base(base)
    built_rate = base_rate(parts.optimization)
    with adapter_base.following(parts.model, saved):
        parts.checkpointer.load(saved, path, launch.continues_in_place)
    changes = launch.changes_since(saved)
    for name, pair in changes.items():
        log.info("Changed on continuing: %s, from %.80r to %.80r.", name, *without_secrets(list(pair), name))
    parts.finished.note_changes(changes)
    if launch.has_new_flag("lr") or "lr" in parts.optimizer_state.changed:
        parts.commands.overrule(built_rate, parts.optimizer_state.has_other_rate)
    # A kill may have come before a best model's copy.
    if launch.is_branching or storage.split(path)[1].startswith("best_model_"):
        launch.processes.on_main(parts.checkpointer.store.point_at_best)
    if launch.is_branching:  # it is whole from here on
        launch.processes.on_main(launch.write_settings)
