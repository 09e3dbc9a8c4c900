"""Running a model's own `optimize`, which calls backward and steps the optimizers as it sees fit."""

import contextlib
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from trainer.core.torch_internals import mark_as_stepped
from trainer.data.window import Window
from trainer.engine import results
from trainer.engine.gradient_watch import FOREIGN_GRADIENTS
from trainer.engine.update import Update, UpdateResult
from trainer.optim.guard import UpdateStatus
from trainer.optim.optimization import gradients_set_aside
from trainer.scoring.averages import read_numbers
from trainer.tasks import Mean
from trainer.weighing.reader import AS_WEIGHED

if TYPE_CHECKING:
    from trainer.engine.engine import Engine


class ManualUpdate(Update):
    """Each batch is a window of its own. Clipping and the finite check are hooked onto `optimizer.step()`."""

    def __init__(self, engine: "Engine", window: Window) -> None:
        super().__init__(engine, window)
        self._guard = engine.guard
        self._processes = engine.run.processes
        self._in_backward = False
        self._bad_loss = False
        self._unscaled: list[SimpleNamespace] = []  # kept alive, because the scaler tells them apart by their address
        self._stepped: list[int] = []

    def _train(self, prepared: Any) -> None:
        step, optimization = self._run.step, self._optimization
        step.result = {}
        step.optimizer_idx = 0
        positions = optimization.positions()
        # Autocast's cache would give a forward pass after `step()` the weights from before it.
        with self._hooked(), optimization.autocast(cache=False):
            step.result = results.from_step(self._run.trainer().training_step(prepared), "training_step")
        self._engine.losses.reader.note_others(step.result, self._noted, self._piece, AS_WEIGHED)
        for index in dict.fromkeys(self._stepped):
            optimization.advance(index, positions)
        if all(status is UpdateStatus.APPLIED for status in self._statuses):
            optimization.advance_idle(self._stepped)

    def _finish(self) -> None:
        if self._is_dropped:
            self._statuses = [UpdateStatus.OUT_OF_MEMORY]

    def _sum_up(self) -> UpdateResult:
        statuses = self._statuses
        skipped = any(status is not UpdateStatus.APPLIED for status in statuses)
        # A NaN in mid-accumulation waits in the gradients for its step, but must stay out of buffers and means.
        has_fault = UpdateStatus.NON_FINITE in statuses or UpdateStatus.SPIKE in statuses
        is_discarded = self._saw_bad_loss() or self._is_dropped or has_fault
        self._optimization.update_scale(keep=is_discarded)
        terms = [] if is_discarded else self.terms
        applied = bool(self._stepped)
        return UpdateResult(self.start.steps_done, applied, skipped, False, terms, is_discarded, self._is_dropped)

    def _saw_bad_loss(self) -> bool:
        losses, buffers = self._losses.pop(0, []), self._engine.buffers
        if losses and self._guard.is_on:  # no optimizer has stepped since
            numbers = read_numbers(losses + buffers.peaks())
            is_bad = not math.isfinite(sum(numbers[: len(losses)]))
            is_bad = is_bad or (not math.isfinite(sum(numbers)) and buffers.has_gone_bad())
            self._bad_loss |= self._processes.any(is_bad)
        return self._bad_loss

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        """The hooks are gone afterwards: an optimizer that we are given stays as it was."""
        with contextlib.ExitStack() as stack:
            for index, optimizer in enumerate(self._optimization.optimizers):
                if isinstance(optimizer, Optimizer):
                    self._hook_onto(optimizer, index, stack)
                    stack.enter_context(self._optimization.stepping(index))
                else:
                    self._stepped.append(index)
            for parameter in self._optimization.all_parameters() if self._processes.is_distributed else ():
                if parameter.requires_grad:
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(self._check_origin))
            yield

    def _hook_onto(self, optimizer: Optimizer, index: int, stack: contextlib.ExitStack) -> None:
        """A wrapper, such as SAM, may step the optimizer inside it without its own `step` being called."""
        is_inside = False

        def enter(*arguments: Any) -> None:
            nonlocal is_inside
            self._before_step(index, *arguments)
            is_inside = True

        def leave(*_: object) -> None:
            nonlocal is_inside
            is_inside = False

        def enter_wrapped(*arguments: Any) -> None:
            if not is_inside:
                mark_as_stepped(optimizer)
                self._before_step(index, *arguments)

        stack.enter_context(optimizer.register_step_pre_hook(enter))
        if wrapped := [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]:
            stack.enter_context(optimizer.register_step_post_hook(leave))
            stack.enter_context(wrapped[0].register_step_pre_hook(enter_wrapped))

    def _check_origin(self, parameter: torch.Tensor) -> None:
        if not self._in_backward:
            raise RuntimeError(FOREIGN_GRADIENTS.format("self.scaled_backward(loss, trainer)"))

    def backward(self, loss: torch.Tensor | Mean) -> None:
        optimization, factor = self._optimization, self._piece.weight * self._per_weight()
        loss = self._announce_loss(loss)
        if not (factor or self._piece.is_padding):
            return
        self._losses.setdefault(0, []).append(loss.detach())
        # The seed is the factor, or NaN for a non-finite loss. That marks just the gradients which the loss reached,
        # on every process, until the model clears them.
        seed = loss.detach() * 0 + factor if self._guard.is_on else torch.full_like(loss, factor)
        parameters = optimization.all_parameters()
        is_plain = optimization.scaler is None and not self._processes.is_distributed
        self._in_backward = True
        with optimization.without_autocast(), gradients_set_aside([] if is_plain else parameters):
            (loss if optimization.scaler is None else optimization.scaler.scale(loss)).backward(seed)
            self._engine.reducer.finish(parameters)
            if optimization.scaler is not None:
                self._unscaled.append(SimpleNamespace(param_groups=[{"params": parameters}]))
                optimization.unscale(self._unscaled[-1])
        self._in_backward = False
        self._engine.hooks.fire("after_backward")

    def _before_step(self, index: int, optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        optimization = self._optimization
        if len(args) > 1 or kwargs.get("closure"):  # such as LBFGS: there are no gradients yet
            self._stepped.append(index)
            return
        if not optimization.gradients(index):
            self._engine.hooks.tell("before_stepping", index)
            return
        self._run.step.optimizer_idx = index
        self._announce_gradients(index)
        # A bad loss shows in the gradients. It is blamed only to tell it from the scaler's overflow.
        losses = self._losses.pop(0, [])
        if self._bad_loss:
            losses = [torch.full((), math.nan, device=optimization.device)]
        step, buffers = self._run.state.steps_done, self._engine.buffers
        status = self._guard.judge(index, losses, buffers, step, blames_loss=optimization.scaler is not None)
        self._bad_loss |= self._guard.saw_bad_loss
        self._statuses.append(status)
        if status is UpdateStatus.APPLIED:
            self._engine.hooks.tell("before_stepping", index)
            optimization.clip(index, norm_is_fresh=self._guard.is_on)
            self._stepped.append(index)
        else:
            optimization.zero(index)  # an optimizer passes over parameters without a gradient
