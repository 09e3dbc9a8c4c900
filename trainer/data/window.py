"""The batches of one update, with the share that each has in it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer.data.source import Source
from trainer.parallel.processes import Processes


@dataclass(slots=True)
class Window:
    """The batches of one update. `steps` and the totals are the same on every process."""

    batches: list[Any]  # this process's; it may have fewer than `steps`
    weights: list[float]
    steps: int
    total_weight: float  # on all processes, as are the samples
    samples: int
    # Where all processes must run each step: a borrowed batch for the steps in which this one has nothing to add.
    padding_batch: Any = None
    # Where a process sits out a step instead: one that does not.
    busiest: int | None = None

    def has_events(self, step: int) -> bool:
        return step < len(self.batches) or self.padding_batch is not None


def next_window(
    source: Source, steps: int, weigh: Callable[[Any], float], processes: Processes, with_padding: bool = False
) -> Window | None:
    """Take up to `steps` batches. The caller commits them."""
    items = source.take(steps)
    taken = [batch for batch, _ in items]
    weights = [checked_weight(weigh(batch)) for batch in taken]
    total, samples = sum(weights), sum([size for _, size in items])
    if not processes.is_distributed:
        return Window(taken, weights, len(taken), total, samples) if taken else None

    counts = [0] * (2 * processes.world_size)
    counts[processes.rank], counts[processes.world_size + processes.rank] = len(taken), sum(w > 0 for w in weights)
    total, all_samples, *all_counts = processes.sum([total, samples, *counts])
    window = Window(taken, weights, int(max(all_counts)), total, int(all_samples))
    useful = all_counts[processes.world_size :]
    if with_padding and min(useful) < window.steps:
        lender = useful.index(max(useful)) if total else all_counts.index(window.steps)
        window.padding_batch = processes.broadcast(taken[weights.index(max(weights))] if taken else None, lender)
    elif min(all_counts[: processes.world_size]) < window.steps:
        window.busiest = all_counts.index(window.steps)
    return window if window.steps else None


def checked_weight(weight: Any) -> float:
    try:
        value = float(weight)
    except (TypeError, ValueError, RuntimeError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"batch_weight must return the number of items in the batch, not {weight!r:.80}.")
    return value
