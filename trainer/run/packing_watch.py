"""The warning for packed documents that a step of the user's own lets attend to each other."""

from trainer.core.notices import Notices
from trainer.data.window import Window
from trainer.engine.attempt import UpdateResult
from trainer.engine.packing import Packing
from trainer.run.observer import Observer

_UPDATES_TO_CHECK = 100


class PackingWatch(Observer):
    def __init__(self, packing: Packing) -> None:
        self._packing = packing
        self._checks_left = _UPDATES_TO_CHECK
        self._notices = Notices()

    def after_update(self, window: Window, result: UpdateResult) -> None:
        self._checks_left -= 1
        if self._checks_left >= 0 and any(map(self._packing.has_mixed, window.batches)):
            self._notices.warn(
                "The batches pack several documents into a row, and your own code calls the Transformers model. "
                "Unless that call has use_cache=False, each document attends to those before it. "
                "Set use_cache = False on that model's config."
            )
