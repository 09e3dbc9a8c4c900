"""One update: the steps on a window of batches with their events, tried again if memory runs out."""

import copy
from typing import Any

import torch
from torch import nn

from trainer.core import batches, rng
from trainer.core.buffers import BufferSnapshot
from trainer.core.state import Progress, RunState, StepContext
from trainer.data.counter import UncuttableError
from trainer.data.window import Weigher, Window
from trainer.engine.attempt import Attempt, Piece, UpdateResult
from trainer.engine.oom import MASTER_WEIGHTS_ADVICE, OomPolicy, is_out_of_memory, release_memory
from trainer.engine.protocols import Overrides
from trainer.engine.update_style import UpdateStyle
from trainer.hooks.dispatcher import Dispatcher
from trainer.optim.optimization import Optimization
from trainer.parallel.processes import Processes
from trainer.parallel.reducers import Reducer
from trainer.scoring.averages import Term
from trainer.scoring.metric_set import MetricSet

_NOT_OVER = UpdateResult(applied=False, skipped=False, split=False, terms=[])


class Updater:
    """Walks a window. An attempt that fails leaves the counters, gradients and buffers as it found them."""

    def __init__(
        self,
        style: UpdateStyle,
        oom: OomPolicy,
        weigher: Weigher,
        modules: list[nn.Module],
        optimization: Optimization,
        reducer: Reducer,
        processes: Processes,
        metrics: MetricSet,
        overrides: Overrides,
        hooks: Dispatcher,
        state: RunState,
        context: StepContext,
    ) -> None:
        self.style = style
        self.buffers = BufferSnapshot(modules)
        self._oom = oom
        self._weigher = weigher
        self._modules = modules
        self._optimization = optimization
        self._reducer = reducer
        self._processes = processes
        self._metrics = metrics
        self._overrides = overrides
        self._hooks = hooks
        self._state = state
        self._context = context
        self._current: tuple[Attempt, rng.RngSnapshot | None] | None = None  # with where the generators stood
        has_synced_norms = any(isinstance(each, nn.SyncBatchNorm) for each in modules[0].modules())
        self._has_dropout_of_cudnn = rng.has_dropout_of_cudnn(modules, optimization.device)
        self._steps_communicate = style.is_manual or has_synced_norms

    @property
    def may_edit_batches(self) -> bool:
        return self._hooks.may_edit_batches

    @property
    def pending_terms(self) -> list[Term]:
        """Of the steps that have run in an update that is not over."""
        return self._current[0].terms if self._current else []

    def run(self, window: Window) -> UpdateResult:
        """Train on the window. The caller counts its last step, and announces that step's end.

        For a window that `is_open`, the next call goes on with the same update.
        """
        start = self._state.progress
        attempt, generators = self._current = self._current or self._begin()
        self.style.begin(attempt)
        try:
            self._try_until_it_fits(window, attempt, start, generators)
            if window.is_open:
                return _NOT_OVER
            result = self.style.result()
        except BaseException:  # the caller may catch it and call `fit` again, which takes this window again
            self._state.enter_step(start, 0)
            self.abandon()
            raise
        finally:
            self.style.end()
        self._current = None
        if result.is_spoilt:
            self.buffers.restore()
        return result

    def _begin(self) -> tuple[Attempt, rng.RngSnapshot | None]:
        self._reducer.prepare()
        self.buffers.take()
        if self._has_dropout_of_cudnn:  # so that its masks follow from the generator, which a checkpoint holds
            rng.RngSnapshot(self._optimization.device).restore()
        may_redo = self.style.can_redo and self._oom.splits
        return Attempt(self.buffers), rng.RngSnapshot(self._optimization.device) if may_redo else None

    def extend(self, window: Window, more: Window) -> None:
        """Add batches to an open window."""
        window.batches += more.batches
        window.hints += more.hints
        window.weights += more.weights
        window.steps += more.steps
        window.samples += more.samples
        window.tokens += more.tokens
        window.total_tokens += more.total_tokens
        window.padding_batch = more.padding_batch if window.padding_batch is None else window.padding_batch
        self._change_total(window, more.total_weight)

    def abandon(self) -> None:
        """Undo the update that is not over."""
        if self._current is not None:
            generators, self._current = self._current[1], None
            self._undo(generators)

    def _try_until_it_fits(
        self, window: Window, attempt: Attempt, start: Progress, generators: rng.RngSnapshot | None
    ) -> None:
        size = first_size = self._oom.piece_size.remembered
        while True:
            try:
                self._try(window, attempt, start, size)
                break
            except UncuttableError as error:
                raise self._oom.refusal_to_cut(error, self._state.steps_done) from error
            except Exception as error:
                if not self._oom.handles(error):
                    if is_out_of_memory(error) and self._optimization.has_master_weights:
                        error.add_note(MASTER_WEIGHTS_ADVICE)
                    raise
                size = self._after_oom(error, window, attempt, size)
            # Out here, because the traceback holds the failed step's tensors.
            self._context.release()
            attempt.restart()
            self._undo(generators)
            release_memory()
        if size is not None and size != first_size and not attempt.is_dropped:
            self._oom.piece_size.fitted(size, start.steps_done)

    def _after_oom(self, error: Exception, window: Window, attempt: Attempt, size: int | None) -> int | None:
        has_stepped = self.style.has_stepped(attempt)
        return self._oom.next_size(
            error,
            window,
            attempt,
            size,
            step=self._state.steps_done,
            has_stepped=has_stepped or attempt.is_stepping,
            has_communicated=self._processes.is_distributed and (self._reducer.in_flight or self._steps_communicate),
            can_redo=self.style.can_redo,
            has_master_weights=self._optimization.has_master_weights,
        )

    def _undo(self, generators: rng.RngSnapshot | None) -> None:
        self._optimization.zero_all()
        self.buffers.restore()
        if generators is not None:
            generators.restore()

    def _try(self, window: Window, attempt: Attempt, start: Progress, size: int | None) -> None:
        """A step's events fire once, however often it is tried."""
        for step in range(attempt.steps_run, window.steps):
            self._state.enter_step(start, step)
            self._context.is_padding = step >= len(window.batches)
            if step >= attempt.steps_announced:
                attempt.steps_announced = step + 1
                self._announce(window, step, attempt)
            if not attempt.is_dropped:
                self._train_step(window, step, attempt, size)
            attempt.steps_run = step + 1
            if attempt.steps_ended <= step and (step < window.steps - 1 or window.is_open):
                attempt.steps_ended = step + 1
                self._state.count_step()
                self._hooks.fire("after_step")
        if not window.is_open:
            self.style.finish()

    def _announce(self, window: Window, step: int, attempt: Attempt) -> None:
        """Fire `before_step`, whose listeners may replace the batch or change it."""
        context = self._context
        context.batch = copy.deepcopy(window.padding_batch) if context.is_padding else window.batches[step]
        context.result = {}
        self._hooks.fire("before_step")
        if context.is_padding:
            attempt.padding_batch = context.batch
        else:
            window.batches[step] = context.batch
            attempt.batch_versions.append(batches.versions(context.batch))
            if window.may_be_edited:
                weight = self._weigher.weigh_again(context.batch, window.hints[step], window.weights[step])
                attempt.weight_gained += weight - window.weights[step]
                window.weights[step] = weight
                if window.tokens[step]:
                    attempt.tokens_gained += self._weigher.tokens_gained(context.batch, window.tokens[step])
        if window.may_be_edited and step == window.steps - 1:
            self._settle_total(window, attempt)

    def _settle_total(self, window: Window, attempt: Attempt) -> None:
        """All batches are now as they will be trained on."""
        gained, tokens = self._processes.sum([attempt.weight_gained, attempt.tokens_gained])
        attempt.weight_gained = 0.0
        attempt.tokens_gained = 0
        window.total_tokens += int(tokens)
        if gained:
            self._change_total(window, gained)

    def _change_total(self, window: Window, gained: float) -> None:
        """The steps so far had their shares of the earlier total."""
        before = window.total_weight
        window.total_weight += gained
        if window.steps > 1 and window.total_weight and not self._metrics.loss_is_summed:
            self._optimization.scale_gradients((before or 1.0) / window.total_weight)

    def _train_step(self, window: Window, step: int, attempt: Attempt, size: int | None) -> None:
        is_last = step == window.steps - 1 and not window.is_open
        weight = 0.0 if self._context.is_padding else window.weights[step]
        if not weight and self._processes.is_distributed:
            if not window.total_weight:
                return  # as does every other process
            if self._context.is_padding or window.padding_batch is not None:
                self._pad(window, attempt, is_last)
                return
        processes = self._processes.world_size  # their gradients are averaged
        if self._metrics.loss_is_summed:
            factor = float(processes if weight else 0)
        else:
            factor = weight * processes / (window.total_weight or 1.0)
        whole = Piece(window.batches[step], weight, factor, is_last)
        if size is not None and len(pieces := self._weigher.split(whole.raw, window.hints[step], size)) > 1:
            self._train_in_pieces(whole, pieces, attempt)
        else:
            self._train_piece(whole, attempt)

    def _pad(self, window: Window, attempt: Attempt, is_last: bool) -> None:
        """Run a borrowed batch at weight 0, to take part in the step's collectives. It leaves no trace."""
        context = self._context
        was_announced = context.is_padding  # if not, it stands in for a batch of our own that has no weight
        batch = attempt.padding_batch if was_announced else copy.deepcopy(window.padding_batch)
        buffers = BufferSnapshot(self._modules)
        buffers.take()
        context.is_padding = True
        with rng.isolated(device=self._optimization.device):
            self._train_piece(Piece(batch, 0.0, 0.0, is_last, is_padding=True), attempt)
        buffers.restore()

    def _train_in_pieces(self, whole: Piece, pieces: list[tuple[Any, int | None]], attempt: Attempt) -> None:
        attempt.was_split = True
        weights = [self._weigher.weigh(raw, hint) for raw, hint in pieces]
        whole_loss: torch.Tensor | float = 0.0
        for place, (raw, _) in enumerate(pieces):
            share = weights[place] / (sum(weights) or 1)
            of_loss = float(share > 0) if self._metrics.loss_is_summed else share
            is_last = whole.is_last and place == len(pieces) - 1
            self._train_piece(Piece(raw, whole.weight * share, whole.factor * of_loss, is_last), attempt)
            if share and isinstance(loss := self._context.result.get("loss"), torch.Tensor):
                whole_loss += loss.detach() * of_loss
                self._context.result["loss"] = whole_loss

    def _train_piece(self, piece: Piece, attempt: Attempt) -> None:
        self._context.batch = batch = self._overrides.prepare_input_batch(batches.own_copy(piece.raw))
        self.style.train(piece, batch)
        if piece.weight:
            attempt.terms += self._metrics.terms(self._context.result, batch, piece.weight, required=False)
