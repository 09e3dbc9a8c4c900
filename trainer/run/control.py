"""What the loop does next: requests that all processes must agree on, saves that are due, and the run's limits."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trainer.context import RunContext
from trainer.core.signals import NO_SIGNALS, Interrupted, Signals
from trainer.data.window import Window
from trainer.engine.update import UpdateResult
from trainer.hooks.dispatcher import Dispatcher
from trainer.hooks.loop import LoopHook
from trainer.optim.guard import Guard
from trainer.run.checkpointer import Checkpointer
from trainer.run.commands import Commands
from trainer.run.durations import Durations
from trainer.run.length import RunLength

log = logging.getLogger("trainer")


@dataclass(slots=True)
class Decision:
    """What all processes do at a safe point, in this order."""

    evaluate: bool
    save: bool
    leave: bool  # the epoch's training: to stop, to end the run or to load a checkpoint

    def __or__(self, later: "Decision") -> "Decision":
        return Decision(self.evaluate or later.evaluate, self.save or later.save, later.leave)


class Control(LoopHook):
    """Anyone may make a request at any time. It takes effect at the next decision, on all processes at once."""

    def __init__(
        self,
        run: RunContext,
        hooks: Dispatcher,
        checkpointer: Checkpointer,
        commands: Commands,
        length: RunLength,
        durations: Durations,
        guard: Guard,
        can_evaluate: Callable[[], bool],
    ) -> None:
        self._config = run.config
        self._state = run.state
        self._processes = run.processes
        self._context = run.step
        self._hooks = hooks
        self._checkpointer = checkpointer
        self._commands = commands
        self._length = length
        self._durations = durations
        self._guard = guard
        self._can_evaluate = can_evaluate
        self.signals = Signals()
        # User code may hold a collective, which one process must not leave alone.
        self.signals_in_user_code = NO_SIGNALS if run.processes.is_distributed else self.signals
        self.is_running = False
        self.is_stopping = False  # agreed by all processes
        self.was_cut_short = False  # the epoch's training has been left with batches to go
        self.was_ended_by_hook = False
        self.has_open_update = False  # between two calls of a script that feeds the batches itself
        self.is_whole = True  # while it is not, saves wait. An error leaves it so, and nothing is saved after it.
        self._may_save = True
        self._unchanged_in: str | None = None  # meanwhile, the checkpoint that holds the run as it stands
        self._is_save_due = False
        self._has_agreed = False  # by the last update's own message: no process has a request
        self._stop_requested = False
        self._save_requested = False
        self._evaluation_requested = False
        self._load_requested: str | None = None

    # Decisions

    def window_done(self, window: Window, result: UpdateResult) -> None:
        crossed = self._durations.crossed
        self._is_save_due |= ("save_step" in crossed or "checkpoint_every" in crossed) and self._config.save_checkpoints
        if ("run_eval_steps" in crossed or "evaluate_every" in crossed) and self._can_evaluate():
            self._state.evaluation_due = True
        self._has_agreed = not self._guard.anyone_may_have_requests

    def epoch_opened(self) -> None:
        self.was_cut_short = self._is_save_due = self._has_agreed = False

    def decide(self) -> Decision:
        """Within an epoch."""
        save = (not self._has_agreed and self._agree()) or self._is_save_due
        self._is_save_due = self._has_agreed = False
        leave = self.has_reached_limit() or self.is_stopping or self._checkpointer.to_load is not None
        return Decision(self._state.evaluation_due, save, leave)

    def has_nothing_due_after(self, window: Window) -> bool:
        """Within its update. What the clock or a request brings later waits for the next safe point but one."""
        is_due = self._is_save_due or self._state.evaluation_due or self._durations.may_be_crossed_by(window)
        is_last = self._state.updates_done + 1 >= self._length.most_updates or self._durations.has_trained_enough
        return not (is_due or is_last or self.has_requests())

    def wants_save_after_epoch(self) -> bool:
        is_due = self._config.save_checkpoints and self._durations.is_due_after("checkpoint_every", self._state.epoch)
        return self._agree() or is_due

    def has_reached_limit(self) -> bool:
        """Whether a hook on any process ends the run, or a limit other than its epochs."""
        hooks = self._hooks
        if hooks.may_end_on_one_process:
            self.was_ended_by_hook = self._processes.any(hooks.ends_run())
        elif hooks.enders:
            self.was_ended_by_hook = hooks.ends_run()
        return self.was_ended_by_hook or self._length.is_reached_by_updates

    def is_stopped(self) -> bool:
        """Whether the run is to close here, for another reason than its epochs. It settles no new request."""
        state = self._state
        if not state.has_training_left or self.has_open_update:  # the epoch's or the update's end is still to come
            return False
        return self.was_cut_short or self.is_stopping or (state.is_recorded and self.has_reached_limit())

    def settle_requests(self) -> None:
        """Those that were made between two epochs, or before the first."""
        if self._state.has_training_left and not self.was_cut_short and self._agree():
            self._checkpointer.save()

    def is_over(self) -> bool:
        return self.is_stopped() or (self._state.has_training_left and self._state.epoch >= self._length.epochs)

    # Consistency

    @property
    def is_consistent(self) -> bool:
        """Whether the parts' states fit together, so that a checkpoint of them would continue exactly."""
        return self.is_whole and self._hooks.is_consistent and not self.has_open_update

    @property
    def is_in_step(self) -> bool:
        """Inside an update or an evaluation, where the state is not the one that a checkpoint needs."""
        is_in_update = self.has_open_update or (self.is_running and not self.is_consistent)
        return is_in_update or not self._context.training

    @contextlib.contextmanager
    def not_saving(self, is_repeat: bool) -> Iterator[None]:
        """Around an event whose effects are not to be saved: it comes too early, or is a repeat that will be undone."""
        before = self._may_save, self._unchanged_in
        self._may_save = False
        self._unchanged_in = self._checkpointer.current_file if is_repeat else None
        try:
            yield
        finally:
            self._may_save, self._unchanged_in = before

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if not self.is_whole:
            log.warning("The last call broke off inside an update. To go on exactly, use continue_path instead.")
        self.is_whole = True
        self._hooks.is_consistent = True
        self.is_running = True
        try:
            with self.signals.handled():
                yield
        finally:
            self.is_running = False

    @contextlib.contextmanager
    def requests_dropped(self) -> Iterator[None]:
        """For trial updates: a request is put off as inside an update, and then forgotten."""
        before = dict(vars(self))
        self.is_running = True
        self.is_whole = False
        try:
            yield
        finally:
            vars(self).update(before)

    # Requests

    def request_stop(self) -> None:
        self._stop_requested = True

    def request_evaluation(self) -> None:
        self._evaluation_requested = True

    def request_save(self) -> bool:
        """Returns whether the caller is to save now. If not, the save waits for the next safe point, or is needless.

        A hook may run on some processes only, so on several its requests always wait.
        """
        if self.repeated_checkpoint is not None:
            return False
        if self.is_in_step or self._is_lone_request or not self._may_save:
            self._save_requested = True
            return False
        self._processes.meet("save_checkpoint")
        self._hooks.finish_events()
        return True

    @property
    def _is_lone_request(self) -> bool:
        return self._processes.is_distributed and (self._hooks.is_firing or self._hooks.is_on_main_only)

    @property
    def repeated_checkpoint(self) -> str | None:
        """In an event that fires again and will be undone: the file that holds the run as it stands."""
        return None if self._is_lone_request else self._unchanged_in

    def save_if_requested(self) -> None:
        """Where no safe point is to come. Every process must call it."""
        if self._processes.any(self._save_requested and self.is_consistent):
            self._save_requested = False
            self._checkpointer.save(wait=True)

    def request_load(self, path: str) -> None:
        self._load_requested = path

    def drop_late_load(self) -> None:
        """The run has passed its last safe point, and a later `fit` must not carry the request out."""
        if self._load_requested or self._checkpointer.to_load:
            log.warning("load_checkpoint was called as the run was ending, and had no effect. Call it after fit.")
        self._load_requested = self._checkpointer.to_load = self._checkpointer.store.pinned = None

    def forget_stop(self) -> None:
        """The stop has been carried out, and the next call trains on."""
        self._stop_requested = self.is_stopping = self.was_cut_short = False

    def has_requests(self) -> bool:
        return any(self._local_requests())

    def _local_requests(self) -> tuple[int, ...]:
        store = self._checkpointer.store
        save = self._save_requested or (store.clock_says_save() and self._config.save_checkpoints)
        load = self._load_requested is not None
        news = (store.has_news, self._commands.are_waiting)
        return self.signals.received, self._stop_requested, save, self._evaluation_requested, load, *news

    def _agree(self) -> bool:
        """Settle, with one message, what any process has seen or asked for. Returns whether to save."""
        requests = self._local_requests()
        if not (self._processes.is_distributed or any(requests)):
            return False
        signalled, stop, save, evaluate, load, news, commands = self._processes.sum(requests)
        if commands and not signalled:
            sent = self._commands.take()
            self._stop_requested |= "stop" in sent
            stop += "stop" in sent
            save += "save" in sent or ("stop" in sent and not self._config.save_checkpoints)
            evaluate += "evaluate" in sent
        if evaluate:
            self._state.evaluation_due = True
            self._evaluation_requested = False
        if signalled:
            self.check_signals()
        self.is_stopping = stop > 0
        self._save_requested = False
        if load:
            self._checkpointer.to_load = next(filter(None, self._processes.gather(self._load_requested)))
            self._checkpointer.store.pinned = self._checkpointer.to_load
            self._load_requested = None
        if news:
            self._checkpointer.announce()
        return save > 0

    def check_saves_and_signals(self) -> None:
        """In a loop of the user's own, which may have no further boundary. With nothing to tell, it is one message."""
        self._checkpointer.store.writer.wait()
        if self._processes.any(self._checkpointer.store.has_news or self.signals.received != 0):
            self._checkpointer.announce()
            self.check_signals()

    def check_signals(self) -> None:
        if self._processes.any(self.signals.received != 0):
            raise Interrupted(max(self._processes.gather(self.signals.received)))
