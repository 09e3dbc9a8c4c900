"""Suspecting, from the training loss alone, that a run is diverging."""

import math
import statistics
from dataclasses import dataclass, field

UPDATES_PER_LOOK = 10
_LOSSES_PER_MEDIAN = 20
_DEVIATIONS_TO_ARM = 10
_SHARE_AS_GOOD = 0.01
_SHARE_LOST = 0.25
_LOOKS_TO_SUSPECT = 3
_MOST_LOOKS_TO_SUSPECT = 24


@dataclass
class LossCurve:
    """The median of the last 20 losses, taken every 10 updates. All of its fields are plain data.

    It is armed once the progress from the start exceeds 10 median absolute deviations. It is then suspect when three
    medians in a row have lost a quarter of that progress.
    """

    updates: int = 0
    recent: list[float] = field(default_factory=list)
    start: float | None = None
    best: float = math.inf
    best_at: int = 0  # the last update that was as good, so that a plateau is not trained again
    is_armed: bool = False
    looks_above: int = 0
    looks_needed: int = _LOOKS_TO_SUSPECT

    def add(self, losses: list[float]) -> None:
        self.updates += len(losses)
        self.recent = [*self.recent, *(each if math.isfinite(each) else math.inf for each in losses)]
        del self.recent[:-_LOSSES_PER_MEDIAN]
        median = statistics.median(self.recent)
        if self.start is None:
            self.start = median if math.isfinite(median) else None
        elif median < self.best:
            self.best = median
        if self.start is None or self.best == math.inf:
            return
        progress = self.start - self.best
        if median <= self.best + _SHARE_AS_GOOD * max(progress, 0):
            self.best_at = self.updates
        if math.isfinite(median) and not self.is_armed:
            deviation = statistics.median(abs(each - median) for each in self.recent)
            self.is_armed = progress > _DEVIATIONS_TO_ARM * deviation
        has_lost = median > self.best + _SHARE_LOST * progress
        if (self.is_armed and has_lost) or median > self.start + abs(self.start):  # even without any progress
            self.looks_above += 1
        else:
            self.looks_above = 0
            self.looks_needed = _LOOKS_TO_SUSPECT

    @property
    def is_suspect(self) -> bool:
        return self.looks_above >= self.looks_needed

    def dismiss(self) -> None:
        """It may be suspected again, at ever longer intervals: after a change of data the loss stays higher."""
        self.looks_above = 0
        self.looks_needed = min(2 * self.looks_needed, _MOST_LOOKS_TO_SUSPECT)
