"""A checkpoint's tensors are all on the CPU. Those in a user's own state must go back to where they were."""

import contextlib
from collections.abc import Collection
from typing import Any

import torch

from trainer.core import serialization
from trainer.core.weights import is_sharded
from trainer.errors import CheckpointError


def on_device(state: Any) -> list[str]:
    """The paths of the tensors that are not on the CPU."""
    paths = []

    def note(tensor: torch.Tensor, where: str) -> None:
        if not (tensor.is_cpu or is_sharded(tensor)):
            paths.append(where)

    with contextlib.suppress(CheckpointError):  # saving it says what is wrong, and where
        serialization.encode(state, "", note)
    return paths


def placed(state: Any, paths: Collection[str], device: torch.device) -> Any:
    """The state with the tensors at these paths on the device."""
    if not paths:
        return state
    wanted = set(paths)

    def move(tensor: torch.Tensor, where: str) -> torch.Tensor:
        return tensor.to(device) if where in wanted and tensor.is_cpu else tensor

    return serialization.decode(serialization.encode(state, "", move))
