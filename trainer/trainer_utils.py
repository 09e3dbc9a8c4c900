"""Optimizers and schedulers by name, as a model's `get_optimizer` and `get_scheduler` ask Coqui's trainer for them."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from trainer.coqui.adapters import optimizer_class
from trainer.errors import SettingError
from trainer.optim import factories

__all__ = ["get_optimizer", "get_scheduler"]


def get_optimizer(
    optimizer_name: str,
    optimizer_params: Mapping[str, Any] | None,
    lr: float,
    model: nn.Module | None = None,
    parameters: Iterable[Any] | None = None,
) -> Any:
    """An optimizer by name.

    Args:
        optimizer_name: A name in `torch.optim`. Under TTS, "RAdam" is TTS's own.
        optimizer_params: Its further arguments.
        lr: Its rate.
        model: The module to train.
        parameters: In place of a model: tensors or groups.
    """
    if model is not None:
        parameters = model.parameters()
    if parameters is None:
        raise SettingError("get_optimizer has nothing to optimize. Pass model= or parameters=.")
    return factories.make_optimizer(optimizer_class(optimizer_name), optimizer_params, lr, parameters)


def get_scheduler(lr_scheduler: str | None, lr_scheduler_params: Mapping[str, Any] | None, optimizer: Any) -> Any:
    """A scheduler by name.

    Args:
        lr_scheduler: One of torch's, or of `trainer.schedulers`. No name gives None.
        lr_scheduler_params: Its further arguments.
        optimizer: The one whose rate it sets.
    """
    return factories.make_scheduler(lr_scheduler, lr_scheduler_params, optimizer) if lr_scheduler else None
