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
    ) -> None:
        self._optimization = optimization
        self._guard = guard
        self._reducer = reducer
        self._hooks = hooks
        self._adapter = adapter
        self._state = state
        self._context = context
        self._may_have_requests = may_have_requests  # whether the coming boundary needs a message of its own

    def run(self, index: int, attempt: Attempt, apply: Callable[[], object], by_user: bool = False) -> Verdict:
        """`apply` clips and steps. If it is `by_user`, it may have stepped a schedule too."""
        optimization = self._optimization
        if optimization.count > 1:
            optimization.shared_gradients.swap(index)
        self._reducer.finish(optimization.parameters(index))
        if optimization.scaler is not None:
            optimization.unscale(optimization.optimizers[index])
        self.announce(index)
        losses, step = attempt.losses.pop(index, []), self._state.steps_done
        if attempt.load_ahead and self._guard.reads_device:
            attempt.before_waiting()
        verdict = self._guard.judge(index, losses, step, self._votes(index, attempt), self._reducer.news)
        attempt.was_split = self._guard.anyone_split
        if verdict is Verdict.APPLIED:
            optimization.note_request_to_step(index)
            positions = optimization.positions() if by_user else None
            apply()
            optimization.advance(index, positions)
        return verdict

    def _votes(self, index: int, attempt: Attempt) -> Votes:
        no_loss = attempt.is_weightless or index in attempt.without_loss
        return Votes(no_loss, attempt.is_dropped, attempt.was_split, self._may_have_requests())

    def news(self, attempt: Attempt) -> torch.Tensor:
        """What this process adds to the gradients' own message, before its last backward pass."""
        may_be_edited = self._adapter.edits_gradients or self._hooks.listens("after_backward", "before_update")
        return self._guard.news_of(attempt.losses[0], self._votes(0, attempt), may_be_edited)

    def announce(self, index: int) -> None:
        """Let hooks and the model see the complete, unscaled gradients."""
        if (self._adapter.edits_gradients or self._hooks.listens("before_update")) and self._optimization.gradients(
            index
        ):
            self._hooks.fire("before_update")
            self._adapter.before_clipping()

    def apply(self, index: int, untouched: bool) -> None:
        """`untouched` says that no user code has run since the guard measured the gradients."""
        self._optimization.clip(index, norm_is_fresh=untouched and self._guard.is_on)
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
        verdict = self.run(index, attempt, lambda: self.apply(index, untouched=False))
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
