"""Running a model's own `optimize`, which calls backward and steps the optimizers as it sees fit."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from trainer.data.window import Window
from trainer.engine import results
from trainer.engine.update import FOREIGN_GRADIENTS, Outcome, Updater, Workbench, own_copy
from trainer.optim.guard import Verdict
from trainer.optim.optimization import gradients_set_aside
from trainer.parallel.reducers import Reducer
from trainer.scoring.averages import read_numbers

log = logging.getLogger("trainer")


class ManualUpdater(Updater):
    """Each batch is a window of its own. Clipping and the finite check are hooked onto `optimizer.step()`."""

    def __init__(self, bench: Workbench, reducer: Reducer) -> None:
        super().__init__(bench, reducer, user_written=False)
        self.needs_padding = True
        self._in_backward = self._bad_loss = False
        self._unscaled: list[Any] = []
        self._stepped: list[int] = []
        if not all(isinstance(each, torch.optim.Optimizer) for each in bench.optimization.optimizers):
            log.warning("An optimizer that is not torch's gets no clipping or finite check inside `optimize`.")

    def _can_redo(self) -> bool:
        return False

    def _train_piece(
        self, raw: Any, weight: float, factor: float, last: bool, window: Window | None, padding_batch: bool = False
    ) -> None:
        bench, current, optimization = self._bench, self._current, self._optimization
        self._factor, self._is_filler, self._stepped, self._bad_loss = factor, padding_batch, [], False
        current.batch = batch = bench.overrides.prepare_input_batch(own_copy(raw))
        current.result, current.optimizer_idx = {}, 0
        positions = optimization.positions()
        # Autocast's cache would give a forward pass after `step()` the weights from before it.
        with self._hooked(), optimization.autocast(cache=False):
            current.result = results.from_step(bench.overrides.training_step(batch), "training_step")
        for index in dict.fromkeys(self._stepped):
            optimization.advance(index, positions)
        if weight:
            self._terms += bench.measures.terms(current.result, batch, weight, required=False)

    def _finish_rest(self, window: Window) -> None:
        if self._dropped:
            self._verdicts.append(Verdict.OUT_OF_MEMORY)

    def _outcome(self) -> Outcome:
        verdicts = self._verdicts
        skipped = any(verdict is not Verdict.APPLIED for verdict in verdicts)
        # A NaN in mid-accumulation waits in the gradients for its step, but must stay out of buffers and means.
        spoilt = self._saw_bad_loss() or Verdict.NON_FINITE in verdicts or Verdict.OUT_OF_MEMORY in verdicts
        if spoilt:
            self.buffers.restore()
        self._optimization.update_scale(keep=spoilt)
        self._unscaled.clear()
        return Outcome(bool(self._stepped), skipped, False, [] if spoilt else self._terms)

    def _saw_bad_loss(self) -> bool:
        if self._losses[0] and self.guard.is_on:
            self._bad_loss |= self._bench.processes.any(not math.isfinite(sum(read_numbers(self._losses[0]))))
        self._losses[0] = []
        return self._bad_loss

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        """The hooks are gone afterwards: an optimizer that we are given stays as it was."""
        with contextlib.ExitStack() as stack:
            for index, optimizer in enumerate(self._optimization.optimizers):
                if isinstance(optimizer, torch.optim.Optimizer):
                    stack.enter_context(optimizer.register_step_pre_hook(functools.partial(self._before_step, index)))
                else:
                    self._stepped.append(index)
            for parameter in self._optimization.all_parameters() if self._bench.processes.is_distributed else ():
                if parameter.requires_grad:
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(self._check_origin))
            yield

    def _check_origin(self, parameter: torch.Tensor) -> None:
        if not self._in_backward:
            raise RuntimeError(FOREIGN_GRADIENTS.format("self.scaled_backward(loss, trainer)"))

    def backward(self, loss: Any) -> None:
        current, optimization = self._current, self._optimization
        loss = current.result["loss"] = results.scalar_loss(loss)
        if self._hooks.fire("after_loss"):
            loss = results.scalar_loss(current.result["loss"])
        if not current.training or not (self._factor or self._is_filler):
            return
        self._losses[0].append(loss.detach())
        # The seed is the factor, or NaN for a non-finite loss. That marks just the gradients which the loss reached,
        # on every process, until the model clears them.
        seed = loss.detach() * 0 + self._factor if self.guard.is_on else torch.full_like(loss, self._factor)
        parameters = optimization.all_parameters()
        plain = optimization.scaler is None and not self._bench.processes.is_distributed
        self._in_backward = True
        with optimization.without_autocast(), gradients_set_aside([] if plain else parameters):
            (loss if optimization.scaler is None else optimization.scaler.scale(loss)).backward(seed)
            self._reducer.finish(parameters)
            if optimization.scaler is not None:
                self._unscaled.append(SimpleNamespace(param_groups=[{"params": parameters}]))
                optimization.unscale(self._unscaled[-1])
        self._in_backward = False
        self._hooks.fire("after_backward")

    def _before_step(self, index: int, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        optimization = self._optimization
        if len(args) > 1 or kwargs.get("closure"):  # such as LBFGS: there are no gradients yet
            self._stepped.append(index)
            return
        if not optimization.gradients(index):
            return
        self._current.optimizer_idx = index
        self._hooks.fire("before_update")
        if self._before_clipping is not None:
            self._before_clipping()
        # A bad loss shows in the gradients. It is looked at only to tell it from the scaler's overflow.
        scaled = optimization.scaler is not None
        losses = [torch.full((), math.nan, device=self._bench.device)] if scaled and self._saw_bad_loss() else []
        verdict = self.guard.judge(index, losses, self._state.steps_done)
        self._verdicts.append(verdict)
        if verdict is Verdict.APPLIED:
            optimization.clip(index, norm_is_fresh=self.guard.is_on)
            self._stepped.append(index)
        else:
            optimization.zero(index)  # an optimizer passes over parameters without a gradient

    def _after_oom(self, error: Exception, window: Window, size: int | None) -> int | None:
        self._verdicts = []
        return super()._after_oom(error, window, size)
