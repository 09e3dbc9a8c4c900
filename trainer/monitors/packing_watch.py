"""The warning for packed documents that the model does not keep apart."""

from trainer.data.window import Window
from trainer.engine.update import UpdateResult
from trainer.hooks.loop import LoopHook
from trainer.huggingface.packing import Packing

_UPDATES_TO_CHECK = 100


class PackingWatch(LoopHook):
    """Looks at the first updates of a launch, and warns once."""

    def __init__(self, packing: Packing) -> None:
        self._packing = packing
        self._checks_left = _UPDATES_TO_CHECK

    def window_taken(self, window: Window) -> None:
        self._packing.has_switched = False  # an evaluation may call the model in another way than training does

    def window_done(self, window: Window, result: UpdateResult) -> None:
        if self._checks_left:
            self._checks_left -= 1
            for batch in window.batches:
                self._packing.warn_if_mixed(batch.raw)
