"""Sharding a model over the processes with FSDP2."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from trainer.config import TrainerConfig
from trainer.errors import CheckpointError, SettingError
from trainer.parallel.processes import Processes
from trainer.parallel.reducers import Reducer
from trainer.parallel.strategy import Feature, Strategy

log = logging.getLogger("trainer")

T = TypeVar("T")

_REFUSED_PARTS = {
    Feature.BUILT_OPTIMIZER: "an optimizer built before sharding (name it, or use get_optimizer)",
    Feature.MANUAL_UPDATE: "a custom optimize",
    Feature.SEVERAL_OPTIMIZERS: "several optimizers",
}
_REFUSED_CALLS: dict[Feature, tuple[type[Exception], str]] = {
    Feature.TRIAL_UPDATES: (ValueError, 'sharding="fsdp" cannot be combined with the batch-size finder or find_lr.'),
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
        'With sharding="fsdp" every step must return a loss. Give the batch a weight of 0 instead.',
    ),
}


def _refusal(reason: str) -> SettingError:
    return SettingError(f'sharding="fsdp" cannot be combined with {reason}.')


class FsdpAlone(Strategy):
    """Sharding on one process. Nothing is split, but the job is held to the settings that several would need."""

    allows_fused_kernels = False

    def __init__(self, processes: Processes, config: TrainerConfig, device: torch.device) -> None:
        super().__init__(processes)
        self._config = config
        self._device = device

    def require(self, feature: Feature) -> None:
        if feature in _REFUSED_PARTS:
            raise _refusal(_REFUSED_PARTS[feature])

    def prepare(self, model: nn.Module) -> None:
        config = self._config
        if config.use_grad_scaler or (config.mixed_precision and config.precision == "fp16"):
            raise _refusal("fp16 or a scaler (use bf16)")
        if config.compile or config.channels_last or config.model_param_stats:
            raise _refusal("compile, channels_last or model_param_stats")
        self._shard(model)

    def _shard(self, model: nn.Module) -> None:
        log.info("With one process there is nothing to shard.")


class Fsdp(FsdpAlone):
    """Each process holds a slice of every parameter, gradient and optimizer state."""

    splits_weights = True

    def require(self, feature: Feature) -> None:
        super().require(feature)
        error, message = _REFUSED_CALLS[feature]
        raise error(message)

    def _shard(self, model: nn.Module) -> None:
        """Each repeated block is a unit of its own, and the rest goes with the model."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

        if any(each.ndim == 0 for each in model.parameters()):
            raise _refusal("a parameter without dimensions (give it the shape [1])")
        self.mesh = init_device_mesh(self._device.type, (self.processes.world_size,))
        owners = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
        for block in _blocks(model):
            if all(owners[id(each)] == 1 for each in block.parameters()):  # tied weights must stay in one unit
                fully_shard(block, mesh=self.mesh)
        fully_shard(model, mesh=self.mesh)
        # FSDP gathers the weights when the model is called. A step that bypasses `forward` is run through this instead.
        vars(model)["_run_gathered"] = lambda step, batch: step(batch)
        register_fsdp_forward_method(model, "_run_gathered")

    def around_step(self, model: nn.Module, step: Callable[[Any], T]) -> Callable[[Any], T]:
        return lambda batch: vars(model)["_run_gathered"](step, batch)

    def after_evaluation(self, model: nn.Module) -> None:
        for module in model.modules():
            if callable(reshard := getattr(type(module), "reshard", None)):
                reshard(module)

    def reducer(self, model: nn.Module, parameters: Callable[[], list[Tensor]], single_backward: bool) -> Reducer:
        return _InEachBackward()


class _InEachBackward(Reducer):
    """FSDP reduces in every backward pass by itself."""

    in_flight = True


def _blocks(module: nn.Module) -> list[nn.Module]:
    found = []
    for child in module.children():
        callable_block = type(child).forward is not nn.Module.forward and any(True for _ in child.parameters())
        found += [child] if isinstance(module, nn.ModuleList | nn.Sequential) and callable_block else _blocks(child)
    return found
