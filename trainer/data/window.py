"""The batches of one update, with the share that each has in it."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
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
    tokens: list[int] = field(default_factory=list)  # in each of this process's batches
    total_tokens: int = 0
    may_be_edited: bool = False  # by a hook on some process
    # No process sits a step out. This batch is borrowed for the steps in which one has nothing to add.
    padding_batch: Any = None
    has_lost_samples: bool = False  # on some process, as they could not be read
    is_open: bool = False  # more batches are to come, so its steps are run and the update is not yet applied


class Weigher:
    """Makes windows and pieces through the trainer's `batch_weight` and `split_batch`. Its weights are all valid."""

    def __init__(
        self,
        counter: SampleCounter,
        weigh: Callable[[Any], float],
        split: Callable[[Any, int], list[Any]],
        count_tokens: Callable[[Any], int | None],
    ) -> None:
        self.on_unreadable: Callable[[Feed, Window], None] = lambda source, window: None
        self.on_window: Callable[[Feed, Window], None] = lambda source, window: None  # one that is weighed
        self._count_tokens = count_tokens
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

    def tokens_in(self, batch: Any) -> int:
        if (count := self._count_tokens(batch)) is None:
            return 0
        with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
            if int(count) == count >= 0:
                return int(count)
        raise ValueError(f"count_tokens must return the number of tokens in the batch, not {count!r:.80}.")

    def tokens_gained(self, batch: Any, before: int) -> int:
        """Through hooks. They may have given the batch a form in which its tokens cannot be found."""
        try:
            return (self.tokens_in(batch) or before) - before
        except Exception:
            return 0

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
                window.tokens.append(tokens := self.tokens_in(batch) if weighted else 0)
                window.total_tokens += tokens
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
        window.has_lost_samples = bool(items and source.unreadable())
        has_data = _agree(window, bool(items), processes) if processes.is_distributed else bool(items)
        if window.has_lost_samples:
            self.on_unreadable(source, window)
        if weighted and window.steps:
            self.on_window(source, window)
        return window if has_data else None


def _agree(window: Window, has_data: bool, processes: Processes, signal: int = 0) -> bool:
    """Give the window the totals of all processes, and a padding batch if need be. Returns whether any had data."""
    size, weights = processes.world_size, window.weights
    places = [0] * (2 * size)
    places[processes.rank] = window.steps
    places[size + processes.rank] = sum(weight > 0 for weight in weights)
    totals = [window.total_weight, window.samples, window.total_tokens]
    own = [*totals, window.may_be_edited, window.has_lost_samples, has_data, signal, *places]
    total_weight, all_samples, tokens, editors, with_losses, with_data, signals, *counts = processes.sum(own)
    window.has_lost_samples = with_losses > 0
    if signals:
        raise Interrupted(max(processes.gather(signal)))
    taken, useful = counts[:size], counts[size:]
    window.total_weight = total_weight
    window.samples = int(all_samples)
    window.total_tokens = int(tokens)
    window.may_be_edited = editors > 0
    window.steps = int(max(taken))
    if min(useful) < window.steps:
        lender = useful.index(max(useful)) if total_weight else taken.index(window.steps)
        lent = batches.to_cpu(window.batches[weights.index(max(weights))]) if processes.rank == lender else None
        window.padding_batch = processes.broadcast(lent, lender)
    return with_data > 0
