"""The events that only the trainer's own parts get."""

from typing import TYPE_CHECKING

from trainer.data.window import Window

if TYPE_CHECKING:
    from trainer.engine.update import UpdateResult
    from trainer.run.control import Decision


class LoopHook:
    """A part that follows the loop. Every process calls each method, so it may send messages.

    `build/run.py` lists them in the order in which they are called.
    """

    is_idle = False  # while it is, the events that come with each update pass it by

    def run_opened(self) -> None:
        """`before_fit` has fired, and the model has the weights that training starts from."""

    def epoch_opened(self) -> None:
        """The epoch's start events have fired."""

    def window_taken(self, window: Window) -> None:
        """An update is about to begin, and no user's hook has seen its batches."""

    def before_stepping(self, index: int) -> None:
        """This optimizer is about to change the weights."""

    def update_was_unusual(self, window: Window, outcome: "UpdateResult | BaseException") -> None:
        """It has raised, has been cut, or has had a fault. The source still knows its samples."""

    def window_done(self, window: Window, result: "UpdateResult") -> None:
        """The counters have moved, and the state cannot be saved yet."""

    def at_safe_point(self, decision: "Decision") -> None:
        """Any evaluation is done, and no save has begun. All processes may change the decision alike."""

    def training_ended(self) -> None:
        """The epoch's last batch is done."""

    def checkpoint_loaded(self) -> None:
        """The live run has gone back to a checkpoint."""

    def run_ended(self) -> None:
        """Training is over or has been stopped, and its last checkpoint is written."""


LOOP_EVENTS = [name for name, member in vars(LoopHook).items() if callable(member)]
UPDATE_EVENTS = frozenset({"window_taken", "before_stepping", "window_done", "at_safe_point"})
