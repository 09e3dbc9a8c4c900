"""Putting the model on its device, and spreading it over the processes."""

import logging

import torch

from trainer.core.model_record import record_of
from trainer.core.weights import is_sharded
from trainer.engine.compiled import Compiler
from trainer.optim import factories
from trainer.parallel.blocks import blocks_of, set_recomputing
from trainer.parallel.fsdp import Fsdp, FsdpAlone
from trainer.parallel.meta import MetaModel, has_meta_tensors
from trainer.parallel.strategy import Feature, Replicated, Strategy
from trainer.parts import Parts

log = logging.getLogger("trainer")


def place_model(parts: Parts, optimizer: object) -> MetaModel | None:
    """Returns what fills in a model that was built on the meta device."""
    run, model = parts.run, parts.model
    is_placed = bool(getattr(model, "hf_device_map", None))  # Transformers has spread it over devices
    meta_model = _meta_model(parts) if has_meta_tensors(model) and not is_placed else None
    if not (is_placed or meta_model):
        model.to(run.device)
    if record := record_of(model):
        record.move_to(model, run.device)
    if run.config.channels_last:
        for tensor in (each for each in model.parameters() if each.ndim == 4):
            tensor.data = tensor.data.to(memory_format=torch.channels_last)
    take_weights_from_main(parts)

    parts.strategy = strategy = _strategy(parts)
    if not (isinstance(optimizer, str | None) or factories.is_function(optimizer)):
        strategy.require(Feature.BUILT_OPTIMIZER)
    if parts.adapter.has("optimize"):
        strategy.require(Feature.MANUAL_UPDATE)
    strategy.prepare(model, meta_model)
    parts.compiler = Compiler(run.step)
    _wrap_blocks(parts)
    return meta_model


def take_weights_from_main(parts: Parts) -> None:
    modules = [*parts.modules, *parts.given_state.modules.values()]
    tensors = (tensor for module in modules for tensor in (*module.parameters(), *module.buffers()))
    parts.run.processes.broadcast_tensors(each for each in tensors if not (is_sharded(each) or each.is_meta))


def _meta_model(parts: Parts) -> MetaModel:
    """A checkpoint that leaves out frozen parameters may need those that the model's own initialisation gives."""
    launch, config = parts.launch, parts.run.config
    from_file = config.save_frozen if launch.checkpoint_path is not None else bool(launch.args.restore_path)
    return MetaModel(parts.model, launch.device, config.training_seed, from_file, parts.adapter.tensors_to_skip(config))


def _strategy(parts: Parts) -> Strategy:
    config, processes = parts.run.config, parts.run.processes
    if config.shard_size and config.sharding != "hsdp":
        log.warning('shard_size has no effect without sharding="hsdp".')
    if config.sharding != "none":
        return (Fsdp if processes.is_distributed else FsdpAlone)(processes, config, parts.run.device)
    return (Replicated if processes.is_distributed else Strategy)(processes)


def _wrap_blocks(parts: Parts) -> None:
    config, blocks = parts.run.config, blocks_of(parts.model)
    is_compiled = config.compile and parts.strategy.compiles_blocks
    if not blocks and (is_compiled or config.activation_checkpointing):
        setting = "compile, with sharding," if is_compiled else "activation_checkpointing"
        log.warning("%s has no effect: the model has no blocks in a ModuleList or Sequential.", setting)
    for block in blocks if is_compiled else ():
        vars(block)["forward"] = parts.compiler.function(block.forward)
    set_recomputing(parts.model, config.activation_checkpointing)
