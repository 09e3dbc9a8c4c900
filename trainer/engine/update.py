"""One update: the steps on a window of batches with their events, run again in pieces if memory runs out."""

import abc
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from trainer.core import batches, rng
from trainer.core.events import listed
from trainer.core.isolation import Undo, isolated
from trainer.core.text import printable
from trainer.data.batch import Batch
from trainer.data.counter import UncuttableError
from trainer.data.window import Window
from trainer.engine import results
from trainer.engine.crossing import ACROSS_SAMPLES, goes_across_samples
from trainer.engine.cutting import (
    MASTER_WEIGHTS_ADVICE,
    CannotCutError,
    is_out_of_memory,
    refusal_to_cut,
    release_memory,
)
from trainer.errors import SettingError
from trainer.optim.guard import UpdateStatus
from trainer.scoring.averages import Term
from trainer.tasks import Mean
from trainer.weighing.reader import Noted, reweighed
from trainer.weighing.shares import Shares

if TYPE_CHECKING:
    from trainer.engine.engine import Engine

_SAMPLES_NAMED = 64
_FEWEST_FOR_BATCH_NORM = 4  # samples in a piece
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_WHOLE_BATCH = Batch(None)  # what a loop that was written from scratch is taken to train on


class Redo(BaseException):
    """The steps so far have shown that the update must be run in another way. No optimizer has stepped."""


@dataclass(slots=True)
class UpdateResult:
    """What came of an update. With several optimizers it can be applied and skipped at once."""

    first_step: int
    applied: bool
    skipped: bool
    split: bool
    terms: list[Term]  # its steps' scalars, for the means
    is_discarded: bool  # for a NaN, a spike or lack of memory: it must leave no trace in buffers or means
    is_dropped: bool  # for lack of memory


