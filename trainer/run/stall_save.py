"""Saving a run from another thread, while the one that trains waits for its data."""

import logging
import threading
import time
from typing import Any

from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints.run_folder import RunFolder
from trainer.context import RunContext
from trainer.core import serialization, storage
from trainer.core.parts import StateTable
from trainer.core.rng import RngSnapshot
from trainer.data.source import Source
from trainer.run.checkpointer import Checkpointer

log = logging.getLogger("trainer")

_SECONDS_BETWEEN_LOOKS = 0.2


class StallSave:
    """`with stall_save.waiting(...):` is around the wait for an update's batches, in which the run's state is whole.

    The wait is not broken off, so the run goes on if the data comes after all. The other processes hand their states
    to the main one through the run folder, since their own messages are what hangs.
    """

    def __init__(self, run: RunContext, checkpointer: Checkpointer, table: StateTable, folder: RunFolder) -> None:
        self._state = run.state
        self._processes = run.processes
        self._checkpointer = checkpointer
        self._table = table
        self._folder = folder
        self._lock = threading.Lock()  # whoever holds it keeps the thread that trains from leaving the wait
        self._is_whole = False
        self._generators: RngSnapshot | None = None

    def waiting(self, source: Source, generators: RngSnapshot | None) -> "StallSave":
        """`generators` are those from before the wait, if loading may move them."""
        self._generators = generators
        self._is_whole = source.can_retake
        return self

    def __enter__(self) -> None:
        """`waiting` has done the work, as in `ActivityClock`."""

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._is_whole = False

    def save(self, patience: float) -> None:
        """Each process's watchdog calls it. They wait for each other for `patience` seconds."""
        with self._lock:
            if not (self._is_whole and self._checkpointer.can_save_stalled):
                return
            step, own = self._state.steps_done, serialization.copied(self._table.rank_state())
            if self._generators is not None:
                own["rng"] |= self._generators.state_dict()
        deadline = time.monotonic() + patience
        try:
            if self._processes.is_main:
                self._write(step, own, deadline)
            else:
                self._hand_over(step, own, deadline)
        except Exception as error:
            log.warning("Saving the stalled run failed: %s", error, extra={"from_any_process": True})

    def _path(self, rank: int, step: int) -> str:
        return self._folder.file(f".process_{rank}_at_{step}.pth")

    def _hand_over(self, step: int, own: dict[str, Any], deadline: float) -> None:
        """It stays until the main process is done, since a launcher ends all processes once one has exited."""
        path = self._path(self._processes.rank, step)
        checkpoint_format.write(path, {"model": {}, "process": own})
        while storage.is_file(path) and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        storage.remove(path)

    def _write(self, step: int, own: dict[str, Any], deadline: float) -> None:
        paths = [self._path(rank, step) for rank in range(1, self._processes.world_size)]
        while not all(map(storage.is_file, paths)):
            if time.monotonic() > deadline or not self._is_whole:
                return
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        others = [checkpoint_format.read(each)["process"] for each in paths]
        with self._lock:
            is_still_waiting = self._is_whole and self._state.steps_done == step
            if is_still_waiting and (path := self._checkpointer.save_stalled(own, others)):
                log.info("Saved %s while waiting.", storage.without_credentials(path))
        for each in paths:
            storage.remove(each)
