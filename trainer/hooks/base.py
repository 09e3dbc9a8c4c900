"""The base classes of hooks, and the names of their events."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from trainer.errors import SettingError, unknown

if TYPE_CHECKING:
    from trainer.base import BaseTrainer

EVENTS = (
    "before_fit",
    "before_epoch",
    "before_step",
    "after_loss",
    "after_backward",
    "before_update",
    "after_update",
    "after_step",
    "before_valid",
    "after_valid",
    "after_epoch",
    "after_save",
    "after_fit",
    "after_cancel",
    "after_error",
)

# Coqui's names, each with the event that it rides on. Its step events are for training only.
CALLBACKS = {
    "on_init_start": "on_init_start",
    "on_init_end": "on_init_end",
    "on_epoch_start": "before_epoch",
    "on_train_epoch_start": "on_train_epoch_start",
    "on_train_step_start": "before_step",
    "on_train_step_end": "after_step",
    "on_train_epoch_end": "on_train_epoch_end",
    "on_epoch_end": "after_epoch",
    "on_keyboard_interrupt": "after_cancel",
}


class BaseHook:
    """Define a method for each event that you want. Each is given the `trainer`.

    Attributes:
        ord: Hooks with a low one run first.
        same_on_all_processes: If true, only the main process's state is saved.
    """

    ord: float = 0  # low runs first
    same_on_all_processes = False  # if true, only the main process's state is saved

    def state_dict(self) -> dict[str, Any]:
        """What a continued run needs: tensors, arrays and plain data."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back the `state` that `state_dict` gave."""

    def _start_afresh(self, trainer: "BaseTrainer") -> None:
        """A built-in hook is given to a new trainer. What it had is replaced and not cleared: a copy may keep it."""

    def ends_run(self, trainer: "BaseTrainer") -> bool:
        """Asked before each epoch and between updates. Unlike `request_stop`, it holds after continuing."""
        return False

    def averaged_weights(self) -> Mapping[str, torch.Tensor] | None:
        """Parameters, by name, to use in place of the model's for evaluation, the best model and export."""
        return None

    def before_fit(self, trainer: "BaseTrainer") -> None:
        """Training starts or continues."""

    def before_epoch(self, trainer: "BaseTrainer") -> None:
        """An epoch starts or continues."""

    def before_step(self, trainer: "BaseTrainer") -> None:
        """`trainer.batch` is the raw batch. In evaluation too."""

    def after_loss(self, trainer: "BaseTrainer") -> None:
        """`trainer.result["loss"]` may be replaced. In evaluation too."""

    def after_backward(self, trainer: "BaseTrainer") -> None:
        """The gradients may be partial and scaled."""

    def before_update(self, trainer: "BaseTrainer") -> None:
        """The gradients of `trainer.optimizer_idx` are complete, unscaled and not yet clipped."""

    def after_update(self, trainer: "BaseTrainer") -> None:
        """An update was applied."""

    def after_step(self, trainer: "BaseTrainer") -> None:
        """A batch is done, and so is any update that it completes. In evaluation too."""

    def before_valid(self, trainer: "BaseTrainer") -> None:
        """An evaluation starts."""

    def after_valid(self, trainer: "BaseTrainer") -> None:
        """`trainer.result` holds the evaluation's means."""

    def after_epoch(self, trainer: "BaseTrainer") -> None:
        """The epoch is in `trainer.history`."""

    def after_save(self, trainer: "BaseTrainer") -> None:
        """`trainer.last_checkpoint` is complete."""

    def after_fit(self, trainer: "BaseTrainer") -> None:
        """The run has finished, or stopped on request."""

    def after_cancel(self, trainer: "BaseTrainer") -> None:
        """A signal has stopped the run."""

    def after_error(self, trainer: "BaseTrainer") -> None:
        """An error is on its way to the caller."""


class MainProcessHook(BaseHook):
    """A hook that runs on the main process only."""


class LambdaHook(BaseHook):
    """A hook made of functions: `LambdaHook(after_epoch=lambda trainer: ...)`.

    Args:
        ord: Hooks with a low one run first.
        **events: A function of the trainer for each event.
    """

    def __init__(self, *, ord: float = 0, **events: Callable[[Any], object]) -> None:
        self.ord = ord
        for name, function in events.items():
            check_callback(name, function)
            setattr(self, name, function)


def check_callback(name: str, function: Any) -> None:
    if name not in EVENTS and name not in CALLBACKS:
        raise SettingError(unknown("callback event", name, [*EVENTS, *CALLBACKS]))
    if not callable(function):
        raise SettingError(f"The callback for {name!r} must be a function of the trainer, not {function!r:.80}.")
