"""Taking a live run to one of its checkpoints."""

import logging

from trainer.core import storage
from trainer.core.rng import GlobalGenerators
from trainer.data.loaders import LoaderSlot
from trainer.errors import CheckpointError
from trainer.run.checkpointer import Checkpointer
from trainer.run.control import Control
from trainer.run.launch import Launch
from trainer.run.opening import OpeningEvents
from trainer.run.reporter import Reporter
from trainer.run.session import EpochOutcome, Session

log = logging.getLogger("trainer")


class Rewinder:
    """Leaves the trainer as a new one would be that continued from the file. In a run, it waits for the safe point."""

    def __init__(
        self,
        launch: Launch,
        session: Session,
        control: Control,
        checkpointer: Checkpointer,
        reporter: Reporter,
        opening: OpeningEvents,
        generators: GlobalGenerators,
        train_data: LoaderSlot,
    ) -> None:
        self._launch = launch
        self._session = session
        self._control = control
        self._checkpointer = checkpointer
        self._reporter = reporter
        self._opening = opening
        self._generators = generators
        self._train_data = train_data

    def request(self, given: storage.Location) -> None:
        path = storage.normalise(given)
        if storage.split(path)[0] != self._launch.open_folder().path:
            raise CheckpointError(
                f"{storage.without_credentials(path)} is not a file of this run. To go on from another run, build "
                "the trainer with continue_path or restore_path."
            )
        if not self._train_data.can_be_read_again:
            raise CheckpointError(
                "The training data is a generator, which cannot go back. Pass something that can be iterated again."
            )
        if self._control.is_running or self._control.must_wait_for_safe_point:
            self._control.request_load(path)
        else:
            with self._launch.messages.attached():
                self._load(path)

    def load_if_agreed(self) -> bool:
        """At the safe point, outside the inner loop. Returns whether it did."""
        if (path := self._checkpointer.to_load) is None:
            return False
        self._checkpointer.to_load = None
        self._load(path)
        return True

    def _load(self, path: str) -> None:
        saved = self._checkpointer.read_own(path)
        with self._control.inconsistent():
            self._checkpointer.reload(saved, path)
        log.info("Continuing from %s.", storage.without_credentials(path))
        self._launch.continues_in_place = True
        self._reporter.has_opened_logs = False
        self._opening.has_opened_epoch = False
        self._session.outcome = EpochOutcome.NONE
        if self._opening.has_opened_fit:
            self._generators.resume()
