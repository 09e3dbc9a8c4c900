"""What a `TrainerModel` carries besides its weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from trainer.core import transfer

# Gives the rest of the file that `save` writes for the model, or None on a process that does not write.
TrainingState = Callable[[nn.Module], dict[str, Any] | None]


@dataclass
class ModelRecord:
    """What a model knows of its making and its training."""

    arguments: dict[str, Any] = field(default_factory=dict)
    unrecorded: list[str] = field(default_factory=list)  # arguments that were not plain data
    earlier_history: list[dict[str, Any]] = field(default_factory=list)  # of runs before the current one
    history: list[dict[str, Any]] = field(default_factory=list)
    inference_state: dict[str, Any] = field(default_factory=dict)
    training_state: TrainingState | None = None
    on_device: Sequence[str] = ()  # the paths of loaded tensors in `inference_state` that belong with the weights

    def move_to(self, model: Any, device: torch.device) -> None:
        if self.on_device:
            model.inference_state.update(transfer.placed(model.inference_state, self.on_device, device))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "training_state": None}  # a copy of the model does not drag the trainer along


def record_of(model: nn.Module) -> ModelRecord | None:
    record: ModelRecord | None = vars(model).get("_training_record")
    return record
