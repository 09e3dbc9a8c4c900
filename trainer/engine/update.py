"""One update: the steps on a window of batches, and what happens when memory runs out among them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from trainer.config import TrainerConfig
from trainer.coqui.adapters import Coqui04Adapter, own_method
from trainer.core import batches, rng, torch_internals
from trainer.core.state import RunState, StepContext
from trainer.core.weights import BufferSnapshot
from trainer.data.window import Window, checked_weight
from trainer.engine import results
from trainer.engine.oom import PieceSize, is_out_of_memory, release_memory
from trainer.hooks.dispatcher import Dispatcher
from trainer.optim.guard import Guard, Verdict
from trainer.optim.optimization import Optimization, gradients_set_aside
from trainer.parallel.processes import Processes
from trainer.parallel.reducers import Reducer
from trainer.scoring.averages import Term
from trainer.scoring.metric_set import MetricSet

log = logging.getLogger("trainer")

FOREIGN_GRADIENTS = (
    "Gradients arrived through a backward pass that the trainer did not see, so it cannot weight, unscale or share "
    "them. Call {} instead of loss.backward()."
)


@dataclass
class Overrides:
    """The trainer's override points, bound; `replaced` names those that a subclass has its own version of."""

    prepare_input_batch: Callable[[Any], Any]
    training_step: Callable[[Any], Any]
    evaluation_step: Callable[[Any], Any]
    optimization_step: Callable[[], Any]
    forward: Callable[[Any], Any]
    backward: Callable[[Any], Any]
    batch_weight: Callable[[Any], float]
    split_batch: Callable[[Any, int], Any]
    replaced: set[str]


@dataclass
class Workbench:
    """What training and evaluation steps work with."""

    config: TrainerConfig
    device: torch.device
    modules: list[torch.nn.Module]  # the model, then the criteria that are modules
    overrides: Overrides
    conventions: Coqui04Adapter
    optimization: Optimization
    measures: MetricSet
    hooks: Dispatcher
    processes: Processes
    state: RunState
    current: StepContext

    def outside_parameters(self) -> list[torch.Tensor]:
        """What is optimized but belongs to no module, such as a learnt temperature."""
        owned = {id(each) for module in self.modules for each in module.parameters()}
        return [each for each in self.optimization.all_parameters() if id(each) not in owned]


@dataclass(slots=True)
class Outcome:
    applied: bool
    skipped: bool
    split: bool
    terms: list[Term]


def own_copy(batch: Any) -> Any:
    """A step may change its batch's entries, and a redo needs them as they were."""
    return batch.copy() if type(batch) in (dict, list) else batch


