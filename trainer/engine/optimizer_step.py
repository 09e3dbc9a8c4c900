"""From complete gradients to changed weights. Every way of writing a step ends here."""

import logging
from collections.abc import Callable

import torch

from trainer.core.state import RunState, StepContext
from trainer.engine.attempt import Attempt
from trainer.engine.oom import is_out_of_memory
from trainer.engine.protocols import ModelAdapter
from trainer.hooks.dispatcher import Dispatcher
from trainer.optim.guard import Guard, Verdict, Votes
from trainer.optim.optimization import Optimization
from trainer.parallel.reducers import Reducer

log = logging.getLogger("trainer")


class OptimizerStep:
    """Reduces, unscales, judges and applies one optimizer's gradients. All processes come to the same verdict."""

    def __init__(
        self,
        optimization: Optimization,
        guard: Guard,
        reducer: Reducer,
        hooks: Dispatcher,
        adapter: ModelAdapter,
        state: RunState,
        context: StepContext,
        may_have_requests: Callable[[], bool],
        before_stepping: Callable[[int], None],
        always_has_loss: bool,
    ) -> None:
        self._optimization = optimization
        self._guard = guard
        self._reducer = reducer
        self._hooks = hooks
        self._adapter = adapter
        self._state = state
        self._context = context
        self._may_have_requests = may_have_requests  # whether the coming boundary needs a message of its own
        self.before_stepping = before_stepping  # it may refuse the job
        self._always_has_loss = always_has_loss

    def run(self, index: int, attempt: Attempt, apply: Callable[[], object], by_user: bool = False) -> Verdict:
        """`apply` steps the optimizer. If it is `by_user`, it may have stepped a schedule too."""
        optimization = self._optimization
        if optimization.count > 1:
            optimization.shared_gradients.swap(index)
        self._reducer.finish(optimization.parameters(index))
        if optimization.scaler is not None:
            optimization.unscale(optimization.optimizers[index])
        votes = self._votes(index, attempt)
        if self._has_listeners:
            votes = self._settled(index, votes)
            self.announce(index)
            votes = votes._replace(may_have_requests=self._may_have_requests())  # a listener may have made one
        losses, step = attempt.losses.pop(index, []), self._state.steps_done
        verdict = self._guard.judge(index, losses, attempt.buffers, step, votes, self._reducer.news)
        attempt.was_split = self._guard.anyone_split
        if verdict is Verdict.APPLIED:
            self.before_stepping(index)
            optimization.clip(index, norm_is_fresh=self._guard.is_on)
            positions = optimization.positions() if by_user else None
            with optimization.master_weights.in_steps_of(optimization.optimizers[index]):
                apply()
            optimization.advance(index, positions)
        return verdict

    def _votes(self, index: int, attempt: Attempt) -> Votes:
        missing = sum(attempt.without_loss.get(index, ()))
        with_loss = sum(attempt.weights) - missing
        return Votes(with_loss, missing, attempt.is_dropped, attempt.was_split, self._may_have_requests())

    def _settled(self, index: int, votes: Votes) -> Votes:
        """Make the gradients a mean over the batches that had a loss, ahead of the guard, so that listeners see it."""
        if self._always_has_loss:
            return votes
        with_loss, without_loss = self._guard.processes.sum(votes[:2])
        if not (with_loss and without_loss):
            return votes
        self._optimization.scale_own_gradients(index, (with_loss + without_loss) / with_loss)
        return votes._replace(without_loss=0.0)

    def news(self, attempt: Attempt) -> torch.Tensor:
        """What this process adds to the gradients' own message, before its last backward pass."""
        may_be_edited = self._adapter.edits_gradients or self._hooks.listens("after_backward", "before_update")
        peaks = attempt.buffers.peaks() if attempt.buffers is not None and self._guard.is_on else []
        return self._guard.news_of(attempt.losses[0] + peaks, self._votes(0, attempt), may_be_edited)

    @property
    def _has_listeners(self) -> bool:
        return self._adapter.edits_gradients or self._hooks.listens("before_update")

    def announce(self, index: int) -> None:
        """Let hooks and the model see the complete, unscaled gradients."""
        if self._has_listeners and self._optimization.gradients(index):
            self._hooks.fire("before_update")
            self._adapter.before_clipping()

    def apply(self, index: int) -> None:
        try:
            self._optimization.step(index)
        except Exception as error:
            if not (self._state.updates_done or is_out_of_memory(error)):
                error.add_note(
                    "If this optimizer needs a closure or the graph, run the cycle in TrainerModel.optimize."
                )
            raise

    def run_outside_update(self, attempt: Attempt) -> None:
        """For an inner loop that the user has written from scratch: each call is an update, and is counted here."""
        optimization, index = self._optimization, self._context.optimizer_idx
        is_last = index == optimization.count - 1
        self._reducer.prepare()
        verdict = self.run(index, attempt, lambda: self.apply(index))
        while self._guard.faults:  # such a loop's samples are unknown, and its steps cannot be replayed
            if not (fault := self._guard.faults.pop()).is_routine:
                log.warning("%s", fault.describe(self._state.steps_done, self._state.steps_done))
        if is_last and verdict is Verdict.APPLIED:
            self._state.count_update(0, applied=True)
            self._hooks.fire("after_update")
        optimization.zero(index)
        if is_last:
            optimization.update_scale(keep=verdict is Verdict.NON_FINITE)
            self._state.count_step()
