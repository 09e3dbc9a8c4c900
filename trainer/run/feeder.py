"""Taking the training data, one window at a time."""

from trainer.core import rng
from trainer.core.activity import Activity
from trainer.data.loaders import LoaderSlot
from trainer.data.source import Source
from trainer.data.window import Window
from trainer.engine.engine import Engine
from trainer.errors import DataError
from trainer.run.checkpointer import Checkpointer
from trainer.run.control import Control
from trainer.run.durations import Durations
from trainer.run.stall_save import StallSave


class Feeder:
    """If loading fails or stalls, it leaves the run as it stood before the window, so that it can be saved."""

    def __init__(
        self,
        engine: Engine,
        data: LoaderSlot,
        control: Control,
        checkpointer: Checkpointer,
        stall_save: StallSave,
        durations: Durations,
    ) -> None:
        self._engine = engine
        self._data = data
        self._control = control
        self._checkpointer = checkpointer
        self._stall_save = stall_save
        self._durations = durations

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

    def _take(self, source: Source) -> Window | None:
        engine = self._engine
        # A checkpoint must be from before the random augmentation of the batches that did load.
        generators = rng.RngSnapshot(rng.CPU) if source.uses_training_rng else None
        try:
            with engine.run.clock.doing(Activity.LOADING), self._stall_save.waiting(source, generators):
                return engine.windows.next_window(source, engine.steps_per_update, engine.hooks.may_edit_batches)
        except BaseException as error:
            self._control.is_whole = source.can_retake
            if generators is not None:
                generators.restore()
            if isinstance(error, DataError) and source.can_retake:  # all processes are here
                self._checkpointer.finish(save=True)
            raise
