"""Loading the next window while the device computes, with the result of loading it afterwards."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from trainer.core import batches, rng
from trainer.core.signals import Interrupted
from trainer.data.watch import DataWatch

log = logging.getLogger("trainer")


class _Place(NamedTuple):
    """All that loading may move."""

    generators: rng.RngSnapshot
    data: Any


class Lookahead:
    """Loading ahead leaves no trace until its window is taken, so a checkpoint in between knows nothing of it.

    If what runs in between changes the data, or draws from a generator that loading drew from, the window is stale,
    and none is loaded ahead again. The first update only watches for that.
    """

    def __init__(self, is_on: bool, capture: Callable[[], Any], restore: Callable[[Any], None]) -> None:
        self.is_on = is_on
        self.has_loaded = False
        self._capture = capture
        self._restore = restore
        self._watch: DataWatch | None = None
        self._is_watching = False
        self._places: tuple[_Place, _Place] | None = None  # before and after loading
        self._error: BaseException | None = None

    def run(self, load: Callable[[], object], roots: list[object]) -> None:
        """`roots` are the objects that loading reads."""
        if self._watch is None:
            self._watch = DataWatch(roots)
            if self._watch.reaches_weights:
                self._stop("it may depend on the model")
                return
        else:
            before = self._place()
            try:
                load()
            except (Exception, Interrupted) as error:  # it belongs to the next update
                self._error = error
            self.has_loaded = True
            self._places = before, self._place()
            before.generators.restore()
            self._restore(before.data)
        self._watch.note()
        self._is_watching = True

    def _place(self) -> _Place:
        return _Place(rng.RngSnapshot(rng.CPU), self._capture())

    def settle(self) -> bool:
        """Before a window is taken. Returns whether what was loaded holds, and raises the error that it met."""
        if not self._is_watching or self._watch is None:
            return True
        places, error = self._places, self._error
        self.drop()
        if self._watch.has_changed():
            return self._stop("it was changed between two updates")
        if places is not None:
            (before, after), now = places, self._place()
            if batches.fingerprint(now.data) != batches.fingerprint(before.data):
                return self._stop("its state was changed between two updates")
            drawn = after.generators.moved_since(before.generators)
            if drawn & now.generators.moved_since(before.generators):
                return self._stop("it draws from the same random generator as the end of the update")
            after.generators.restore_only(drawn)
            self._restore(after.data)
        if error is not None:
            raise error
        return True

    @contextlib.contextmanager
    def not_counting(self) -> Iterator[None]:
        """Around reading by the source itself, which is no change."""
        watch = self._watch if self._is_watching and self._watch and not self._watch.has_changed() else None
        yield
        if watch is not None:
            watch.note()

    def _stop(self, reason: str) -> bool:
        log.info("The data is not loaded while the device computes, since %s. Workers would load it early.", reason)
        self.is_on = False
        return False

    def drop(self) -> None:
        self._places = self._error = None
        self._is_watching = self.has_loaded = False

    def start_over(self) -> None:
        """For a new pass, before which the data may have been changed."""
        self.drop()
        self._watch = None
