"""One update: the steps on a window of batches with their events, tried again if memory runs out."""

from typing import Any

import torch
from torch import nn

from trainer.core import batches, rng
from trainer.core.state import Progress, RunState, StepContext
from trainer.core.weights import BufferSnapshot
from trainer.data.window import Window, checked_weight
from trainer.engine.attempt import Attempt, Piece, UpdateResult
from trainer.engine.oom import OomPolicy, release_memory
from trainer.engine.protocols import Overrides
from trainer.engine.update_style import UpdateStyle
from trainer.hooks.dispatcher import Dispatcher
from trainer.optim.optimization import Optimization
from trainer.parallel.processes import Processes
from trainer.parallel.reducers import Reducer
from trainer.scoring.metric_set import MetricSet


class Updater:
    """Walks a window. An attempt that fails leaves the counters, gradients and buffers as it found them."""

    def __init__(
        self,
        style: UpdateStyle,
        oom: OomPolicy,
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
        self._optimization = optimization
        self._reducer = reducer
        self._processes = processes
        self._metrics = metrics
        self._overrides = overrides
        self._hooks = hooks
        self._state = state
        self._context = context
        has_synced_norms = any(isinstance(each, nn.SyncBatchNorm) for each in modules[0].modules())
        self.needs_padding = style.is_manual or reducer.needs_padding or has_synced_norms

    def run(self, window: Window) -> UpdateResult:
        """Train on the window. The caller counts its last step, and announces that step's end."""
        start = self._state.progress
        attempt = Attempt(is_weightless=window.total_weight == 0)
        self._reducer.prepare()
        self.buffers.take()
        generators = rng.RngSnapshot(self._optimization.device) if self.style.can_redo and self._oom.splits else None
        self.style.begin(attempt)
        try:
            self._try_until_it_fits(window, attempt, start, generators)
            result = self.style.result()
        except BaseException:  # the caller may catch it and call `fit` again, which takes this window again
            self._state.enter_step(start, 0)
            self._undo(generators)
            raise
        finally:
            self.style.end()
        if result.is_spoilt:
            self.buffers.restore()
        return result

    def _try_until_it_fits(
        self, window: Window, attempt: Attempt, start: Progress, generators: rng.RngSnapshot | None
    ) -> None:
        size = first_size = self._oom.piece_size.remembered
        while True:
            try:
                self._try(window, attempt, start, size)
                break
            except Exception as error:
                if not self._oom.handles(error):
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
        has_stepped = not self.style.is_manual and len(attempt.verdicts) == self._optimization.count
        return self._oom.next_size(
            error,
            window,
            attempt,
            size,
            step=self._state.steps_done,
            has_stepped=has_stepped or attempt.is_stepping,
            has_communicated=self._processes.is_distributed and (self._reducer.in_flight or self.needs_padding),
            can_redo=self.style.can_redo,
        )

    def _undo(self, generators: rng.RngSnapshot | None) -> None:
        self._optimization.zero_all()
        self.buffers.restore()
        if generators is not None:
            generators.restore()

    def _try(self, window: Window, attempt: Attempt, start: Progress, size: int | None) -> None:
        """A step's events fire once, however often it is tried."""
        for step in range(window.steps):
            self._state.enter_step(start, step)
            if step >= attempt.steps_announced and window.has_events(step):
                attempt.steps_announced = step + 1
                self._announce(window, step, attempt)
            if not attempt.is_dropped:
                self._train_step(window, step, attempt, size)
            if attempt.steps_ended <= step < window.steps - 1:
                attempt.steps_ended = step + 1
                self._state.count_step()
                if window.has_events(step):
                    self._hooks.fire("after_step")
        self.style.finish()

    def _announce(self, window: Window, step: int, attempt: Attempt) -> None:
        context, is_own = self._context, step < len(window.batches)
        context.batch = window.batches[step] if is_own else window.padding_batch
        context.result = {}
        self._hooks.fire("before_step")
        if is_own:
            window.batches[step] = context.batch  # a hook may have replaced it
            attempt.batch_versions.append(batches.versions(context.batch))

    def _train_step(self, window: Window, step: int, attempt: Attempt, size: int | None) -> None:
        is_own, is_last = step < len(window.batches), step == window.steps - 1
        weight = window.weights[step] if is_own else 0.0
        if window.padding_batch is not None and not weight:
            with rng.isolated(device=self._optimization.device):
                self._train_piece(Piece(window.padding_batch, 0.0, 0.0, is_last, is_padding=True), attempt)
        elif is_own:
            factor = weight * self._processes.world_size / window.total_weight if weight else 0.0
            whole = Piece(window.batches[step], weight, factor, is_last)
            parts = 1 if size is None else -(-(batches.size_of(whole.raw) or 1) // size)
            if parts == 1:
                self._train_piece(whole, attempt)
            else:
                self._train_in_pieces(whole, parts, attempt)

    def _train_in_pieces(self, whole: Piece, parts: int, attempt: Attempt) -> None:
        attempt.was_split = True
        pieces = list(self._overrides.split_batch(batches.own_copy(whole.raw), parts))
        weights = [checked_weight(self._overrides.batch_weight(piece)) for piece in pieces]
        whole_loss: torch.Tensor | float = 0.0
        for place, raw in enumerate(pieces):
            share = weights[place] / (sum(weights) or 1)
            is_last = whole.is_last and place == len(pieces) - 1
            self._train_piece(Piece(raw, whole.weight * share, whole.factor * share, is_last), attempt)
            if share and isinstance(loss := self._context.result.get("loss"), torch.Tensor):
                whole_loss += loss.detach() * share
                self._context.result["loss"] = whole_loss

    def _train_piece(self, piece: Piece, attempt: Attempt) -> None:
        self._context.batch = batch = self._overrides.prepare_input_batch(batches.own_copy(piece.raw))
        self.style.train(piece, batch)
        if piece.weight:
            attempt.terms += self._metrics.terms(self._context.result, batch, piece.weight, required=False)

    def catch_up_with(self, rank: int) -> None:
        """A process that sat out a step has missed its hooks, which may set a rate or change the weights."""
        processes, optimizers = self._processes, self._optimization.optimizers
        if not processes.any(self._hooks.listens_on_all_processes("before_step", "after_step")):
            return
        groups = [group for each in optimizers for group in each.param_groups]
        numbers = [{key: value for key, value in group.items() if isinstance(value, float)} for group in groups]
        for group, theirs in zip(groups, processes.broadcast(numbers, rank), strict=True):
            group.update(theirs)
        parameters = self._optimization.all_parameters()
        states: list[Any] = [getattr(each, "state", {}).get(p, {}) for each in optimizers for p in parameters]
        moments = [value for state in states for value in state.values() if torch.is_tensor(value) and value.ndim]
        processes.broadcast_tensors([*parameters, *moments, *(self._hooks.averaged_weights() or {}).values()], rank)
