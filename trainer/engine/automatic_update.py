"""The usual update: the user's step gives a loss, and the trainer does the rest."""

import copy
import dataclasses
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch

from trainer.core import batches
from trainer.core.isolation import Undo, isolated
from trainer.core.torch_internals import nodes_behind
from trainer.data.batch import Batch
from trainer.data.window import Window
from trainer.engine import results
from trainer.engine.cutting import is_out_of_memory
from trainer.engine.gradient_watch import GradientWatch
from trainer.engine.results import Result
from trainer.engine.update import Redo, Update, UpdateResult
from trainer.optim.guard import RankFlags, UpdateStatus
from trainer.optim.optimization import gradients_set_aside
from trainer.parallel.strategy import Feature
from trainer.tasks import Mean
from trainer.weighing.reader import only_stated
from trainer.weighing.shares import Finding, Shares, Totals
from trainer.weighing.terms import Number, Term

if TYPE_CHECKING:
    from trainer.engine.engine import Engine

log = logging.getLogger("trainer")

_MOST_REDOS = 2  # to learn the divisors. A step that draws them anew each time has no totals to find.


class AutomaticUpdate(Update):
    """One pass serves all optimizers, unless the step tells them apart. Then each has a pass of its own.

    On the last piece, each optimizer then steps before the next one's loss is computed.
    """

    def __init__(self, engine: "Engine", window: Window) -> None:
        super().__init__(engine, window)
        self._has_own_passes = engine.step.shares_loss is False
        self._watch: GradientWatch | None = None  # only for a step that the user wrote
        self._propagated: list[torch.Tensor] = []  # the losses of the current pass
        self._is_only_backward = False  # of the pass, so that the exchange of gradients may overlap with it
        self._is_stepping = False
        self._flags_of_queued = RankFlags()
        self._loss_terms: list[Term] = []  # of the current pass's first loss
        self._loss_factor: Number = 1.0
        self._totals: dict[int, Totals] = {}  # by optimizer, where a first pass or an earlier attempt has found them
        self._is_first_pass = False
        self._redos = 0

    def __enter__(self) -> Self:
        if self._has_own_passes:
            self._optimization.shared_gradients.find()
        if not self._engine.step.is_default:
            self._watch = GradientWatch(self._optimization)
        return super().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._watch is not None:
            self._watch.remove()
        super().__exit__(kind, error, traceback)

    # From a batch to gradients

    def _train(self, prepared: Any) -> None:
        step, count = self._run.step, self._optimization.count
        passes: list[Result] = []
        for index in range(count):
            step.optimizer_idx = index
            passes.append({} if self._has_own_passes and self._sits_out(index) else self._run_pass(prepared, index))
            is_last_pass = index == count - 1 or not self._has_own_passes
            # After a padding step the last one waits for `_finish`, since all that the step does to buffers is undone.
            if self._is_last_piece and not self._is_first_pass and not (self._piece.is_padding and is_last_pass):
                self._step_optimizer(index)
            if is_last_pass:
                break
        if self._engine.losses.reader.goes_by_samples:  # a later optimizer's loss may only now have shown that
            self._noted = only_stated(self._noted)
        step.result = passes[0] if len(passes) == 1 else results.merged(passes, self._engine.adapter.merge_outputs)
        if len(passes) < count:
            step.result |= {f"loss_{index}": passes[0]["loss"] for index in range(count)}

    def _sits_out(self, index: int) -> bool:
        """By `optimizer_every`, under which it takes part in the last of each so many updates."""
        every = self._run.config.optimizer_every
        return every is not None and (self._run.state.updates_done + 1) % every[index] != 0

    def _run_pass(self, prepared: Any, index: int) -> Result:
        step, watch, trainer = self._run.step, self._watch, self._run.trainer()
        self._propagated = []
        self._loss_terms = []
        if index in self._shares:
            self._shares[index].begin_step()
        step.has_read_optimizer_idx = False
        self._is_only_backward = "training_step" not in self._run.overridden
        step.result = {}
        if watch is not None:
            watch.note()
        compiled = self._engine.step.compiled_training_step
        with self._optimization.autocast():
            returned = compiled(trainer, prepared) if compiled else trainer.training_step(prepared)
        result = results.from_step(returned, "training_step")
        if watch is not None:
            watch.check(self._may_add_gradients())
        if (
            step.has_read_optimizer_idx
            and self._engine.step.shares_loss is None
            and self._propagated
            and not self._has_own_passes
        ):
            self._engine.step.shares_loss = False  # it has asked only afterwards
            self._has_own_passes = True
            raise Redo
        loss = result.get("loss")
        if len(self._propagated) == 1 and isinstance(loss, torch.Tensor) and _adds_to(loss, self._propagated[0]):
            raise RuntimeError(
                "training_step has added to the loss after its backward pass, which super() makes too, so the addition "
                "would not be trained on. Add it in compute_loss, or call self.backward on it."
            )
        if loss is None and self._propagated:
            result["loss"] = step.result.get("loss")
        elif loss is None:
            self._go_without_loss(result, index)
        elif not self._propagated:  # an override has left it out
            step.result = result
            self._is_only_backward = True
            trainer.backward(loss)
        if type(loss) is Mean or (isinstance(loss, torch.Tensor) and loss.ndim):
            result["loss"] = results.scalar_loss(loss)
        if self._loss_terms and (reported := result["loss"]) is not None:
            self._noted[id(reported)] = (reported, self._loss_terms)
        self._engine.losses.reader.note_others(result, self._noted, self._piece, self._loss_terms)
        step.result = result
        return result

    def _go_without_loss(self, result: Result, index: int) -> None:
        if "loss" not in result and (result or self._run.state.steps_done == 0):
            raise results.missing_loss(result)
        self._engine.strategy.require(Feature.STEP_WITHOUT_LOSS)
        self._has_own_passes = self._optimization.count > 1
        self._weight_without_loss[index] = self._weight_without_loss.get(index, 0.0) + self._piece.weight

    def _may_add_gradients(self) -> bool:
        is_plain = self._optimization.scaler is None and not self._run.processes.is_distributed
        return (
            bool(self._propagated)
            and is_plain
            and isinstance(self._loss_factor, float)
            and self._loss_factor == 1
            and not self._shares
        )

    def backward(self, loss: torch.Tensor | Mean) -> None:
        engine, watch = self._engine, self._watch
        if watch is not None:
            watch.check(self._may_add_gradients())
        if engine.step.shares_loss is None and not self._propagated:
            # An override that has not asked which optimizer it serves has computed a loss for all of them.
            self._has_own_passes |= self._run.step.has_read_optimizer_idx or not self.has_begun
        value = self._announce_loss(loss)
        if engine.adapter.edits_losses and not self._is_first_pass:
            value = self._edited_by_model()
        terms = self._terms_of(loss if type(loss) is Mean else value)
        if not self._propagated and terms:
            self._loss_terms = terms
            self._noted[id(value)] = (value, terms)
            engine.losses.reader.note_others(self._run.step.result, self._noted, self._piece, terms)
        self._propagated.append(value)
        if self.has_begun and not engine.readers.may_read_logits():
            self._run.step.result.pop("logits", None)  # the largest tensor of a language model's step
            self._run.step.result.pop("outputs", None)
        if self._piece.weight or self._piece.is_padding:
            self._propagate(value, terms)
        engine.hooks.fire("after_backward")
        if watch is not None:
            watch.note()

    def _edited_by_model(self) -> torch.Tensor:
        losses = {name: value for name, value in self._run.step.result.items() if name != "outputs"}
        with gradients_set_aside(self._optimization.all_parameters()):  # the model may clear them
            self._engine.adapter.before_backward(losses, self._optimization.optimizers)
        loss: torch.Tensor = losses["loss"]
        return loss

    def _propagate(self, loss: torch.Tensor, terms: list[Term]) -> None:
        optimization, reducer, index = self._optimization, self._engine.reducer, self._run.step.optimizer_idx
        if not loss.requires_grad:
            raise ValueError(
                "The loss does not require a gradient. Return it attached, without .detach(), and do not call "
                "backward on it yourself. Is every parameter frozen?"
            )
        is_shared = not self._has_own_passes
        is_final = is_shared and reducer.carries_flag and self._is_last_piece and self._is_only_backward
        self._loss_factor = factor = self._weigh(terms)
        if self._is_first_pass:
            return
        judged = loss.detach().clone()  # under CUDA graphs, the next loss lands in the same memory
        if (0 if is_shared else index) in self._shares:
            judged = _zero_if_empty(judged, terms)
        for served in range(optimization.count) if is_shared else [index]:
            self._losses.setdefault(served, []).append(judged)
        if is_final:  # the gradients are exchanged during this pass
            factor = factor * self._settle(0)
        with optimization.without_autocast():
            if not (isinstance(factor, float) and factor == 1):
                loss = loss * factor
            if optimization.scaler is not None:
                loss = optimization.scaler.scale(loss)
            if is_shared:
                reducer.backward(loss, None, self._status_flag() if is_final else None)
            # Only this optimizer's parameters: a generator's loss must not reach the discriminator's update.
            elif inputs := [each for each in optimization.parameters(index) if each.requires_grad]:
                optimization.reached.look_at(loss, index)
                optimization.shared_gradients.swap(index)
                reducer.backward(loss, inputs)
                optimization.shared_gradients.swap(index)

    # Each loss's share

    def _terms_of(self, loss: torch.Tensor | Mean) -> list[Term]:
        return self._engine.losses.reader.terms(loss, self._piece) if self.has_begun else []

    def _shares_of(self, index: int) -> Shares | None:
        """None where the weights are final. All processes come to the same answer."""
        if index not in self._shares:
            is_whole = self.window.steps == 1 and not (self._was_split or self.awaits_batches)
            is_alone = is_whole and not self._run.processes.is_distributed
            if is_alone or not self.has_begun or self._engine.are_weights_exact(self.window):
                return None
            self._shares[index] = Shares(self._run, self._totals.get(index), self._engine.strategy.splits_weights)
        return self._shares[index]

    def _weigh(self, terms: list[Term]) -> Number:
        """The factor for the current loss."""
        weight = self._piece.weight
        is_sum = any(each.adds_up for each in terms)
        self._has_sums |= is_sum
        if (shares := self._shares_of(self._run.step.optimizer_idx if self._has_own_passes else 0)) is not None:
            return shares.factor(terms, weight, self._per_weight())
        processes = self._run.processes.world_size
        return float(processes if weight else 0) if is_sum else weight * processes / (self.window.total_weight or 1.0)

    def _settle(self, index: int) -> Number:
        """After the pass's last loss: put the gradients so far right, and return the factor that did."""
        if (shares := self._shares_of(index)) is None or shares.is_settled:
            return 1.0
        reader = self._engine.losses.reader
        finding, correction = shares.settle()
        if finding is not Finding.ONE_DIVISOR:
            is_right = reader.goes_by_samples and shares.went_by_weights()
            if not self._run.processes.any(not is_right):
                return 1.0
            reader.goes_by_samples |= finding is Finding.UNLIKE_LOSSES or reader.has_no_first_pass
            reader.needs_first_pass = not reader.goes_by_samples
            self._totals = {index: shares.totals} if reader.needs_first_pass and shares.totals else {}
            is_too_late = bool(self._statuses) or self._has_changed_batch() or self._engine.runs_steps_once
            if self._redos < _MOST_REDOS and not self._run.processes.any(is_too_late):
                self._redos += 1
                raise Redo
        if shares.is_empty and self._propagated:  # so the large batch's loss would be NaN, as the last one is
            self._losses.setdefault(index, []).append(self._propagated[-1].detach())
        if not (isinstance(correction, float) and correction == 1):
            own = self._optimization.parameters(index) if self._has_own_passes else self._optimization.all_parameters()
            self._optimization.scale_gradients(correction, own)
        return correction

    def _look_ahead(self) -> bool:
        """Terms with different divisors need their totals beforehand. Without this pass, they cost a redo."""
        engine = self._engine
        is_due = engine.losses.reader.needs_first_pass and not (self._totals or self.awaits_batches)
        if is_due and len(self._batches) == 1 and not engine.strategy.splits_weights and self._shares_of(0):
            batches_ahead = [self._batches[0], *list(self.window)[1:]]
            self._run_first_pass([] if self._is_dropped else batches_ahead)
            passes = range(self._optimization.count if self._has_own_passes else 1)
            found = {index: self._shares_of(index) for index in passes}
            self._forget_steps()
            self._totals = {index: shares.count_totals() for index, shares in found.items() if shares}
        return True

    def _run_first_pass(self, ahead: list[Batch]) -> None:
        """The steps, up to their losses. They draw the same numbers as they will in the real pass."""
        engine, step, before = self._engine, self._run.step, copy.copy(self._run.step)
        self._is_first_pass = True
        try:
            with isolated(Undo.RNG | Undo.BUFFERS, engine.modules, self._run.device), engine.hooks.muted():
                for place, batch in enumerate(ahead):
                    self._run.state.enter_step(self.start, place)
                    step.is_padding = batch.is_padding
                    self._train_batch(
                        dataclasses.replace(batch, raw=batches.cloned(batch.raw), uploaded=None), is_last=False
                    )
        finally:
            self._is_first_pass = False
            step.become(before)

    def _status_flag(self) -> torch.Tensor:
        """What this process adds to the gradients' own message."""
        engine = self._engine
        may_be_edited = engine.adapter.edits_gradients or engine.hooks.listens("after_backward", "before_update")
        peaks = engine.buffers.peaks() if engine.guard.is_on else []
        return engine.guard.status_flag(self._losses[0] + peaks, self._flags(0), may_be_edited)

    # From complete gradients to changed weights

    def _finish(self) -> None:
        if self.awaits_verdict:
            return
        statuses = self._statuses
        for index in range(len(statuses), self._optimization.count):  # those that no last pass has reached
            self._run.step.optimizer_idx = index
            self._step_optimizer(index)
        if UpdateStatus.NO_LOSS in statuses and UpdateStatus.APPLIED in statuses:
            self._optimization.advance_idle([i for i, each in enumerate(statuses) if each is not UpdateStatus.NO_LOSS])

    def _step_optimizer(self, index: int) -> None:
        if self._has_own_passes and self._optimization.count > 1:
            self._optimization.shared_gradients.swap(index)
            self._settle(index)
        else:
            self._settle(0)
        if self._sits_out(index):
            if not self._has_own_passes:
                self._engine.reducer.finish(self._optimization.parameters(index))
            self._optimization.zero(index)
            self._statuses.append(UpdateStatus.NO_LOSS)
            return
        self._is_stepping = True
        if self._watch is not None:
            self._watch.allows_steps = True
        flags = self._complete_gradients(index)
        if self._may_read_late(flags):
            self._queue_step(index, flags)
        else:
            self._statuses.append(self._apply(index, flags, self._run.trainer().optimization_step))
        if self._watch is not None:
            self._watch.allows_steps = False
        self._is_stepping = False

    def _may_read_late(self, flags: RankFlags) -> bool:
        is_usual = flags.with_loss and not (flags.without_loss or flags.dropped or flags.split)
        return bool(is_usual) and self._run.device.type != "cpu" and self._engine.may_read_late(self.window)

    def _queue_step(self, index: int, flags: RankFlags) -> None:
        """The device steps by itself unless something is unusual. `conclude` reads which it was."""
        engine = self._engine
        engine.hooks.tell("before_stepping", index)
        is_unusual = engine.guard.queue(index, self._losses[index], engine.buffers)
        self.awaits_verdict = True
        self._flags_of_queued = flags
        self._optimization.step_unless(index, is_unusual)

    def conclude(self) -> None:
        if self.awaits_verdict:
            self.awaits_verdict = False
            self._statuses.append(self._apply(0, self._flags_of_queued, self._optimization.each[0].step))
            self._optimization.zero(0)
        super().conclude()

    def _complete_gradients(self, index: int) -> RankFlags:
        """Reduce and unscale one optimizer's gradients, and show them to whoever listens."""
        engine, optimization = self._engine, self._optimization
        engine.reducer.finish(optimization.parameters(index))
        if optimization.scaler is not None:
            optimization.unscale(optimization.each[index])
        flags = self._flags(index)
        if engine.adapter.edits_gradients or engine.hooks.listens("before_update"):
            flags = self._made_a_mean(index, flags)
            self._announce_gradients(index)
            may_have_requests = self._flags(index).may_have_requests  # a listener may have made one
            flags = flags._replace(may_have_requests=may_have_requests)
        return flags

    def _apply(self, index: int, flags: RankFlags, step_optimizer: Callable[[], object]) -> UpdateStatus:
        """Judge one optimizer's gradients, and step. All processes come to the same status."""
        engine, optimization = self._engine, self._optimization
        losses, step = self._losses.pop(index, []), self._run.state.steps_done
        buffers = engine.buffers if self.has_begun else None
        status = engine.guard.judge(index, losses, buffers, step, flags, engine.reducer.status_flag)
        self._was_split = engine.guard.anyone_split
        is_overridden = "optimization_step" in self._run.overridden  # it may step a schedule, and may not clear
        if engine.guard.has_let_step_pass:
            optimization.advance(index)
        elif status is UpdateStatus.APPLIED:
            engine.hooks.tell("before_stepping", index)
            optimization.clip(index, norm_is_fresh=engine.guard.is_on)
            positions = optimization.positions() if is_overridden else None
            try:
                with optimization.stepping(index):
                    step_optimizer()
            except Exception as error:
                if not (self._run.state.updates_done or is_out_of_memory(error)):
                    error.add_note(
                        "If this optimizer needs a closure or the graph, run the cycle in TrainerModel.optimize."
                    )
                raise
            optimization.advance(index, positions)
        if status is not UpdateStatus.APPLIED or is_overridden:
            optimization.zero(index)
        return status

    def _flags(self, index: int) -> RankFlags:
        missing = self._weight_without_loss.get(index, 0.0)
        may_have_requests = not self._run.processes.is_distributed or self._engine.may_have_requests()
        return RankFlags(self._weight_run - missing, missing, self._is_dropped, self._was_split, may_have_requests)

    def _made_a_mean(self, index: int, flags: RankFlags) -> RankFlags:
        """Make the gradients a mean over the batches that had a loss, ahead of the guard, so that listeners see it."""
        if self._engine.step.is_default or self._engine.strategy.splits_weights:  # every step has a loss
            return flags
        with_loss, without_loss = self._run.processes.sum(flags[:2])
        if not (with_loss and without_loss):
            return flags
        self._optimization.scale_own_gradients(index, (with_loss + without_loss) / with_loss)
        return flags._replace(without_loss=0.0)

    def _has_exchanged(self) -> bool:
        return self._engine.reducer.in_flight or any(each.is_settled for each in self._shares.values())

    def _has_stepped(self) -> bool:
        return self._is_stepping or len(self._statuses) >= (self._optimization.count if self._has_own_passes else 1)

    def _can_redo(self) -> bool:
        asks = self._engine.step.shares_loss is None and self._run.step.has_read_optimizer_idx
        return not (self._has_own_passes or asks or self._engine.adapter.edits_losses)

    def _sum_up(self) -> UpdateResult:
        statuses = self._statuses
        self._optimization.update_scale(keep=UpdateStatus.NON_FINITE in statuses)
        applied = UpdateStatus.APPLIED in statuses
        is_dropped = UpdateStatus.OUT_OF_MEMORY in statuses
        is_discarded = is_dropped or UpdateStatus.NON_FINITE in statuses or UpdateStatus.SPIKE in statuses
        skipped = is_discarded or not applied or UpdateStatus.OVERFLOW in statuses
        terms = [] if is_discarded else self.terms
        return UpdateResult(self.start.steps_done, applied, skipped, self._was_split, terms, is_discarded, is_dropped)

    def apply_on_demand(self, index: int) -> None:
        engine, state = self._engine, self._run.state
        self._weight_run = 1.0
        engine.reducer.prepare()
        self._optimization.shared_gradients.swap(index)
        status = self._apply(index, self._complete_gradients(index), self._optimization.each[index].step)
        self._optimization.zero(index)
        while engine.guard.faults:  # such a loop's samples are unknown, and its steps cannot be replayed
            if not (fault := engine.guard.faults.pop()).is_routine:
                log.warning("%s", fault.describe(state.steps_done, state.steps_done))
        if index == self._optimization.count - 1:
            self._run.step.update = None
            if status is UpdateStatus.APPLIED:
                state.count_update(samples=0, tokens=0, applied=True)
                engine.hooks.fire("after_update")
            self._optimization.update_scale(keep=status is UpdateStatus.NON_FINITE)
            state.count_step()


def _adds_to(total: torch.Tensor, part: torch.Tensor) -> bool:
    """Whether `total` is made from `part` and another term that has a gradient."""
    node = total.grad_fn
    if total is part or node is None or not node.name().startswith(("Add", "Sub")):
        return False
    return all(each is not None for each, _ in node.next_functions) and part.grad_fn in nodes_behind(total)


def _zero_if_empty(value: torch.Tensor, terms: list[Term]) -> torch.Tensor:
    """A mean over no items is NaN, and has no share in the update."""
    for divisor in (each.divisor for each in terms if each.is_over_batch):
        if isinstance(divisor, torch.Tensor):
            value = value.masked_fill(divisor == 0, 0)
        elif divisor == 0:
            value = torch.zeros_like(value)
    return value
