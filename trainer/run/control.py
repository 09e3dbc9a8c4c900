"""Requests to stop, save, evaluate or load, which all processes must agree on, and whether a save is safe now."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from trainer.core.signals import NO_SIGNALS, Interrupted, Signals
from trainer.core.state import RunState, StepContext
from trainer.hooks.dispatcher import Dispatcher
from trainer.parallel.processes import Processes
from trainer.run.checkpointer import Checkpointer
from trainer.run.commands import Commands

log = logging.getLogger("trainer")


class Control:
    """Anyone may make a request at any time. It takes effect only through `agree`, on all processes at once."""

    def __init__(
        self,
        processes: Processes,
        hooks: Dispatcher,
        context: StepContext,
        checkpointer: Checkpointer,
        state: RunState,
        commands: Commands,
    ) -> None:
        self._commands = commands
        self._state = state
        self._processes = processes
        self._hooks = hooks
        self._context = context
        self._checkpointer = checkpointer
        self.signals = Signals()
        # User code may hold a collective, which one process must not leave alone.
        self.signals_in_user_code = NO_SIGNALS if processes.is_distributed else self.signals
        self.is_running = False
        self.is_stopping = False  # agreed by all processes
        self.was_ended_by_hook = False
        self.has_open_update = False  # between two calls of a script that feeds the batches itself
        self._is_consistent = True
        self._may_save = True
        self._unchanged_in: str | None = None  # meanwhile, the checkpoint that holds the run as it stands
        self._stop_requested = False
        self._save_requested = False
        self._evaluation_requested = False
        self._load_requested: str | None = None

    # Consistency

    @property
    def is_consistent(self) -> bool:
        """Whether the parts' states fit together, so that a checkpoint of them would continue exactly."""
        return self._is_consistent and self._hooks.is_consistent and not self.has_open_update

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

    def mark(self, consistent: bool) -> None:
        """While the state is not consistent, saves wait. An error leaves it so, and nothing is saved after it."""
        self._is_consistent = consistent

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if not self._is_consistent:
            log.warning("The last call broke off inside an update. To go on exactly, use continue_path instead.")
        self._is_consistent = True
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
        self._is_consistent = False
        try:
            yield
        finally:
            vars(self).update(before)

    def meet_unless_running(self, call: str) -> None:
        """For a method that the loop calls too, on all processes."""
        if not self.is_running:
            self._processes.meet(call)

    # Requests

    def request_stop(self) -> None:
        self._stop_requested = True

    def request_evaluation(self) -> None:
        self._evaluation_requested = True

    def request_save(self, save_now: Callable[[], None]) -> str | None:
        """The checkpoint's path, or None if it has to wait for the next safe point.

        A hook may run on some processes only, so on several its requests always wait.
        """
        in_hook = self._hooks.is_firing or self._hooks.is_on_main_only
        is_lone_request = self._processes.is_distributed and in_hook
        if self._unchanged_in is not None and not is_lone_request:
            return self._unchanged_in
        if self.is_in_step or is_lone_request or not self._may_save:
            self._save_requested = True
            return None
        self._processes.meet("save_checkpoint")
        self._hooks.finish_events()
        save_now()
        return self._checkpointer.last_checkpoint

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
        self._stop_requested = self.is_stopping = False

    def has_requests(self) -> bool:
        return any(self._local_requests())

    def _local_requests(self) -> tuple[int, ...]:
        save = self._save_requested or self._checkpointer.is_due_by_the_clock()
        load = self._load_requested is not None
        news = (self._checkpointer.has_news, self._commands.are_waiting)
        return self.signals.received, self._stop_requested, save, self._evaluation_requested, load, *news

    def agree(self) -> bool:
        """Settle, with one message, what any process has seen or asked for. Returns whether to save."""
        signalled, stop, save, evaluate, load, news, commands = self._processes.sum(self._local_requests())
        if commands and not signalled:
            sent = self._commands.take()
            self._stop_requested |= "stop" in sent
            stop += "stop" in sent
            save += "save" in sent or ("stop" in sent and not self._checkpointer.saves_at_the_end)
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

    def has_ended(self) -> bool:
        """Whether a hook ends the run, on any process."""
        ends = self._hooks.ends_run()
        self.was_ended_by_hook = self._processes.any(ends) if self._hooks.may_end_on_one_process else ends
        return self.was_ended_by_hook

    def check_saves_and_signals(self) -> None:
        """In a loop of the user's own, which may have no further boundary. With nothing to tell, it is one message."""
        self._checkpointer.store.writer.wait()
        if self._processes.any(self._checkpointer.has_news or self.signals.received != 0):
            self._checkpointer.announce()
            self.check_signals()

    def check_signals(self) -> None:
        if self._processes.any(self.signals.received != 0):
            raise Interrupted(max(self._processes.gather(self.signals.received)))
