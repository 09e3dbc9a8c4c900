"""Noticing that a job makes no progress, saying where it hangs, and having it saved."""

import contextlib
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from trainer.checkpoints.run_folder import RunFolder
from trainer.context import RunContext
from trainer.core import liveness, storage
from trainer.core.events import EventLog
from trainer.core.signals import STALL_STATUS, Signals
from trainer.core.status import read_note, write_note
from trainer.run.feeder import StallSave

log = logging.getLogger("trainer")


_SECONDS_FOR_STORAGE = 5.0
_SECONDS_TO_EXIT = (5.0, 120.0)  # at least and at most, before the process is ended from here
_NOTES_PER_LIMIT = 8


class Watchdog:
    """One for each process. A job stalls only if none of its processes moves: one may wait for another's long save.

    They tell each other through notes in the run folder, since their own messages may be what hangs.
    """

    def __init__(
        self, run: RunContext, folder: RunFolder, events: EventLog, signals: Signals, stall_save: StallSave
    ) -> None:
        self._config = config = run.config
        self._clock = run.clock
        self._state = run.state
        self._processes = run.processes
        self._rank = run.processes.rank
        self._world_size = run.processes.world_size
        self._folder = folder
        self._events = events
        self._signals = signals
        self._stall_save = stall_save
        if config.on_stall == "exit" and not config.stall_minutes:
            log.warning('on_stall="exit" has no effect with stall_minutes=0.')
        self._thread_id = threading.get_ident()
        self._seen: object = None
        self._idle = 0.0  # seconds
        self._since_note = 0.0
        self._is_exiting = False
        self.is_stalled = False

    @property
    def limit(self) -> float:
        return 60 * self._config.stall_minutes

    @property
    def seconds_between(self) -> float:
        return min(1.0, self.limit / _NOTES_PER_LIMIT or 1.0)

    @property
    def _seconds_to_exit(self) -> float:
        return min(max(self.limit, _SECONDS_TO_EXIT[0]), _SECONDS_TO_EXIT[1])

    def see_out(self) -> None:
        """When the call that trains has raised. Nobody looks after that, and the process may still hang."""
        if self._is_exiting:
            limit_exit(self._seconds_to_exit)

    def start_over(self) -> None:
        """From the thread that trains."""
        self._processes.wait_longer_than(self._config.stall_minutes)
        self._thread_id = threading.get_ident()
        self._idle = 0.0
        self._is_exiting = self.is_stalled = False

    def look(self) -> None:
        """Once in `seconds_between`. Counting looks, and not time, passes over a suspended machine."""
        if not self.limit:
            return
        if (seen := (self._clock.now[1], liveness.count)) != self._seen:
            self._seen, self._idle = seen, 0.0
            if self.is_stalled and not self._is_exiting:
                self.is_stalled = False
                log.info("Process %d is moving again.", self._rank)
        else:
            self._idle += self.seconds_between
        self._since_note += self.seconds_between
        if self._since_note >= self.limit / _NOTES_PER_LIMIT:
            self.leave_note()
        if self._is_exiting and self._idle >= self._seconds_to_exit:
            end_process()
        if self._idle >= self.limit and not self.is_stalled:
            self._look_at_all()

    def _note_path(self, rank: int) -> str:
        return self._folder.file(f".process_{rank}.json")

    def _note(self) -> dict[str, Any]:
        return {"idle": self._idle, "step": self._state.steps_done, "exchanges": self._processes.exchanges_begun()}

    def leave_note(self) -> None:
        self._since_note = 0.0
        if self._world_size > 1 and self.limit and not self._is_exiting:
            _briefly(lambda: write_note(self._note_path(self._rank), self._note()))

    def remove_note(self) -> None:
        """A process that exits for a stall leaves its last note, which the others may not have read yet."""
        if self._world_size > 1 and not self._is_exiting:
            _briefly(lambda: storage.remove(self._note_path(self._rank)))

    def _look_at_all(self) -> None:
        notes: dict[int, dict[str, Any]] = {}
        others = (rank for rank in range(self._world_size) if rank != self._rank)
        _briefly(lambda: notes.update((rank, note) for rank in others if (note := read_note(self._note_path(rank)))))
        silence = {rank: time.time() - note["time"] for rank, note in notes.items()}
        if any(note["idle"] + silence[rank] < self.limit for rank, note in notes.items()):
            return
        frozen = [rank for rank in notes if silence[rank] > self.limit / 2]
        self.is_stalled = True
        self.leave_note()
        self._report({**notes, self._rank: self._note()}, frozen)
        moved_at = self._clock.now[1]
        self._save()
        self._seen = (moved_at, liveness.count)  # that save is no progress
        if self._config.on_stall == "exit":
            self._is_exiting = True
            self._idle = 0.0
            self._signals.break_off()

    def _save(self) -> None:
        """The storage may be what hangs, so the save is waited for only while it moves."""
        patience = self._seconds_to_exit
        thread = threading.Thread(
            target=self._stall_save.save, args=(patience,), name="trainer-stall-save", daemon=True
        )
        thread.start()
        beats = None
        while thread.is_alive() and beats != liveness.count:
            beats = liveness.count
            thread.join(patience)

    def _report(self, notes: dict[int, dict[str, Any]], frozen: list[int]) -> None:
        step, doing = self._state.steps_done, self._clock.now[0] or "running a hook or the script's own code"
        # Whoever waits for another process has begun an exchange that the other has not.
        places = {rank: (note.get("exchanges", 0), note["step"]) for rank, note in sorted(notes.items())}
        behind = frozen or [rank for rank, place in places.items() if place == min(places.values())]
        if self._rank not in behind:
            doing = f"{doing}, or waiting for the others"
        detail = f"No progress for {self.limit / 60:.3g} minutes, at step {step}. Process {self._rank} is {doing}."
        if self._world_size > 1:
            detail += f" Behind: process {', '.join(map(str, behind))}{' (frozen)' * bool(frozen)}."
        stacks = _stacks(self._thread_id)
        _briefly(lambda: log.warning("%s Its stacks:\n%s", detail, stacks, extra={"from_any_process": True}))
        if self._rank == min(notes.keys() - set(frozen)):
            _briefly(lambda: self._events.add(step, "stall", behind=behind, activity=str(doing), detail=detail))