class Updater:
    def __init__(self, bench: Workbench, reducer: Reducer, user_written: bool) -> None:
        self._bench = bench
        self._current, self._state, self._hooks = bench.current, bench.state, bench.hooks
        self._optimization = bench.optimization
        self._reducer = reducer
        self._watch = user_written  # such a step might call `loss.backward()` itself
        self._before_backward = own_method(bench.modules[0], "before_backward_pass")
        self._before_clipping = own_method(bench.modules[0], "before_gradient_clipping")
        self._own_optimization = "optimization_step" in bench.overrides.replaced
        self.guard = Guard(bench.optimization, bench.config, bench.processes)
        self.may_have_requests: Callable[[], bool] | None = (
            None  # whether the coming boundary needs a message of its own
        )
        self.pieces = PieceSize()
        self.buffers = BufferSnapshot(bench.modules)
        self.needs_padding = reducer.needs_padding or any(
            isinstance(each, torch.nn.SyncBatchNorm) for each in bench.modules[0].modules()
        )
        self.active = False
        self.backward_is_last = False  # known only where the call is ours: user code may call it again
        self._factor = 1.0
        self._last_piece = self._is_filler = self._backward_done = False
        self._stamp: list[Any] = []
        self._pending_shared: dict[int, list[Any]] = {}
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        count = self._optimization.count
        self._losses: list[list[torch.Tensor]] = [[] for _ in range(count)]
        self._no_loss = [False] * count
        self._terms: list[Term] = []
        self._was_split = False

    def run(self, window: Window) -> Outcome:
        """Train on the window. The caller counts its last step, and announces that step's end."""
        bench = self._bench
        self._begin_attempt()
        self._first_step = self._state.steps_done
        self._announced = self._ended = 0
        self._versions: list[list[int]] = []
        self._verdicts: list[Verdict] = []
        self._dropped = self._stepping = False
        size, shortages = self.pieces.remembered, 0
        self._reducer.prepare()
        self.buffers.take()
        mark = rng.RngSnapshot(bench.device) if self._can_redo() and bench.config.on_oom == "split" else None
        self.active, batch_idx = True, self._state.batch_idx
        watched = [each for each in self._optimization.optimizers if self._watch and isinstance(each, Optimizer)]
        handles = [each.register_step_pre_hook(self._refuse_early_step) for each in watched]
        try:
            while True:
                try:
                    self._attempt(window, size)
                    break
                except Exception as error:
                    if bench.config.on_oom == "raise" or not is_out_of_memory(error):
                        raise
                    size = self._after_oom(error, window, size)
                shortages += 1
                self._recover(mark)
        except BaseException:  # the caller may catch it and call `fit` again, which takes this window again
            self._state.steps_done, self._state.batch_idx = self._first_step, batch_idx
            self._optimization.zero_all()
            self._pending_shared.clear()
            self.buffers.restore()
            if mark is not None:
                mark.restore()
            raise
        finally:
            self.active = False
            for handle in handles:
                handle.remove()
        if shortages and size is not None and not self._dropped:
            self.pieces.fitted(size, self._first_step)
        return self._outcome()

    def _refuse_early_step(self, *_: Any) -> None:
        if not self._stepping:
            raise RuntimeError(
                "The step called optimizer.step(), which the trainer does as well. Leave it out, override "
                "optimization_step, or run the whole cycle in TrainerModel.optimize."
            )

    def _outcome(self) -> Outcome:
        verdicts = self._verdicts
        self._optimization.update_scale(keep=Verdict.NON_FINITE in verdicts)
        if verdicts == [Verdict.APPLIED]:
            return Outcome(True, False, self._was_split, self._terms)
        spoilt = Verdict.NON_FINITE in verdicts or Verdict.OUT_OF_MEMORY in verdicts
        if spoilt:
            self.buffers.restore()
        applied = Verdict.APPLIED in verdicts
        skipped = spoilt or Verdict.OVERFLOW in verdicts or not applied
        return Outcome(applied, skipped, self._was_split, [] if spoilt else self._terms)

    def _attempt(self, window: Window, size: int | None) -> None:
        current, state = self._current, self._state
        for step in range(window.steps):
            last, own = step == window.steps - 1, step < len(window.batches)
            state.steps_done = self._first_step + step
            if window.has_events(step) and step >= self._announced:
                self._announced = step + 1
                current.batch, current.result = window.batches[step] if own else window.padding_batch, {}
                self._hooks.fire("before_step")
                if own:
                    window.batches[step] = current.batch  # a hook may have replaced it
                    self._versions.append(batches.versions(current.batch))
            weight = window.weights[step] if own else 0.0
            if self._dropped:
                pass
            elif window.padding_batch is not None and not weight:
                self._fill_in(window.padding_batch, last)
            elif own:
                factor = weight * self._bench.processes.world_size / window.total_weight if weight else 0.0
                self._train_batch(window.batches[step], weight, factor, size, last, window)
            if not last and step >= self._ended:
                self._ended = step + 1
                state.steps_done += 1
                if window.has_events(step):
                    self._hooks.fire("after_step")
                state.batch_idx += 1
        self._finish_rest(window)

    def _finish_rest(self, window: Window) -> None:
        while len(self._verdicts) < self._optimization.count:  # those for which no batch of this process was run
            self._current.optimizer_idx = len(self._verdicts)
            self._finish(len(self._verdicts), window.total_weight == 0)

    def _fill_in(self, padding_batch: Any, last: bool) -> None:
        """Run a borrowed batch at weight 0, so that this process takes part in the step's collectives."""
        with rng.isolated(device=self._bench.device):
            self._train_piece(padding_batch, 0.0, 0.0, last, None, padding_batch=True)

    def _train_batch(
        self, raw: Any, weight: float, factor: float, size: int | None, last: bool, window: Window
    ) -> None:
        parts = 1 if size is None else -(-(batches.size_of(raw) or 1) // size)
        if parts == 1:
            self._train_piece(raw, weight, factor, last, window)
            return
        self._was_split = True
        overrides = self._bench.overrides
        pieces = list(overrides.split_batch(own_copy(raw), parts))
        weights = [checked_weight(overrides.batch_weight(piece)) for piece in pieces]
        whole_loss: Any = 0.0
        for place, piece in enumerate(pieces):
            share = weights[place] / (sum(weights) or 1)
            self._train_piece(piece, weight * share, factor * share, last and place == len(pieces) - 1, window)
            if share and isinstance(loss := self._current.result.get("loss"), torch.Tensor):
                whole_loss += loss.detach() * share
                self._current.result["loss"] = whole_loss

    def _train_piece(
        self, raw: Any, weight: float, factor: float, last: bool, window: Window | None, padding_batch: bool = False
    ) -> None:
        bench, current = self._bench, self._current
        self._factor, self._last_piece, self._is_filler = factor, last, padding_batch
        current.batch = batch = bench.overrides.prepare_input_batch(own_copy(raw))
        parts = []
        for index in range(self._optimization.count):
            current.optimizer_idx = index
            parts.append(self._step(batch, index))
            if last:
                self._finish(index, window is not None and window.total_weight == 0)
        current.result = parts[0] if len(parts) == 1 else results.merged(parts, bench.conventions.merge_outputs)
        if weight:
            self._terms += bench.measures.terms(current.result, batch, weight, required=False)

    def _step(self, batch: Any, index: int) -> dict[str, Any]:
        self._backward_done = self.backward_is_last = False
        self._current.result = {}
        if self._watch:
            self._stamp = self._gradient_stamp()
        with self._optimization.autocast():
            result = results.from_step(self._bench.overrides.training_step(batch), "training_step")
        if self._watch:
            self._check_stamp()
        loss = result.get("loss")
        if self._backward_done:
            if loss is None:
                result["loss"] = self._current.result.get("loss")
        elif loss is not None:
            self._current.result, self.backward_is_last = result, True
            self._bench.overrides.backward(loss)
        elif "loss" not in result and (result or self._state.steps_done == 0):
            raise results.missing_loss(result)
        elif self._reducer.needs_padding:
            raise ValueError(
                'With sharding="fsdp" every step must return a loss. Give the batch a weight of 0 instead.'
            )
        elif self._factor:
            self._no_loss[index] = True
        if isinstance(loss, torch.Tensor) and loss.ndim:
            result["loss"] = results.scalar_loss(loss)
        return result

    def _gradient_stamp(self) -> list[Any]:
        parameters = self._optimization.all_parameters()
        return [None if (each := p.grad) is None else (id(each), torch_internals.version_of(each)) for p in parameters]

    def _check_stamp(self) -> None:
        if (stamp := self._gradient_stamp()) == self._stamp:
            return
        if any(now is None and before is not None for now, before in zip(stamp, self._stamp, strict=False)):
            raise RuntimeError("The step cleared gradients that this update needs. Leave zero_grad to the trainer.")
        if not self._backward_done or not (self._factor == 1 and self._is_alone()):
            raise RuntimeError(FOREIGN_GRADIENTS.format("trainer.backward(loss), or just return the loss,"))

    def _is_alone(self) -> bool:
        return self._optimization.scaler is None and not self._bench.processes.is_distributed

    def backward(self, loss: Any) -> None:
        current, optimization = self._current, self._optimization
        if self._watch and self.active and current.training:
            self._check_stamp()
        loss = current.result["loss"] = results.scalar_loss(loss)
        if self._hooks.fire("after_loss"):
            loss = results.scalar_loss(current.result["loss"])
        if not current.training:
            return
        if self._before_backward is not None:
            losses = {name: value for name, value in current.result.items() if name != "outputs"}
            with gradients_set_aside(optimization.all_parameters()):  # it may clear them, as Capacitron does
                self._before_backward(losses, self._bench.conventions.shaped(optimization.optimizers))
            loss = losses["loss"]
        self._backward_done = True
        if not self.active or self._factor or self._is_filler:
            if not loss.requires_grad:
                raise ValueError(
                    "The loss does not require a gradient. Return it attached, without .detach(), and do not call "
                    "backward on it yourself. Is every parameter frozen?"
                )
            self._losses[current.optimizer_idx].append(loss.detach())
            with optimization.without_autocast():
                self._propagate(loss if self._factor == 1 or not self.active else loss * self._factor)
        self._hooks.fire("after_backward")
        if self._watch:
            self._stamp = self._gradient_stamp()

    def _propagate(self, loss: torch.Tensor) -> None:
        optimization = self._optimization
        loss = loss if optimization.scaler is None else optimization.scaler.scale(loss)
        if optimization.count == 1:
            self._reducer.backward(loss, None, self.active and self._last_piece and self.backward_is_last)
            return
        # Only this optimizer's parameters: a generator's loss must not reach the discriminator's update.
        index = self._current.optimizer_idx
        if inputs := [each for each in optimization.parameters(index) if each.requires_grad]:
            self._swap_shared(index)
            self._reducer.backward(loss, inputs, False)
            self._swap_shared(index)

    def _swap_shared(self, index: int) -> None:
        """Exchange `.grad` with this optimizer's own gradients, for parameters that another optimizer has too."""
        shared = self._optimization.shared_parameters(index)
        held = self._pending_shared.get(index) or [None] * len(shared)
        self._pending_shared[index] = [each.grad for each in shared]
        for parameter, gradient in zip(shared, held, strict=True):
            parameter.grad = gradient

    def _finish(self, index: int, weightless: bool) -> None:
        optimization = self._optimization
        self._stepping = True
        if optimization.count > 1:
            self._swap_shared(index)
        verdict = self._judge(index, weightless)
        if verdict is Verdict.APPLIED:
            positions = optimization.positions() if self._own_optimization else None
            self._bench.overrides.optimization_step()
            optimization.advance(index, positions)
        if verdict is not Verdict.APPLIED or self._own_optimization:
            optimization.zero(index)
        self._verdicts.append(verdict)
        self._stepping = False

    def _judge(self, index: int, weightless: bool) -> Verdict:
        optimization = self._optimization
        self._reducer.finish(optimization.parameters(index))
        if optimization.scaler is not None:
            optimization.unscale(optimization.optimizers[index])
        if (self._before_clipping or self._hooks.listens("before_update")) and optimization.gradients(index):
            self._hooks.fire("before_update")
            if self._before_clipping is not None:
                self._before_clipping()
        no_loss = weightless or self._no_loss[index]
        flags = (no_loss, self._dropped, self._was_split, self.may_have_requests is None or self.may_have_requests())
        verdict = self.guard.judge(index, self._losses[index], self._state.steps_done, *flags)
        self._was_split = self.guard.anyone_split
        return verdict

    def step_optimizer(self) -> None:
        """The default `optimization_step`. Outside an update, as in a user's own inner loop, it does the rest too."""
        optimization, index = self._optimization, self._current.optimizer_idx
        if self.active:
            optimization.clip(index, norm_is_fresh=self.guard.is_on and not self._own_optimization)
            optimization.step(index)
            optimization.zero(index)
            return
        self._dropped = False
        self._reducer.prepare()
        if optimization.count > 1:
            self._swap_shared(index)
        if (verdict := self._judge(index, False)) is Verdict.APPLIED:
            optimization.clip(index, norm_is_fresh=False)
            optimization.step(index)
            optimization.advance(index)
            if index == optimization.count - 1:
                self._state.updates_done += 1
                self._hooks.fire("after_update")
        optimization.zero(index)
        self._losses[index] = []
        if index == optimization.count - 1:
            optimization.update_scale(keep=verdict is Verdict.NON_FINITE)
            self._state.steps_done += 1

    def catch_up_with(self, rank: int) -> None:
        """A process that sat out a step has missed its hooks, which may set a rate or change the weights."""
        processes, optimizers = self._bench.processes, self._optimization.optimizers
        if not processes.any(self._hooks.listens_on_all_processes("before_step", "after_step")):
            return
        groups = [group for each in optimizers for group in each.param_groups]
        numbers = [{key: value for key, value in group.items() if isinstance(value, float)} for group in groups]
        for group, theirs in zip(groups, processes.broadcast(numbers, rank), strict=True):
            group.update(theirs)
        parameters = self._optimization.all_parameters()
        states = [getattr(each, "state", {}).get(p, {}) for each in optimizers for p in parameters]
        moments = [value for state in states for value in state.values() if torch.is_tensor(value) and value.ndim]
        processes.broadcast_tensors([*parameters, *moments, *(self._hooks.averaged_weights() or {}).values()], rank)

    def _can_redo(self) -> bool:
        return self._optimization.count == 1 and self._before_backward is None

    def _after_oom(self, error: Exception, window: Window, size: int | None) -> int | None:
        """The piece size for the next attempt. Raises if there can be none."""
        skip = self._bench.config.on_oom == "skip"
        largest = max((batches.size_of(batch) or 1 for batch in window.batches), default=1)
        smallest_tried = min(size or largest, largest)
        advice = 'Lower batch_size, or set on_oom="skip" to drop such batches.'
        if self._stepping or len(self._verdicts) == self._optimization.count:
            reason, advice = "the optimizer was already at work", "The model and its optimizer state need less memory."
        elif self._bench.processes.is_distributed and (self._reducer.in_flight or self.needs_padding):
            reason, advice = "the processes were already exchanging gradients", "Lower batch_size."
        elif skip and not self._dropped:
            log.warning("Skipped the update at step %d: out of memory.", self._state.steps_done)
            self._dropped = True
            return size
        elif not self._can_redo():
            reason = "the step has several optimizers, or runs an optimizer itself"
        elif any(batches.versions(each) != seen for each, seen in zip(window.batches, self._versions, strict=False)):
            reason = "the step has changed its batch in place"
        elif smallest_tried <= 1:
            reason = "even a single sample does not fit"
        else:
            return -(-smallest_tried // 2)
        raise torch.OutOfMemoryError(
            f"Out of memory at step {self._state.steps_done}, and the update cannot be redone in pieces: {reason}. "
            f"{advice} ({str(error).partition(chr(10))[0]:.300})"
        ) from error

    def _recover(self, mark: rng.RngSnapshot | None) -> None:
        self._current.batch, self._current.result = None, {}
        self._optimization.zero_all()
        self._pending_shared.clear()
        self._begin_attempt()
        release_memory()
        self.buffers.restore()
        if mark is not None:
            mark.restore()
