"""The methods of Coqui's trainer that scripts call by hand."""

import contextlib
from collections.abc import Callable

from trainer.coqui.means import Means, means_in
from trainer.hooks.dispatcher import Dispatcher
from trainer.run.checkpointer import Checkpointer
from trainer.run.control import Control
from trainer.run.validation import Validation
from trainer.scoring.target import Target

_OPEN_FILES = 4096


def raise_limit_of_open_files() -> None:
    """A loader with many workers holds a descriptor for each tensor on its way."""
    with contextlib.suppress(ImportError, ValueError, OSError):  # Windows has no such limit
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class BestByHand:
    """`save_best_model`, outside the loop's own call of it."""

    def __init__(
        self,
        means: Means,
        target: Target,
        validation: Validation,
        checkpointer: Checkpointer,
        control: Control,
        hooks: Dispatcher,
        settle: Callable[[], None],
    ) -> None:
        self._means = means
        self._target = target
        self._validation = validation
        self._checkpointer = checkpointer
        self._control = control
        self._hooks = hooks
        self._settle = settle  # makes a loaded checkpoint the run's present

    def save(self) -> None:
        """By the last evaluation, or without one by the training means."""
        if self._checkpointer.is_distributed and self._hooks.is_on_main_only:
            raise RuntimeError("Every process must call save_best_model, and this code runs on the main one only.")
        if self._control.is_in_step:  # a best model's file can be continued from, so it waits for the update's end
            self._validation.is_requested = True
            return
        shown = self._means.evaluation() if self._validation.has_data else self._means.train([])
        if shown is None or not shown.avg_values:
            raise ValueError("There is no result yet by which to judge the model. Call eval_epoch first.")
        self._hooks.finish_events()
        self._settle()
        self._checkpointer.save_if_best(self._target.value(means_in(shown.avg_values)), direct=True)
        self._checkpointer.announce(wait=True, insist=True)