def _briefly(work: Callable[[], object]) -> None:
    """The storage may be what hangs, and the watchdog must not hang with it."""

    def attempt() -> None:
        with contextlib.suppress(Exception):
            work()

    thread = threading.Thread(target=attempt, name="trainer-watchdog-storage", daemon=True)
    thread.start()
    thread.join(_SECONDS_FOR_STORAGE)


def _stacks(first: int) -> str:
    names = {each.ident: each.name for each in threading.enumerate()}
    frames = sorted(sys._current_frames().items(), key=lambda pair: pair[0] != first)
    shown = ((names.get(ident, "?"), frame) for ident, frame in frames)
    parts = (f"{name}:\n{''.join(traceback.format_stack(f))}" for name, f in shown if not name.startswith("trainer-"))
    return "".join(parts).rstrip()


_SECONDS_TO_BEGIN_EXIT = 120  # after that, the script has caught the `SystemExit` and gone on


def end_process() -> NoReturn:
    for child in multiprocessing.active_children():
        if child.daemon:  # as a loader's workers are; a frozen one would outlive us
            child.kill()
    os._exit(STALL_STATUS)


def limit_exit(seconds: float) -> None:
    """An exiting interpreter waits for its threads and workers, and one of those may be what hangs."""

    def watch() -> None:
        for _ in range(_SECONDS_TO_BEGIN_EXIT):
            if _is_exiting():
                time.sleep(seconds)
                end_process()
            time.sleep(1)

    threading.Thread(target=watch, name="trainer-exit", daemon=True).start()


def _is_exiting() -> bool:
    """`atexit` cannot tell: threads are joined before it runs."""
    return bool(vars(threading).get("_SHUTTING_DOWN") or multiprocessing.util.is_exiting())
