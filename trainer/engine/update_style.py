"""What the two ways of running an update have in common."""

import abc
from typing import Any

import torch

from trainer.core.state import RunState, StepContext
from trainer.engine import results
from trainer.engine.attempt import WHOLE_BATCH, Attempt, Piece, UpdateResult
from trainer.engine.optimizer_step import OptimizerStep
from trainer.engine.protocols import Overrides
from trainer.hooks.dispatcher import Dispatcher
from trainer.optim.optimization import Optimization
from trainer.parallel.reducers import Reducer


class UpdateStyle(abc.ABC):
    """Who calls backward and steps the optimizers: the trainer, or the model. It owns the gradients of an update."""

    is_manual = False  # the model does
    can_redo = False  # whether an attempt that ran out of memory has left nothing behind

    def __init__(
        self,
        optimizer_step: OptimizerStep,
        optimization: Optimization,
        reducer: Reducer,
        overrides: Overrides,
        hooks: Dispatcher,
        state: RunState,
        context: StepContext,
    ) -> None:
        self._optimizer_step = optimizer_step
        self._optimization = optimization
        self._reducer = reducer
        self._overrides = overrides
        self._hooks = hooks
        self._state = state
        self._context = context
        self._user_steps = "optimization_step" in overrides.replaced
        # For an inner loop that the user has written from scratch
        self._attempt = self._outside_updates = Attempt(weights=[WHOLE_BATCH.weight])
        self._piece = WHOLE_BATCH

    @property
    def is_in_update(self) -> bool:
        return self._attempt is not self._outside_updates

    def begin(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def end(self) -> None:
        """Called however the update ends."""
        self._attempt = self._outside_updates
        self._piece = WHOLE_BATCH

    @abc.abstractmethod
    def train(self, piece: Piece, batch: Any) -> None:
        """Run the steps on the piece's prepared batch, and leave their result in the context."""

    @abc.abstractmethod
    def backward(self, loss: torch.Tensor) -> None:
        """The default `Trainer.backward`."""

    @abc.abstractmethod
    def finish(self) -> None:
        """After the window's last step."""

    @abc.abstractmethod
    def result(self) -> UpdateResult:
        """Sum the update up, and adjust the loss scale."""

    def has_stepped(self, attempt: Attempt) -> bool:
        """Whether it is too late to drop the update."""
        return False

    def expect_last_backward(self) -> None:  # noqa: B027 - only a style that overlaps the reduction cares
        """The default `training_step` is about to call backward on the loss that the step returned."""

    def step_optimizer(self) -> None:
        """The default `Trainer.optimization_step`."""
        if not self.is_in_update:
            self._optimizer_step.run_outside_update(self._attempt)
            return
        index = self._context.optimizer_idx
        if self._user_steps:
            self._optimization.clip_again(index)
        self._optimizer_step.apply(index)
        self._optimization.zero(index)

    def _announce_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss as the hooks leave it."""
        context = self._context
        loss = context.result["loss"] = results.scalar_loss(loss)
        return results.scalar_loss(context.result["loss"]) if self._hooks.fire("after_loss") else loss
