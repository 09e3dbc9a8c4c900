"""Writing a run's last checkpoint once."""

from collections.abc import Callable

from trainer.core.state import RunState
from trainer.data.source import Feed
from trainer.hooks.dispatcher import Dispatcher
from trainer.run.checkpointer import Checkpointer
from trainer.run.detours import Detours
from trainer.run.length import RunLength
from trainer.run.validation import Validation

_CLOSING_EVENTS = ("on_train_epoch_end", "after_epoch")


class ClosingSave:
    """A checkpoint that falls due at the last update is replaced by the closing one, which has the same name.

    It can be left out if an error between the two would save the run, and nothing there may kill or extend it.
    """

    def __init__(
        self,
        state: RunState,
        length: RunLength,
        validation: Validation,
        checkpointer: Checkpointer,
        hooks: Dispatcher,
        detours: Detours,
        is_usual_loop: Callable[[], bool],
    ) -> None:
        self._state = state
        self._length = length
        self._validation = validation
        self._checkpointer = checkpointer
        self._hooks = hooks
        self._detours = detours
        self._is_usual_loop = is_usual_loop

    def follows(self, source: Feed) -> bool:
        """Whether it is safe to wait for, at this safe point."""
        if not self._checkpointer.always_saves_alone or self._has_work_before():
            return False
        is_last_epoch = self._state.epoch + 1 >= self._length.epochs
        return self._length.is_reached_by_updates or (is_last_epoch and source.exhausted())

    def _has_work_before(self) -> bool:
        return (
            self._validation.has_work_at_the_end
            or self._hooks.may_act_on(*_CLOSING_EVENTS)
            or self._detours.may_revise_best
            or self._checkpointer.to_load is not None
            or not self._is_usual_loop()
        )
