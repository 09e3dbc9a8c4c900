"""Taking the training data one window at a time, and saving the run if that fails or stalls."""

import logging
import threading
import time
from typing import Any

from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints.run_folder import RunFolder
from trainer.context import RunContext
from trainer.core import rng, serialization, storage
from trainer.core.activity import Activity
from trainer.core.rng import RngSnapshot
from trainer.core.table import StateTable
from trainer.data.loaders import LazyLoader
from trainer.data.source import Source
from trainer.data.window import Window
from trainer.engine.engine import Engine
from trainer.errors import DataError
from trainer.run.checkpointer import Checkpointer
from trainer.run.control import Control
from trainer.run.durations import Durations
from trainer.run.late_read import LateRead

log = logging.getLogger("trainer")


_SECONDS_BETWEEN_LOOKS = 0.2


class StallSave:
    """Saves from another thread during the wait for an update's batches, in which the run's state is whole.

    The wait is not broken off, so the run goes on if the data comes after all. The other processes hand their states
    to the main one through the run folder, since their own messages are what hangs.
    """

    def __init__(
        self, run: RunContext, checkpointer: Checkpointer, table: StateTable, folder: RunFolder, late_read: LateRead
    ) -> None:
        self._late_read = late_read
        self._state = run.state
        self._processes = run.processes
        self._checkpointer = checkpointer
        self._table = table
        self._folder = folder
        self._lock = threading.Lock()  # whoever holds it keeps the thread that trains from leaving the wait
        self._is_whole = False
        self._generators: RngSnapshot | None = None

    def begin_wait(self, source: Source, generators: RngSnapshot | None) -> None:
        """`generators` are those from before the wait, if loading may move them."""
        self._generators = generators
        self._is_whole = source.can_retake

    def end_wait(self) -> None:
        with self._lock:
            self._is_whole = False

    def settle(self) -> None:
        """Whichever of the two threads comes first finishes an update that awaits its verdict."""
        with self._lock:
            self._late_read.settle()

    def save(self, patience: float) -> None:
        """Each process's watchdog calls it. They wait for each other for `patience` seconds."""
        with self._lock:
            if self._is_whole:
                self._late_read.settle()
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


class Feeder:
    """If loading fails or stalls, it leaves the run as it stood before the window, so that it can be saved."""

    def __init__(
        self,
        engine: Engine,
        data: LazyLoader,
        control: Control,
        checkpointer: Checkpointer,
        stall_save: StallSave,
        durations: Durations,
        late_read: LateRead,
    ) -> None:
        self._engine = engine
        self._data = data
        self._control = control
        self._checkpointer = checkpointer
        self._stall_save = stall_save
        self._durations = durations
        self._late_read = late_read
        self._generators: RngSnapshot | None = None  # from before the last window

    def start(self, epoch: int) -> Source:
        source = self._data.source
        source.signals = self._control.signals
        source.start(epoch)
        self._durations.steps_per_epoch = source.length()
        return source

    def next_window(self, source: Source) -> Window | None:
        """The batches of the next update, or None at the end of the data."""
        while (window := self._take(source)) and not window.steps:
            source.commit()  # the collator has dropped all of its samples
        if window is None and not self._engine.run.state.batch_idx:
            raise ValueError(
                f"The training data gave no batch in epoch {self._engine.run.state.epoch + 1}. A generator can be read "
                "only once: pass something that can be iterated again. With drop_last, there must be one full batch. "
                "A batch that is None does not count."
            )
        return window

    def give_back(self, window: Window) -> None:
        """Its update has been undone. Unless a hook has kept something of it, the run is as before it was taken."""
        is_unseen = not self._engine.hooks.may_keep("before_step", "after_loss", "after_backward", "after_step")
        if getattr(window.source, "can_retake", False) and is_unseen:
            self._control.is_whole = True
            if self._generators is not None:
                self._generators.restore()

    def _take(self, source: Source) -> Window | None:
        engine = self._engine
        # A checkpoint must be from before the random augmentation of the batches that did load.
        self._generators = generators = rng.RngSnapshot(engine.run.device) if source.uses_training_rng else None
        try:
            with engine.run.clock.doing(Activity.LOADING):
                self._stall_save.begin_wait(source, generators)
                try:
                    if self._late_read.pending:
                        self._load_during_update(source)
                    return engine.windows.next_window(source, engine.steps_per_update, engine.hooks.may_edit_batches)
                finally:
                    self._stall_save.end_wait()
        except BaseException as error:
            self._control.is_whole = source.can_retake
            if generators is not None:
                generators.restore()
            if isinstance(error, DataError) and source.can_retake:  # all processes are here
                self._checkpointer.finish(save=True)
            raise

    def _load_during_update(self, source: Source) -> None:
        try:
            self._late_read.load_meanwhile(source)
        finally:
            with self._engine.run.clock.doing(Activity.COMPUTING):
                self._stall_save.settle()