class Update(abc.ABC):
    """An update in progress: `with update:`, `add` each of the window's batches. The optimizers step with the last.

    An error abandons it, and leaves the counters, gradients and buffers as it found them. A subclass says who calls
    backward and steps the optimizers: the trainer, or the model.
    """

    result: UpdateResult  # once the block has ended

    def __init__(self, engine: "Engine", window: Window) -> None:
        self.window = window
        self.start = engine.run.state.progress
        self.awaits_batches = False  # the window will grow, so its last batch is not the update's last
        self.awaits_verdict = False  # its step is queued on a device, and the guard has not been read
        self.has_begun = False
        self._engine = engine
        self._run = engine.run
        self._optimization = engine.optimization
        self._generators: rng.TorchGenerators | None = None  # as they stood before the first step
        self._batches: list[Batch] = []  # as the hooks have left them
        self._dealt: list[Batch] = []
        self._versions: list[list[int]] = []  # of their tensors
        self._weight_gained = 0.0  # through hooks, and not yet in the window's total
        self._tokens_gained = 0
        self._piece_size = engine.cutter.piece_size
        self._piece = _WHOLE_BATCH  # what the current step runs on
        self._is_last_piece = False
        self._statuses: list[UpdateStatus] = []  # of the optimizers so far
        self._is_dropped = False  # for lack of memory
        self._forget_steps()

    def _forget_steps(self) -> None:
        """These are gathered again when the update is redone."""
        self.terms: list[Term] = []
        self._steps_run = 0
        self._was_split = False
        self._losses: dict[int, list[torch.Tensor]] = {}  # by optimizer
        self._noted: Noted = {}  # what the current step's scalars are means over
        self._has_sums = False  # among the losses
        self._shares: dict[int, Shares] = {}  # by the optimizer of the pass
        self._weight_run = 0.0
        self._weight_without_loss: dict[int, float] = {}  # by optimizer

    def __enter__(self) -> Self:
        engine, device = self._engine, self._run.device
        if self._run.step.update is not None:  # a script has tried `training_step` by hand
            self._optimization.zero_all()
        self._run.step.update = self
        if not self.has_begun:
            self.has_begun = True
            engine.reducer.prepare()
            engine.buffers.take()
            self._generators = rng.TorchGenerators(device)
            if engine.has_dropout_of_cudnn:  # so that its masks follow from the generator, which a checkpoint holds
                self._generators.restore()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._run.step.update = None
        if error is not None:  # the caller may catch it and call `fit` again, which takes this window again
            if isinstance(error, Exception) and type(error).__module__ != SettingError.__module__:
                error.add_note(self._where())
            self._run.state.enter_step(self.start, 0)
            self.abandon()
            self._engine.hooks.tell("update_was_unusual", self.window, error)
        elif not (self.awaits_batches or self.awaits_verdict):
            self.conclude()

    def _where(self) -> str:
        """Rows that have been dealt may be of any of the update's batches."""
        step, taken = self._run.state.steps_done, self.window.source.taken_indices()
        place = step - self.start.steps_done
        samples = [index for each in (taken if self._dealt else taken[place : place + 1]) for index in each]
        return (
            f"It was raised at step {step}"
            + f", on the samples {printable(listed(samples, _SAMPLES_NAMED))}" * bool(samples)
            + "."
        )

    def conclude(self) -> None:
        """Settle the `result`. The block's end does so, unless the update `awaits_verdict`."""
        self.result = result = self._sum_up()
        if result.is_discarded:
            self._engine.buffers.restore()
        if result.is_discarded or result.split or self._engine.guard.faults:
            self._engine.hooks.tell("update_was_unusual", self.window, result)

    def add(self, batch: Batch) -> None:
        """Train on the batch. The caller counts the update's last step, and fires `after_step` for that one."""
        step, hooks, place = self._run.step, self._engine.hooks, len(self._batches)
        self._run.state.enter_step(self.start, place)
        if self.window.steps > 1 and not batch.is_padding:
            batch = self._with_rows_dealt(batch, place)
        step.batch = batch.raw
        step.result = {}
        step.is_padding = batch.is_padding
        marks = self.window.may_be_edited and self._engine.windows.marks_of(batch, batch.raw)
        hooks.fire("before_step")
        if self.window.may_be_edited:
            batch = self._weigh_again(batch, place, marks)
        self._batches.append(batch)
        self._versions.append(batches.versions(batch.raw))

        while not self._try_steps():
            step.release()
            self._forget_steps()
            self.abandon()
            release_memory()

        if place < self.window.steps - 1 or self.awaits_batches:
            self._run.state.count_step()
            hooks.fire("after_step")

    def abandon(self) -> None:
        """Undo the steps so far."""
        self._engine.guard.forget_queued()
        self._optimization.zero_all()
        self._engine.buffers.restore()
        if self._generators is not None:
            self._generators.restore()

    def _with_rows_dealt(self, batch: Batch, place: int) -> Batch:
        """Rows of like length are run together. The window keeps its batches as they were loaded."""
        if place == 0 and not self.window.may_be_edited:
            self._dealt = [Batch(raw) for raw in self._engine.skipper.dealt(self.window.batches) or ()]
            for each in self._dealt:
                each.weight = self._engine.windows.weigh(each)
        return self._dealt[place] if self._dealt else batch

    # Each batch's share

    def extend(self, more: Window) -> None:
        """Add these batches to the window."""
        window = self.window
        window.source = more.source
        window.batches += more.batches
        window.steps += more.steps
        window.samples += more.samples
        window.has_guesses |= more.has_guesses
        window.total_tokens += more.total_tokens
        window.lent = window.lent if more.lent is None else more.lent
        self._change_total(more.total_weight)

    def _weigh_again(self, before: Batch, place: int, marks: object) -> Batch:
        """Listeners of `before_step` may have replaced the batch, or changed it."""
        window, batch = self.window, self._engine.windows.edited(before, self._run.step.batch, marks)
        self._weight_gained += batch.weight - before.weight
        self._tokens_gained += batch.tokens - before.tokens
        if place < len(window.batches):
            window.batches[place] = batch
        if place == window.steps - 1:
            weight, tokens = self._run.processes.sum([self._weight_gained, self._tokens_gained])
            self._weight_gained = self._tokens_gained = 0
            window.total_tokens += int(tokens)
            if weight:
                self._change_total(weight)
        return batch

    def _change_total(self, gained: float) -> None:
        """The steps so far had their shares of the earlier total."""
        window, before = self.window, self.window.total_weight
        window.total_weight += gained
        if window.steps > 1 and window.total_weight and not self._has_sums:
            self._optimization.scale_gradients((before or 1.0) / window.total_weight)

    def _per_weight(self) -> float:
        """What a loss is multiplied by for each unit of its batch's weight. The processes' gradients are averaged."""
        return self._run.processes.world_size / (self.window.total_weight or 1.0)

    # The steps

    def _try_steps(self) -> bool:
        """Run those that are still to do, without their events. Returns False if the update is to be redone."""
        step, last = self._run.step, None if self.awaits_batches else self.window.steps - 1
        try:
            if not self._steps_run and not self._look_ahead():
                return True
            for place in range(self._steps_run, len(self._batches)):
                self._run.state.enter_step(self.start, place)
                step.is_padding = self._batches[place].is_padding
                if not self._is_dropped:
                    self._train_batch(self._batches[place], is_last=place == last)
                self._steps_run += 1
            if self._steps_run - 1 == last:
                self._finish()
                if self._piece_size != self._engine.cutter.piece_size and self._piece_size and not self._is_dropped:
                    self._engine.cutter.note_fit(self._piece_size, self.start.steps_done)
        except Redo:
            return False
        except UncuttableError as error:
            raise refusal_to_cut(error, self._run.state.steps_done) from error
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if self._run.config.on_oom == "raise":
                if self._optimization.has_master_weights:
                    error.add_note(MASTER_WEIGHTS_ADVICE)
                raise
            oom = error.with_traceback(None)  # which holds the failed step's tensors
        else:
            return True
        step.release()
        self._make_room(oom)
        return False

    def _look_ahead(self) -> bool:
        """Before an attempt's first step. Returns False if the steps are to wait for the update's other batches."""
        return True

    def _train_batch(self, batch: Batch, is_last: bool) -> None:
        window = self.window
        if not batch.weight and self._run.processes.is_distributed:
            if not window.total_weight:
                return  # as does every other process
            if batch.is_padding or window.lent is not None:
                self._run.step.is_padding = True
                with isolated(Undo.RNG | Undo.BUFFERS, self._engine.modules, self._run.device):
                    self._train_piece(batch if batch.is_padding else window.padding(), is_last)
                return
        if self._piece_size is not None and len(pieces := self._engine.cutter.cut(batch, self._piece_size)) > 1:
            self._train_pieces(batch, pieces, is_last)
        else:
            self._train_piece(batch, is_last)

    def _train_pieces(self, whole: Batch, pieces: list[Batch], is_last: bool) -> None:
        """The step's result is the last piece's, with the loss of the whole batch."""
        self._was_split = True
        weights = [self._engine.windows.weigh(piece) for piece in pieces]
        whole_loss: torch.Tensor | float = 0.0
        for piece, weight in zip(pieces, weights, strict=True):
            share = weight / (sum(weights) or 1)
            piece.weight = whole.weight * share
            self._train_piece(piece, is_last and piece is pieces[-1])
            if share and isinstance(loss := self._run.step.result.get("loss"), torch.Tensor):
                whole_loss += loss.detach() * (1.0 if self._has_sums else share)
                self._run.step.result["loss"] = whole_loss

    def _train_piece(self, piece: Batch, is_last: bool) -> None:
        engine, step = self._engine, self._run.step
        self._piece = piece
        self._is_last_piece = is_last
        self._weight_run += piece.weight
        self._noted = {}
        step.batch = prepared = engine.prepare(piece, engine.try_step)
        with engine.packing.without_cache():
            self._train(prepared)
        if piece.weight:
            terms = engine.metrics.terms(step.result, prepared, piece.weight, required=False)
            self.terms += reweighed(terms, step.result, self._noted) if self._noted else terms

    def _announce_loss(self, loss: torch.Tensor | Mean) -> torch.Tensor:
        """The loss as the hooks leave it."""
        step = self._run.step
        value = step.result["loss"] = results.scalar_loss(loss)
        return results.scalar_loss(step.result["loss"]) if self._engine.hooks.fire("after_loss") else value

    def _announce_gradients(self, index: int) -> None:
        """Let hooks and the model see an optimizer's complete, unscaled gradients."""
        if self._optimization.gradients(index):
            self._engine.hooks.fire("before_update")
            self._engine.adapter.before_clipping()

    # Running out of memory

    def _make_room(self, error: Exception) -> None:
        """Halve the pieces, or drop the update, as `on_oom` says. Raises if it cannot be redone."""
        engine, on_oom = self._engine, self._run.config.on_oom
        of_weights = [MASTER_WEIGHTS_ADVICE] if self._optimization.has_master_weights else []
        largest = max((each.size() for each in self.window.batches), default=1)
        size = min(self._piece_size or largest, largest)
        is_exchanging = engine.has_synced_norms or self._has_exchanged()
        advice = 'Lower batch_size, or set on_oom="skip" to drop such batches.'
        if self._has_stepped():
            reason = "the optimizer was already at work"
            advice = "The model and its optimizer state need less memory."
        elif self._run.processes.is_distributed and is_exchanging:
            reason = "the processes were already exchanging gradients"
            advice = "Lower batch_size."
        elif on_oom == "skip" and not self._is_dropped:
            self._is_dropped = True
            return
        elif not self._can_redo():
            reason = "the step has several optimizers, or runs an optimizer itself"
        elif engine.runs_steps_once:
            reason = "the step may have changed an object in stateful"
        elif self._has_changed_batch():
            reason = "the step has changed its batch in place"
        elif size <= 1:
            reason = "even a single sample, or a single row of packed ones, does not fit"
        else:
            self._check_cut(-(-size // 2), error)
            self._piece_size = -(-size // 2)
            return
        cause = str(error).partition("\n")[0]
        raise torch.OutOfMemoryError(
            f"Out of memory at step {self._run.state.steps_done}, and the update cannot be redone in pieces: {reason}. "
            f"{' '.join([advice, *of_weights])} ({cause:.300})"
        ) from error

    def _has_changed_batch(self) -> bool:
        return [batches.versions(each.raw) for each in self._batches] != self._versions

    def _check_cut(self, size: int, error: Exception) -> None:
        """Raises if pieces of this size would train another model."""
        engine, reason = self._engine, None
        norms = (each for module in engine.modules for each in module.modules() if isinstance(each, _BATCH_NORMS))
        if size < _FEWEST_FOR_BATCH_NORM and any(each.training for each in norms):
            reason = f"BatchNorm would see only {size} sample(s) at a time. Lower batch_size, or put it in eval mode"
        elif not (engine.cutter.has_checked_loss or engine.step.joint or engine.are_weights_exact(self.window)):
            release_memory()
            if goes_across_samples(engine, max(self.window.batches, key=Batch.size), size, engine.try_step):
                reason = ACROSS_SAMPLES
            engine.cutter.has_checked_loss = reason is None
        if reason is not None:
            step = self._run.state.steps_done
            raise CannotCutError(f"Out of memory at step {step}, and the batch cannot be cut: {reason}.") from error

    def _has_exchanged(self) -> bool:
        """Whether other processes rely on what this attempt has sent them."""
        return True

    def _has_stepped(self) -> bool:
        """Whether it is too late to drop the update."""
        return False

    def _can_redo(self) -> bool:
        """Whether `abandon` undoes all that the steps have done."""
        return False

    def apply_on_demand(self, index: int) -> None:
        """In an inner loop that the user has written from scratch, each `optimization_step` is an update."""
        raise TypeError("The model's optimize steps the optimizers itself, so optimization_step must not be called.")

    # What differs between the two kinds

    @abc.abstractmethod
    def _train(self, prepared: Any) -> None:
        """Call `training_step` on the current piece, and leave its result in the step's context."""

    @abc.abstractmethod
    def backward(self, loss: torch.Tensor | Mean) -> None:
        """Propagate the loss with its share of the update."""

    @abc.abstractmethod
    def _finish(self) -> None:
        """End the last step."""

    @abc.abstractmethod
    def _sum_up(self) -> UpdateResult:
        """Tell what came of the update, and adjust the loss scale."""
