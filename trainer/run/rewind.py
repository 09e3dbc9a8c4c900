"""Taking a live run to one of its checkpoints."""

import logging
import os
from collections.abc import Callable

from trainer.checkpoints import format as checkpoint_format
from trainer.core import storage
from trainer.core.rng import GlobalGenerators
from trainer.data.loaders import LazyLoader
from trainer.errors import CheckpointError
from trainer.hooks.dispatcher import Dispatcher
from trainer.run.checkpointer import Checkpointer
from trainer.run.control import Control
from trainer.run.launch import Launch
from trainer.run.reporter import Reporter

log = logging.getLogger("trainer")


class Rewinder:
    """Leaves the trainer as a new one would be that continued from the file. In a run, it waits for the safe point."""

    def __init__(
        self,
        launch: Launch,
        control: Control,
        checkpointer: Checkpointer,
        reporter: Reporter,
        generators: GlobalGenerators,
        train_data: LazyLoader,
        hooks: Dispatcher,
    ) -> None:
        self._launch = launch
        self._control = control
        self._checkpointer = checkpointer
        self._reporter = reporter
        self._generators = generators
        self._train_data = train_data
        self._hooks = hooks
        self._has_loaded = False
        self._then: Callable[[], None] | None = None

    def request(self, given: storage.Location) -> None:
        path, store = self._own_file(given), self._checkpointer.store
        if not self._train_data.can_be_read_again:
            raise CheckpointError(
                "The training data is a generator, which cannot go back. Pass something that can be iterated again."
            )
        if not (self._control.is_running or self._hooks.is_firing):
            self._launch.processes.meet("load_checkpoint")
            with self._launch.messages.attached():
                self._load(path)
            return
        if self._launch.processes.is_main:  # only it knows which files are still being written
            store.pinned = path
            store.writer.wait()
            if not storage.is_file(path):
                raise checkpoint_format.missing(path)
        self._control.request_load(path)

    def go_back(self, path: str, then: Callable[[], None]) -> None:
        """At the safe point, on every process. `then` is called once the file is loaded."""
        self._checkpointer.to_load = self._checkpointer.store.pinned = path
        self._then = then

    def _own_file(self, given: storage.Location) -> str:
        """A bare name is that of a file in the run folder."""
        run = self._launch.open_folder()
        folder, name = storage.split(given)
        is_same = folder == run.path or (not run.is_remote and os.path.realpath(folder) == os.path.realpath(run.path))
        if not (is_same or os.fspath(given) == name):
            raise CheckpointError(
                f"{storage.without_credentials(storage.normalise(given))} is not a file of this run. To go on from "
                "another run, build the trainer with continue_path or restore_path."
            )
        return run.file(name)

    def settle(self) -> None:
        """The run goes on from the loaded step, so that the later files must not be taken for its newest."""
        if self._has_loaded:
            self._reporter.open_logs(self._checkpointer.store)

    def load_if_agreed(self) -> bool:
        """Once the loop has left the epoch that the request was agreed in. Returns whether it did."""
        if (path := self._checkpointer.to_load) is None:
            return False
        self._checkpointer.to_load = None
        self._load(path)
        self._generators.resume()
        self.settle()
        if (then := self._then) is not None:
            self._then = None
            then()
        return True

    def _load(self, path: str) -> None:
        saved = self._checkpointer.read_own(path)
        self._control.is_whole = False
        self._checkpointer.reload(saved, path)
        self._control.is_whole = True
        log.info("Continuing from %s.", storage.without_credentials(path))
        self._launch.continues_in_place = True
        self._hooks.tell("checkpoint_loaded")
        self._checkpointer.store.pinned = None
        self._has_loaded = True
