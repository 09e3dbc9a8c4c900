"""The further objects that a script has passed as `stateful`, such as a momentum teacher or a replay buffer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from trainer.core import transfer
from trainer.core.table import Stateful
from trainer.data.source import has_state
from trainer.errors import SettingError


class GivenState(Stateful):
    """Its state is that of the objects which are no modules, and each process has its own.

    The `modules` start alike on all processes, and are saved beside the model.
    """

    def __init__(self, given: Any, model: nn.Module, device: torch.device) -> None:
        given = {} if given is None else given
        if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
            raise SettingError('stateful must be a dict of objects by name, such as {"teacher": teacher}.')
        for name, each in given.items():
            if isinstance(each, type) or not has_state(each):
                raise SettingError(f"stateful[{name!r}] must be an object with state_dict and load_state_dict.")
            if any(each is module for module in model.modules()):
                raise SettingError(f"stateful[{name!r}] is part of the model, which is saved anyway. Leave it out.")
        self.modules = {name: each.to(device) for name, each in given.items() if isinstance(each, nn.Module)}
        self._others = {name: each for name, each in given.items() if name not in self.modules}
        self._device = device

    @property
    def may_record_steps(self) -> bool:
        """Whether it has objects that a step may change. They can be too large to copy for each update."""
        return bool(self._others)

    def state_dict(self) -> dict[str, Any]:
        states = {name: each.state_dict() for name, each in self._others.items()}
        return {"states": states, "on_device": [] if self._device.type == "cpu" else transfer.on_device(states)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, own in transfer.placed(state["states"], state["on_device"], self._device).items():
            if name in self._others:
                self._others[name].load_state_dict(own)
