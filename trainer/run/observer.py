"""The places at which a part can follow the loop. Unlike a hook, it sees whole updates and the safe point."""

from trainer.data.source import Feed
from trainer.data.window import Window
from trainer.engine.attempt import UpdateResult


class Observer:
    """Every process calls each method, so it may send messages."""

    def fit_opened(self) -> None:
        """After `before_fit`, with the weights that training starts from."""

    def before_update(self, source: Feed, window: Window) -> None:
        """The window is taken, and no hook has seen it."""

    def after_update(self, window: Window, result: UpdateResult) -> None:
        """The counters have moved, and the state cannot be saved yet."""

    def at_safe_point(self) -> bool:
        """After any evaluation, and before any save. Returns whether it wants a checkpoint."""
        return False

    def run_ended(self) -> None:
        """Training is over or has been stopped, and its last checkpoint is written."""
