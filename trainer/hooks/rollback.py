"""Undoing a divergence."""

from trainer.errors import SettingError
from trainer.hooks.base import BaseHook


class RollbackHook(BaseHook):
    """Takes a diverging run back to a checkpoint from before, lowers the rate, and trains on.

    It acts once the loss has lost a quarter of its progress, and the older weights do better on 7 of the next 8
    batches. A run in which it never acts is the same as one without it. It needs a single optimizer.

    Args:
        lr_factor: What each rollback multiplies the rate by.
        max_rollbacks: A divergence after this many raises `DivergenceError`.
    """

    def __init__(self, lr_factor: float = 0.5, max_rollbacks: int = 3) -> None:
        if not isinstance(lr_factor, int | float) or not 0 < lr_factor < 1:
            raise SettingError(f"lr_factor must be a number above 0 and below 1, not {lr_factor!r}.")
        if not isinstance(max_rollbacks, int) or max_rollbacks < 0:
            raise SettingError(f"max_rollbacks must be a whole number of at least 0, not {max_rollbacks!r}.")
        self.lr_factor = lr_factor
        self.max_rollbacks = max_rollbacks
        self.rollbacks = 0  # so far, over all launches
