"""The work behind `RollbackHook`."""

import dataclasses
import logging
import math
import weakref
from typing import Any

from trainer.core import storage
from trainer.core.events import EventLog
from trainer.core.table import Stateful
from trainer.data.window import Window
from trainer.engine.engine import Engine
from trainer.engine.evaluation import Evaluator
from trainer.engine.update import UpdateResult
from trainer.errors import DivergenceError
from trainer.hooks import RollbackHook
from trainer.hooks.loop import LoopHook
from trainer.optim.rates import base_rate
from trainer.run.checkpointer import Checkpointer
from trainer.run.commands import Commands
from trainer.run.control import Decision
from trainer.run.given_rate import SentRate
from trainer.run.model_state import Weights
from trainer.run.rewind import Rewinder
from trainer.scoring.averages import read_numbers
from trainer.scoring.divergence import UPDATES_PER_LOOK, LossCurve

log = logging.getLogger("trainer")

_MARGIN = 50  # updates before the best point
_LONGEST_INTERVAL = 1600  # updates between anchors
_SHARE_EXPLAINED = 0.2  # of the rise in the loss, which the older weights must take back to win
_WINS_NEEDED = 7
_LOSSES_ALLOWED = 1
_FAILURES_TO_SUSPECT = 5  # in a row. The test must be over before the guard ends the run.


