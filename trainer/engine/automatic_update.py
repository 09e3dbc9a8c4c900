"""The usual update: the user's step gives a loss, and the trainer does the rest."""

from typing import Any

import torch

from trainer.core.state import RunState, StepContext
from trainer.engine import results
from trainer.engine.attempt import Attempt, Piece, UpdateResult
from trainer.engine.gradient_watch import GradientWatch
from trainer.engine.optimizer_step import OptimizerStep
from trainer.engine.protocols import ModelAdapter, Overrides, Result
from trainer.engine.update_style import UpdateStyle
from trainer.hooks.dispatcher import Dispatcher
from trainer.optim.guard import Verdict
from trainer.optim.optimization import Optimization, gradients_set_aside
from trainer.parallel.reducers import Reducer
from trainer.parallel.strategy import Feature, Strategy


class AutomaticUpdate(UpdateStyle):
    """Runs a step for each optimizer in turn. On the last piece, each optimizer steps before the next one's loss."""

    def __init__(
        self,
        optimizer_step: OptimizerStep,
        optimization: Optimization,
        reducer: Reducer,
        strategy: Strategy,
        overrides: Overrides,
        adapter: ModelAdapter,
        hooks: Dispatcher,
        state: RunState,
        context: StepContext,
        watch: GradientWatch | None,
        has_one_loss: bool,
    ) -> None:
        super().__init__(optimizer_step, optimization, reducer, overrides, hooks, state, context)
        self._strategy = strategy
        self._adapter = adapter
        self._watch = watch  # only for a step that the user wrote
        self._backward_done = False
        self._backward_is_last = False  # known only where the call is ours: user code may call it again
        self._has_one_loss = has_one_loss  # for all optimizers, so that one forward and backward pass serves them
        self.can_redo = has_one_loss and not adapter.edits_losses

    def begin(self, attempt: Attempt) -> None:
        super().begin(attempt)
        if not self._has_one_loss:
            self._optimization.shared_gradients.find()
        if self._watch is not None:
            self._watch.begin(attempt)

    def end(self) -> None:
        super().end()
        if self._watch is not None:
            self._watch.end()

    def train(self, piece: Piece, batch: Any) -> None:
        self._piece = piece
        self._attempt.weights.append(piece.weight)
        parts = []
        passes = 1 if self._has_one_loss else self._optimization.count
        for index in range(passes):
            self._context.optimizer_idx = index
            parts.append(self._step(batch, index))
            # After a padding step the last one waits for `finish`, since all that the step does to buffers is undone.
            if piece.is_last and not (piece.is_padding and index == passes - 1):
                self._step_optimizer(index)
        self._context.result = parts[0] if len(parts) == 1 else results.merged(parts, self._adapter.merge_outputs)
        if passes < self._optimization.count:
            self._context.result |= {f"loss_{index}": parts[0]["loss"] for index in range(self._optimization.count)}

    def _step(self, batch: Any, index: int) -> Result:
        context, watch = self._context, self._watch
        self._backward_done = self._backward_is_last = False
        context.result = {}
        if watch is not None:
            watch.note()
        with self._optimization.autocast():
            result = results.from_step(self._overrides.training_step(batch), "training_step")
        if watch is not None:
            watch.check(self._may_add_gradients())
        loss = result.get("loss")
        if loss is None and self._backward_done:
            result["loss"] = context.result.get("loss")
        elif loss is None:
            self._go_without_loss(result, index)
        elif not self._backward_done:
            context.result = result
            self._backward_is_last = True
            self._overrides.backward(loss)
        if isinstance(loss, torch.Tensor) and loss.ndim:
            result["loss"] = results.scalar_loss(loss)
        context.result = result
        return result

    def _go_without_loss(self, result: Result, index: int) -> None:
        if "loss" not in result and (result or self._state.steps_done == 0):
            raise results.missing_loss(result)
        self._strategy.require(Feature.STEP_WITHOUT_LOSS)
        if self._piece.factor:
            self._attempt.without_loss.setdefault(index, []).append(self._piece.weight)

    def _may_add_gradients(self) -> bool:
        is_plain = self._optimization.scaler is None and not self._strategy.processes.is_distributed
        return self._backward_done and self._piece.factor == 1 and is_plain

    def has_stepped(self, attempt: Attempt) -> bool:
        return len(attempt.verdicts) >= (1 if self._has_one_loss else self._optimization.count)

    def expect_last_backward(self) -> None:
        self._backward_is_last = "training_step" not in self._overrides.replaced

    def backward(self, loss: torch.Tensor) -> None:
        watch = self._watch if self.is_in_update else None
        if watch is not None and self._context.training:
            watch.check(self._may_add_gradients())
        loss = self._announce_loss(loss)
        if not self._context.training:
            return
        if self._adapter.edits_losses:
            loss = self._edited_by_model()
        self._backward_done = True
        if self._piece.factor or self._piece.is_padding:
            self._propagate(loss)
        self._hooks.fire("after_backward")
        if watch is not None:
            watch.note()

    def _edited_by_model(self) -> torch.Tensor:
        losses = {name: value for name, value in self._context.result.items() if name != "outputs"}
        with gradients_set_aside(self._optimization.all_parameters()):  # the model may clear them
            self._adapter.before_backward(losses, self._optimization.optimizers)
        loss: torch.Tensor = losses["loss"]
        return loss

    def _propagate(self, loss: torch.Tensor) -> None:
        optimization, piece, index = self._optimization, self._piece, self._context.optimizer_idx
        if not loss.requires_grad:
            raise ValueError(
                "The loss does not require a gradient. Return it attached, without .detach(), and do not call "
                "backward on it yourself. Is every parameter frozen?"
            )
        for served in range(optimization.count) if self._has_one_loss else [index]:
            self._attempt.losses.setdefault(served, []).append(loss.detach())
        with optimization.without_autocast():
            if piece.factor != 1:
                loss = loss * piece.factor
            if optimization.scaler is not None:
                loss = optimization.scaler.scale(loss)
            if self._has_one_loss:
                is_final = piece.is_last and self._backward_is_last and self._reducer.carries_news
                self._reducer.backward(loss, None, self._optimizer_step.news(self._attempt) if is_final else None)
            # Only this optimizer's parameters: a generator's loss must not reach the discriminator's update.
            elif inputs := [each for each in optimization.parameters(index) if each.requires_grad]:
                optimization.reached.look_at(loss, index)
                optimization.shared_gradients.swap(index)
                self._reducer.backward(loss, inputs)
                optimization.shared_gradients.swap(index)

    def _step_optimizer(self, index: int) -> None:
        attempt = self._attempt
        attempt.is_stepping = True
        verdict = self._optimizer_step.run(index, attempt, self._overrides.optimization_step, self._user_steps)
        if verdict is not Verdict.APPLIED or self._user_steps:
            self._optimization.zero(index)
        attempt.verdicts.append(verdict)
        attempt.is_stepping = False

    def finish(self) -> None:
        for index in range(len(self._attempt.verdicts), self._optimization.count):  # those that no last piece reached
            self._context.optimizer_idx = index
            self._step_optimizer(index)
        if Verdict.NO_LOSS in (verdicts := self._attempt.verdicts) and Verdict.APPLIED in verdicts:
            self._optimization.advance_idle([i for i, each in enumerate(verdicts) if each is not Verdict.NO_LOSS])

    def result(self) -> UpdateResult:
        attempt, verdicts = self._attempt, self._attempt.verdicts
        self._optimization.update_scale(keep=Verdict.NON_FINITE in verdicts)
        is_dropped = Verdict.OUT_OF_MEMORY in verdicts
        is_spoilt = is_dropped or Verdict.NON_FINITE in verdicts or Verdict.SPIKE in verdicts
        applied = Verdict.APPLIED in verdicts
        skipped = is_spoilt or not applied or Verdict.OVERFLOW in verdicts
        return UpdateResult(
            applied, skipped, attempt.was_split, [] if is_spoilt else attempt.terms, is_spoilt, is_dropped
        )
