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

    is_idle = False  # while it is, the events of each update pass it by: `window_taken` to `at_safe_point`

    def run_opened(self) -> None:
        """`before_fit` has fired, and the model has the weights that training starts from."""

    def epoch_opened(self) -> None:
        """The epoch's start events have fired."""

    def window_taken(self, window: Window) -> None:
        """An update is about to begin, and no user's hook has seen its batches."""

    def before_stepping(self, index: int) -> None:
        """This optimizer is about to change the weights."""

    def update_failed(self, window: Window, error: BaseException) -> None:
        """The update has raised, and has been undone."""

    def window_done(self, window: Window, result: "UpdateResult") -> None:
        """The counters have moved. The source still knows the samples, and the state cannot be saved yet."""

    def at_safe_point(self, decision: "Decision") -> None:
        """Any evaluation is done, and no save has begun. All processes may change the decision alike."""

    def training_ended(self) -> None:
        """The epoch's last batch is done."""

    def checkpoint_loaded(self) -> None:
        """The live run has gone back to a checkpoint."""

    def run_ended(self) -> None:
        """Training is over or has been stopped, and its last checkpoint is written."""


LOOP_EVENTS = [name for name, member in vars(LoopHook).items() if callable(member)]
UPDATE_EVENTS = frozenset(LOOP_EVENTS[LOOP_EVENTS.index("window_taken") : LOOP_EVENTS.index("training_ended")])