class Rollback(LoopHook, Stateful):
    """Keeps checkpoints to go back to, the anchors, and tests a suspicion on the batches that follow it.

    All that it decides follows from its saved state, so a run that is killed at any point comes to the same decisions.
    While the store is down, the test and the going back wait for it, and the run trains on.
    """

    def __init__(
        self,
        hook: RollbackHook,
        engine: Engine,
        evaluator: Evaluator,
        checkpointer: Checkpointer,
        rewinder: Rewinder,
        commands: Commands,
        events: EventLog,
        weights: Weights,
        sent_rate: SentRate,
    ) -> None:
        self._hook = hook
        self._state = engine.run.state
        self._processes = engine.run.processes
        self._guard = engine.guard
        self._optimization = engine.optimization
        self._loss_on = evaluator.training_loss
        # Both hold the table of state, which holds this object.
        self._checkpointer: Checkpointer = weakref.proxy(checkpointer)
        self._rewinder: Rewinder = weakref.proxy(rewinder)
        self._commands = commands
        self._events = events
        self._weights = weights
        self._sent_rate = sent_rate
        self._older: dict[str, Any] | None = None  # the anchor's weights, during a test
        self.reset()

    def reset(self) -> None:
        self._curve = LossCurve()
        self._pending: list[list[tuple[Any, Any]]] = []  # each update's losses with their weights, on this process
        self._anchors: list[tuple[int, int]] = []  # an update and its step
        self._test: list[bool] | None = None  # on each batch so far, whether the older weights won
        self._set_count(0)

    def _set_count(self, count: int) -> None:
        """The hook only shows it, since other trainers may have the same hook."""
        self._count = self._hook.rollbacks = count

    @property
    def _updates(self) -> int:
        return self._curve.updates + len(self._pending)

    @property
    def _good_anchor(self) -> tuple[int, int]:
        early_enough = [each for each in self._anchors if each[0] <= self._curve.best_at - _MARGIN]
        return early_enough[-1] if early_enough else self._anchors[0]

    def _good_file(self) -> str:
        return self._checkpointer.store.path_of(_file_of(self._good_anchor[1]))

    # Following the run

    def window_taken(self, window: Window) -> None:
        if self._test is not None and self._older is None and self._checkpointer.store_answers():
            self._read_anchor()
        if self._test is None or self._older is None:
            return
        now = self._loss_on(window)
        with self._weights.undone():
            self._weights.load_state_dict(self._older)
            then = self._loss_on(window)
        rise = max(now - self._curve.best, 0.0)  # on harder data, older weights may win by a hair
        self._test.append(math.isfinite(then) and (not math.isfinite(now) or now - then > _SHARE_EXPLAINED * rise))

    def window_done(self, window: Window, result: UpdateResult) -> None:
        own = [(value, 1.0 if weight is None else weight) for name, value, weight, _ in result.terms if name == "loss"]
        self._pending.append(own)
        if len(self._pending) == UPDATES_PER_LOOK:
            sums = self._processes.sum([number for pair in self._pending_sums() for number in pair])
            self._curve.add(
                [total / count if count else math.inf for total, count in zip(sums[::2], sums[1::2], strict=True)]
            )
            self._pending = []

    def _pending_sums(self) -> list[tuple[float, float]]:
        return [(sum(loss * w for loss, w in each), sum(w for _, w in each)) for each in self._pending_numbers()]

    def _pending_numbers(self) -> list[list[tuple[float, float]]]:
        values = iter(read_numbers([value for each in self._pending for value, _ in each]))
        return [[(next(values), weight) for _, weight in each] for each in self._pending]

    def at_safe_point(self, decision: Decision) -> None:
        if self._test is not None and self._test.count(False) > _LOSSES_ALLOWED:
            self._test = self._older = None
            self._curve.dismiss()
        elif self._test is not None and sum(self._test) >= _WINS_NEEDED:
            if self._checkpointer.store_answers():
                self._go_back()
                decision.leave = True
        elif self._test is None and self._anchors:
            is_suspect = self._curve.is_suspect or self._guard.failing_streak == _FAILURES_TO_SUSPECT
            self._test = [] if is_suspect else None
        decision.save |= self._set_anchor()

    def _read_anchor(self) -> None:
        if self._processes.on_main(lambda: storage.is_file(self._good_file())):
            saved = self._checkpointer.read_own(self._processes.broadcast(self._good_file()))
            self._older = {key: saved[key] for key in Weights.KEYS if key in saved}
            return
        log.warning("The run may be diverging, but %s is gone, so it cannot go back.", _file_of(self._good_anchor[1]))
        self._anchors.remove(self._good_anchor)
        self._test = None

    def _set_anchor(self) -> bool:
        """At intervals that grow with the run, to an eighth of it."""
        last = self._anchors[-1][0] if self._anchors else None
        is_due = last is None or self._updates >= last + min(max(_MARGIN, last // 8), _LONGEST_INTERVAL)
        if not is_due or self._test is not None or self._guard.failing_streak:
            return False
        self._anchors.append((self._updates, self._state.steps_done))
        self._anchors = sorted({self._good_anchor, *self._anchors[-3:]})
        self._protect_anchors()
        return True

    def _protect_anchors(self) -> None:
        self._checkpointer.store.protected = {_file_of(step) for _, step in self._anchors}

    # Going back

    def _go_back(self) -> None:
        path, step, count = self._processes.broadcast(self._good_file()), self._state.steps_done, self._count
        if count >= self._hook.max_rollbacks:
            self._checkpointer.finish(save=False)
            raise DivergenceError(
                f"The run has diverged at step {step}, after {count} rollback(s). Its last good checkpoint is "
                f"{storage.without_credentials(path)}. Continue from that one, with a lower lr or with grad_clip."
            )
        self._rewinder.go_back(path, lambda: self._train_on(step, count + 1))

    def _train_on(self, diverged_at: int, count: int) -> None:
        """The anchor is written anew with the lower rate. A kill before that leads to the same rollback again."""
        step = self._state.steps_done
        self._set_count(count)
        self._anchors = [(self._updates, step)]
        self._protect_anchors()
        self._sent_rate.set(base_rate(self._optimization) * self._hook.lr_factor)
        rate = base_rate(self._optimization)
        self._commands.drop_rates_from(step)
        if self._processes.is_main:
            detail = f"The run diverged by step {diverged_at}. It goes back to step {step}, at lr {rate:.3g}."
            self._events.add(diverged_at, "rollback", id=count, to_step=step, lr=rate, detail=detail)
            log.warning("%s This is rollback %d of at most %d.", detail, count, self._hook.max_rollbacks)
        self._checkpointer.save_now()

    def state_dict(self) -> dict[str, Any]:
        own = {"anchors": self._anchors, "test": self._test, "rollbacks": self._count}
        return {**own, "curve": dataclasses.asdict(self._curve), "pending": self._pending_numbers()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._curve = LossCurve(**state["curve"])
        self._pending = list(state["pending"])
        self._anchors = list(state["anchors"])
        self._test = None if state["test"] is None else list(state["test"])
        self._older = None
        self._set_count(state["rollbacks"])
        self._protect_anchors()


def _file_of(step: int) -> str:
    return f"checkpoint_{step}.pth"
