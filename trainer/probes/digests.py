"""Checksums of a run's state, by which two launches are compared."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from trainer.core import serialization
from trainer.core.checksums import checksum, has_checksum
from trainer.core.modes import trained_state
from trainer.data.loaders import LazyLoader
from trainer.data.source import has_state
from trainer.hooks.dispatcher import Dispatcher
from trainer.optim.optimization import Optimization

_SMALL = 1 << 12  # elements


def digest(state: Any) -> int:
    """It does not depend on what a checkpoint changes: the order of keys, or the kind of a sequence."""

    def of_tensor(tensor: torch.Tensor, where: str) -> object:
        tensor = tensor.to_dense() if tensor.is_sparse else tensor
        return checksum(tensor) if has_checksum(tensor) else None

    def ordered(value: Any) -> Any:
        if isinstance(value, Mapping):
            pairs = ((str(key), ordered(item)) for key, item in value.items())
            items = sorted(pairs, key=lambda pair: pair[0])
            return sorted(map(str, value["data"])) if value.get(serialization.TAG) == "set" else items
        return [ordered(item) for item in value] if isinstance(value, list | tuple) else value

    return zlib.crc32(ascii(ordered(serialization.encode(state, tensor=of_tensor))).encode())


class Digests:
    """With sharding, every process must ask."""

    def __init__(
        self, modules: list[nn.Module], optimization: Optimization, hooks: Dispatcher, data: LazyLoader
    ) -> None:
        self._modules = modules
        self._optimization = optimization
        self._hooks = hooks
        self._data = data

    def tensors(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for place, module in enumerate(self._modules):
            prefix = f"{type(module).__name__}." if place else ""
            found |= {prefix + name: digest(value) for name, value in trained_state(module).items()}
        return found

    def state(self) -> dict[str, Any]:
        optimizers = [(each.state_dict(), each.param_groups) for each in self._optimization.optimizers]
        learnt = [(state.get("state"), [group.get("lr") for group in groups]) for state, groups in optimizers]
        hooks = {name.partition("#")[0]: 0 for name in self._hooks.state_dict() if " " not in name}
        for name, state in self._hooks.state_dict().items():
            if (label := name.partition("#")[0]) in hooks:
                hooks[label] = digest([hooks[label], state])
        return {"tensors": self.tensors(), "optimizer": digest(learnt), "hooks": hooks, "attributes": self.attributes()}

    def attributes(self) -> dict[str, int]:
        """Numbers that objects of the user's keep outside any checkpoint. They explain a finding, and make none."""
        loader = self._data.loader
        data = [getattr(loader, name, None) for name in ("dataset", "collate_fn")]
        owners = [*self._hooks.hooks, *(each for module in self._modules for each in module.modules())]
        found: dict[str, list[Any]] = {}
        for owner in [*owners, *(each for each in data if not has_state(each))]:
            if type(owner).__module__.partition(".")[0] not in ("torch", "trainer"):
                for name, value in getattr(owner, "__dict__", {}).items():
                    if isinstance(value, int | float) or (type(value) is torch.Tensor and value.numel() < _SMALL):
                        found.setdefault(f"{type(owner).__name__}.{name}", []).append(value)
        return {name: digest(values) for name, values in found.items()}
