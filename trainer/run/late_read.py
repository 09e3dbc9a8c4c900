"""Loading the next window while a device finishes the update, and reading the guard's verdict only then.

The host does all in the order of a plain loop, apart from the trainer's own bookkeeping. The results are the same bits.
"""

from collections.abc import Callable
from typing import Any

from trainer.core import transfer
from trainer.data.indexed import IndexedSource
from trainer.data.source import Feed, Source
from trainer.data.window import Window
from trainer.engine.engine import Engine
from trainer.run.control import Control
from trainer.run.reporter import Reporter


class _Committed(Feed):
    """Stands in for a source that has moved on, and still knows the window's samples."""

    def __init__(self, source: Feed) -> None:
        self.loader = source.loader
        self._indices = source.taken_indices()
        source.commit()

    def taken_indices(self) -> list[list[Any]]:
        return self._indices


class LateRead:
    """Holds the rest of an update whose step is queued, until something first needs it."""

    def __init__(self, engine: Engine, control: Control, reporter: Reporter) -> None:
        self._engine = engine
        self._control = control
        self._reporter = reporter
        self.pending: Callable[[], None] | None = None  # the rest of the update

    def is_possible_after(self, window: Window) -> bool:
        """Whether nothing needs the verdict, or the safe point, before the next window is loaded."""
        engine, run, source = self._engine, self._engine.run, window.source
        if run.processes.is_distributed or run.config.on_nonfinite != "skip" or engine.guard.failures.most:
            return False
        if not (isinstance(source, IndexedSource) and source.can_retake and engine.optimization.can_step_on_condition):
            return False
        is_heard = engine.hooks.needs_end_of_update() or "optimization_step" in run.overridden or self._reporter.is_due
        return not is_heard and self._control.has_nothing_due_after(window)

    def put_off(self, window: Window, rest: Callable[[], None]) -> None:
        window.source = _Committed(window.source)
        self.pending = rest

    def load_meanwhile(self, source: Source) -> None:
        """The source keeps the batches for the window that is taken next."""
        engine = self._engine
        taken = source.take(engine.steps_per_update)
        if taken and not (engine.readers.formats_batches or engine.hooks.may_edit_batches):
            taken[0].uploaded = transfer.to_device(taken[0].raw, engine.run.device)

    def settle(self) -> None:
        """Read the verdict and finish the update, if one is pending."""
        rest, self.pending = self.pending, None
        if rest is not None:
            rest()
