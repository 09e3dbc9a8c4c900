"""Sharding a model over the processes with FSDP2."""

import logging
import os
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from trainer.config import TrainerConfig, autocast_precision
from trainer.core.batches import map_tensors
from trainer.core.torch_internals import is_view
from trainer.errors import CheckpointError, SettingError
from trainer.parallel.blocks import blocks_of
from trainer.parallel.meta import MetaModel
from trainer.parallel.processes import Processes
from trainer.parallel.reducers import Reducer
from trainer.parallel.strategy import Feature, Strategy

log = logging.getLogger("trainer")

T = TypeVar("T")

_REFUSED_PARTS = {
    Feature.BUILT_OPTIMIZER: "an optimizer built before sharding (name it, or pass a function of the model)",
    Feature.MANUAL_UPDATE: "a custom optimize",
    Feature.SEVERAL_OPTIMIZERS: "several optimizers",
    Feature.TRAINED_CRITERION: "a criterion that has parameters to train (move them into the model)",
}
_REFUSED_CALLS: dict[Feature, tuple[type[Exception], str]] = {
    Feature.TRIAL_UPDATES: (
        ValueError,
        "Sharding (fsdp or hsdp) cannot be combined with the batch-size finder or find_lr.",
    ),
    Feature.SINGLE_FILE: (
        CheckpointError,
        "A sharded model cannot be saved with model.save. Use trainer.save(folder).",
    ),
    Feature.MAIN_PROCESS_PASS: (
        RuntimeError,
        "A sharded model needs all processes, and this code runs on the main one only.",
    ),
    Feature.STEP_WITHOUT_LOSS: (
        ValueError,
        "With sharding (fsdp or hsdp) every step must return a loss. Give the batch a weight of 0 instead.",
    ),
}


class FsdpAlone(Strategy):
    """Sharding on one process. Nothing is split, but the job is held to the settings that several would need."""

    compiles_blocks = True

    def __init__(self, processes: Processes, config: TrainerConfig, device: torch.device) -> None:
        super().__init__(processes)
        self._config = config
        self._device = device

    def require(self, feature: Feature) -> None:
        if feature in _REFUSED_PARTS:
            raise self._refusal(_REFUSED_PARTS[feature])

    def _refusal(self, reason: str) -> SettingError:
        return SettingError(f'sharding="{self._config.sharding}" cannot be combined with {reason}.')

    def prepare(self, model: nn.Module, meta: MetaModel | None) -> None:
        config = self._config
        if config.use_grad_scaler or autocast_precision(config) == "fp16":
            raise self._refusal("fp16 or a scaler (use bf16)")
        if config.channels_last or config.model_param_stats:
            raise self._refusal("channels_last or model_param_stats")
        self._shard(model, meta)

    def _shard(self, model: nn.Module, meta: MetaModel | None) -> None:
        log.info("With one process there is nothing to shard.")
        super().prepare(model, meta)


class Fsdp(FsdpAlone):
    """Each process holds a slice of every parameter, gradient and optimizer state."""

    splits_weights = True

    def require(self, feature: Feature) -> None:
        super().require(feature)
        error, message = _REFUSED_CALLS[feature]
        raise error(message)

    def _shard(self, model: nn.Module, meta: MetaModel | None) -> None:
        """Each repeated block is a unit of its own, and the rest goes with the model."""
        from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

        if any(each.ndim == 0 for each in model.parameters()):
            raise self._refusal("a parameter without dimensions (give it the shape [1])")
        self.mesh = self._make_mesh()
        settings = {"mesh": self.mesh, "mp_policy": self._precision(model)}
        owners = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
        untied = [each for each in blocks_of(model) if all(owners[id(own)] == 1 for own in each.parameters())]
        for block in blocks_of(model):
            if meta is not None:
                meta.fill(block)
            if block in untied:  # tied weights must stay in one unit
                block.register_forward_hook(_without_views)
                fully_shard(block, **settings)
        if meta is not None:
            meta.fill_rest(self.processes, self.mesh.get_local_rank(self.mesh.ndim - 1))
        fully_shard(model, **settings)
        # FSDP gathers the weights when the model is called. A step that bypasses `forward` is run through this instead.
        vars(model)["_run_gathered"] = lambda step, batch: step(batch)
        register_fsdp_forward_method(model, "_run_gathered")

    def _make_mesh(self) -> Any:
        from torch.distributed.device_mesh import init_device_mesh

        count = size = self.processes.world_size
        if self._config.sharding == "hsdp":
            size = self._config.shard_size or int(os.environ.get("LOCAL_WORLD_SIZE", count))
        if count % size:
            raise SettingError(f"shard_size={size} does not divide the {count} processes into equal groups.")
        self.replicas = count // size
        if self.replicas == 1:
            return init_device_mesh(self._device.type, (count,))
        return init_device_mesh(self._device.type, (self.replicas, size), mesh_dim_names=("replicate", "shard"))

    def _precision(self, model: nn.Module) -> Any:
        """Gather in bf16, and reduce in fp32. Where a kernel needs fp32 weights, autocast alone does the work."""
        from torch.distributed.fsdp import MixedPrecisionPolicy

        norms = (nn.LayerNorm, nn.GroupNorm) if self._device.type == "cpu" else ()
        needs_fp32 = any(isinstance(each, norms) or hasattr(each, "running_mean") for each in model.modules())
        if not autocast_precision(self._config) or needs_fp32:
            return MixedPrecisionPolicy()
        return MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)

    def around_step(self, model: nn.Module, step: Callable[[Any], T]) -> Callable[[Any], T]:
        return lambda batch: vars(model)["_run_gathered"](step, batch)

    def after_evaluation(self, model: nn.Module) -> None:
        for module in model.modules():
            if callable(reshard := getattr(type(module), "reshard", None)):
                reshard(module)

    def reducer(self, model: nn.Module, parameters: Callable[[], list[Tensor]], single_backward: bool) -> Reducer:
        return _InEachBackward()


def _without_views(block: nn.Module, inputs: object, output: Any) -> Any:
    """FSDP gathers for backward in a hook on the output, and a view loses its hooks when it is changed in place."""

    def own(leaf: Any) -> Any:
        return leaf.clone() if isinstance(leaf, Tensor) and leaf.requires_grad and is_view(leaf) else leaf

    return map_tensors(output, own)


class _InEachBackward(Reducer):
    """FSDP reduces in every backward pass by itself."""

    in_flight = True
