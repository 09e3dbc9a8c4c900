"""True means: values are summed with their weights, and stay on the device until someone reads them."""

from collections.abc import Sequence
from typing import Any

import torch

from trainer.core.table import Stateful
from trainer.parallel.processes import Processes

# A name, a value, its weight, and whether the value is already a weighted sum. Without a weight, values add up.
Term = tuple[str, Any, Any, bool]
_MOST_PENDING = 4096
PART = "\t"  # between a name and the place of a part that is averaged by itself, and added to it in the end


class Averages(Stateful):
    """Sums over the whole pass, and over the stretches since the last record ("recent") and the last printed line."""

    def __init__(self) -> None:
        self._pending: list[Term] = []
        self._sums: dict[str, dict[str, list[float]]] = {"whole": {}, "recent": {}, "line": {}}
        self.latest: dict[str, float] = {}

    def add(self, terms: list[Term]) -> None:
        self._pending += terms
        if len(self._pending) > _MOST_PENDING:
            self.fold()

    def fold(self) -> None:
        """Read the pending tensors in bulk. They are added one by one, so when this happens changes no sum."""
        pending, self._pending = self._pending, []
        numbers = iter(read_numbers([part for _, value, weight, _ in pending for part in (value, weight)]))
        whole, recent, line = self._sums.values()
        for (name, _, _, is_sum), value, weight in zip(pending, numbers, numbers, strict=False):
            if weight is None:  # the stretch shows a batch's, or it would grow from line to line
                self.latest[name] = value
                _add(whole, name, value, 0.0)
                _add(recent, name, value, 1.0)
                _add(line, name, value, 1.0)
            elif weight:
                total = value if is_sum else value * weight
                self.latest[name] = total / weight
                _add(whole, name, total, weight)
                _add(recent, name, total, weight)
                _add(line, name, total, weight)

    def means(self, processes: Processes, span: str = "whole") -> dict[str, float]:
        self.fold()
        sums = _added(processes.gather(self._sums[span]))
        return {name: total / weight if weight else total for name, (total, weight) in sums.items()}

    def start_over(self, span: str) -> None:
        self.fold()
        self._sums[span] = {}

    def state_dict(self) -> dict[str, Any]:
        self.fold()
        return {span: _added([sums]) for span, sums in self._sums.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reshard([state], 0)

    def reshard(self, states: Sequence[dict[str, Any]], rank: int) -> None:
        """The main process takes over all sums."""
        self._pending = []
        self._sums = {span: _added([] if rank else [state.get(span, {}) for state in states]) for span in self._sums}


def _add(sums: dict[str, list[float]], name: str, total: float, weight: float) -> None:
    entry = sums.setdefault(name, [0.0, 0.0])
    entry[0] += total
    entry[1] += weight


def _added(parts: list[dict[str, list[float]]]) -> dict[str, list[float]]:
    sums: dict[str, list[float]] = {}
    for part in parts:
        for name, (total, weight) in part.items():
            _add(sums, name, total, weight)
    return sums


def read_numbers(values: list[Any]) -> list[float]:
    """Python numbers for a mix of numbers and scalar tensors, with one read per device and type."""
    groups: dict[tuple[Any, Any], list[int]] = {}
    for place, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            groups.setdefault((value.device, value.dtype), []).append(place)
    numbers = list(values)
    for places in groups.values():
        for place, number in zip(places, torch.stack([values[place] for place in places]).tolist(), strict=True):
            numbers[place] = number
    return numbers
