"""The batches of one update, with the share that each has in it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer.core import batches, samples
from trainer.core.notices import Notices
from trainer.core.signals import Interrupted
from trainer.data.counter import SampleCounter
from trainer.data.source import Feed, Item
from trainer.parallel.processes import Processes


@dataclass(slots=True)
class Window:
    """The batches of one update. `steps` and the totals are the same on every process."""

    batches: list[Any]  # this process's; it may have fewer than `steps`
    hints: list[int | None]  # the number of samples that the loader put in each
    weights: list[float]
    steps: int  # 0 if the loader gave only None
    total_weight: float
    samples: int
    may_be_edited: bool = False  # by a hook on some process
    # No process sits a step out. This batch is borrowed for the steps in which one has nothing to add.
    padding_batch: Any = None
    is_open: bool = False  # more batches are to come, so its steps are run and the update is not yet applied


class Weigher:
    """Makes windows and pieces through the trainer's `batch_weight` and `split_batch`. Its weights are all valid."""

    def __init__(
        self, counter: SampleCounter, weigh: Callable[[Any], float], split: Callable[[Any, int], list[Any]]
    ) -> None:
        self._counter = counter
        self._weigh = weigh
        self._split = split
        self._notices = Notices()

    def weigh(self, batch: Any, hint: int | None) -> float:
        weight = self._counter.hinted(hint, self._weigh, batch)
        try:
            value = float(weight)
        except (TypeError, ValueError, RuntimeError):
            value = math.nan
        if not 0 <= value < math.inf:
            raise ValueError(f"batch_weight must return the number of items in the batch, not {weight!r:.80}.")
        return value

    def weigh_again(self, batch: Any, hint: int | None, before: float) -> float:
        """After hooks have seen the batch. They may have given it a form that `batch_weight` was not written for."""
        try:
            return self.weigh(batch, hint)
        except Exception as error:
            self._notices.warn(
                "batch_weight failed on the batch as a hook left it (%r), so the batch keeps its earlier weight.", error
            )
            return before

    def split(self, batch: Any, hint: int | None, largest: int) -> list[tuple[Any, int | None]]:
        """Pieces of at most `largest` samples, each with its own hint."""
        size = samples.count(batch, hint).samples
        if (parts := -(-size // largest)) <= 1:
            return [(batch, hint)]
        pieces = list(self._counter.hinted(hint, self._split, batches.own_copy(batch), parts))
        hints = samples.piece_sizes(size, parts) if len(pieces) == parts else [None] * len(pieces)
        return list(zip(pieces, hints, strict=True))

    def window_of(self, items: list[Item], loader: Any, weighted: bool = True) -> Window:
        """For one process."""
        window = Window([], [], [], 0, 0.0, 0)
        for batch, size, hint in items:
            if not self._counter.is_hole(batch, loader):
                self._counter.look_at(batch, hint)
                weight = self.weigh(batch, hint) if weighted else 1.0
                window.batches.append(batch)
                window.hints.append(hint)
                window.weights.append(weight)
                window.steps += 1
                window.total_weight += weight
                window.samples += size
        return window

    def next_window(
        self, source: Feed, steps: int, processes: Processes, may_be_edited: bool = False, weighted: bool = True
    ) -> Window | None:
        """Take up to `steps` batches, or return None at the end of the data. The caller commits them."""
        try:
            items = source.take(steps)
        except Interrupted as signalled:
            if processes.is_distributed:  # the others wait for this message
                _agree(self.window_of([], None), False, processes, signalled.number)
            raise
        window = self.window_of(items, source.loader, weighted)
        window.may_be_edited = may_be_edited
        has_data = _agree(window, bool(items), processes) if processes.is_distributed else bool(items)
        return window if has_data else None


def _agree(window: Window, has_data: bool, processes: Processes, signal: int = 0) -> bool:
    """Give the window the totals of all processes, and a padding batch if need be. Returns whether any had data."""
    size, weights = processes.world_size, window.weights
    places = [0] * (2 * size)
    places[processes.rank] = window.steps
    places[size + processes.rank] = sum(weight > 0 for weight in weights)
    own = [window.total_weight, window.samples, window.may_be_edited, has_data, signal, *places]
    total_weight, all_samples, editors, with_data, signals, *counts = processes.sum(own)
    if signals:
        raise Interrupted(max(processes.gather(signal)))
    taken, useful = counts[:size], counts[size:]
    window.total_weight = total_weight
    window.samples = int(all_samples)
    window.may_be_edited = editors > 0
    window.steps = int(max(taken))
    if min(useful) < window.steps:
        lender = useful.index(max(useful)) if total_weight else taken.index(window.steps)
        lent = batches.to_cpu(window.batches[weights.index(max(weights))]) if processes.rank == lender else None
        window.padding_batch = processes.broadcast(lent, lender)
    return with_data > 0
