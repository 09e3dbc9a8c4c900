"""Recognising a gradient that is far larger than any recent one."""

from collections import deque
from typing import Any

from trainer.core.parts import Stateful

_UPDATES_BEFORE = 64
_UPDATES_COMPARED = 1000
_FACTOR = 10
_GROWTH = 2  # of the limit, with each further spike in a row


class _Norms:
    """One optimizer's applied norms. Only those that no later one has exceeded can still be the largest."""

    __slots__ = ("count", "peaks", "tensors", "was_clipped")

    def __init__(self, count: int = 0, tensors: int = 0, peaks: Any = (), was_clipped: bool = False) -> None:
        self.count = count
        self.tensors = tensors  # the most that have had a gradient
        self.peaks: deque[tuple[int, float]] = deque(peaks)  # a count and its norm, falling
        self.was_clipped = was_clipped  # the last update, as a spike


class SpikeWatch(Stateful):
    """A spike is an unclipped norm above 10 times the largest of the last 1,000 applied ones, after 64 updates."""

    def __init__(self, optimizers: int) -> None:
        self._norms = [_Norms() for _ in range(optimizers)]

    def usual_limit(self, index: int, norm: float, tensors: int) -> float | None:
        """For a spike, the largest recent norm. Thawed layers make the earlier norms meaningless."""
        own = self._norms[index]
        if tensors > own.tensors:
            own = self._norms[index] = _Norms(tensors=tensors)
        if own.count >= _UPDATES_BEFORE and norm > _FACTOR * (largest := own.peaks[0][1]) > 0:
            return largest
        return None

    def add_clipped(self, index: int, limit: float) -> None:
        """A lone spike leaves the limit as it is. Spikes in a row raise it, until a lasting rise is no spike."""
        own = self._norms[index]
        self.add(index, limit * _GROWTH if own.was_clipped else 0.0)
        own.was_clipped = True

    def add(self, index: int, norm: float) -> None:
        own = self._norms[index]
        own.was_clipped = False
        peaks = own.peaks
        own.count += 1
        while peaks and peaks[-1][1] <= norm:
            peaks.pop()
        peaks.append((own.count, norm))
        if peaks[0][0] <= own.count - _UPDATES_COMPARED:
            peaks.popleft()

    def state_dict(self) -> list[dict[str, Any]]:
        return [
            {"count": each.count, "tensors": each.tensors, "peaks": list(each.peaks), "was_clipped": each.was_clipped}
            for each in self._norms
        ]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        self._norms = [_Norms(**each) for each in state]
