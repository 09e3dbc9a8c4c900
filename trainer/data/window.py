"""The batches of one update, with the share that each has in it."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from trainer.context import RunContext
from trainer.core import batches
from trainer.core.signals import Interrupted
from trainer.data.batch import Basis, Batch
from trainer.data.counter import SampleCounter
from trainer.data.source import Feed
from trainer.parallel.processes import Processes


@dataclass(slots=True)
class Window:
    """The batches of one update. `steps` and the totals are the same on every process."""

    source: Feed
    batches: list[Batch] = field(default_factory=list)  # this process's; it may have fewer than `steps`
    steps: int = 0  # it stays 0 if the loader gave only None
    total_weight: float = 0.0
    samples: int = 0
    total_tokens: int = 0
    may_be_edited: bool = False  # by a hook on some process
    has_guesses: bool = False  # some weight, on some process, is no more than its batch's samples
    has_lost_samples: bool = False  # on some process, as they could not be read
    # No process sits a step out. This raw batch is lent for the steps in which one has nothing to add.
    lent: Any = None

    def __iter__(self) -> Iterator[Batch]:
        """A batch for each step."""
        if (missing := self.steps - len(self.batches)) == 0:
            return iter(self.batches)
        return iter([*self.batches, *(self.padding() for _ in range(missing))])

    def padding(self) -> Batch:
        return Batch(copy.deepcopy(self.lent), weight=0.0, is_padding=True)


class WindowBuilder:
    """Weighs batches through the trainer's `batch_weight` and `count_tokens`, and gathers them into windows."""

    def __init__(
        self,
        run: RunContext,
        counter: SampleCounter,
        on_unreadable: Callable[[Window], None],
        on_weighed: Callable[[Window], None] | None,
    ) -> None:
        self._trainer = run.trainer
        self._processes = run.processes
        self._notices = run.notices
        self._counter = counter
        self._on_unreadable = on_unreadable
        self._on_weighed = on_weighed

    def weigh(self, batch: Batch) -> float:
        """It also notes the weight's basis in the batch. An override that hands on the default has stated nothing."""
        self._counter.default_weight = None
        weight = self._counter.call_with(batch, self._trainer().batch_weight, batch.raw)
        default: Any = self._counter.default_weight
        batch.basis = default[1] if default is not None and weight is default[0] else Basis.STATED
        try:
            value = float(weight)
        except (TypeError, ValueError, RuntimeError):
            value = math.nan
        if not 0 <= value < math.inf:
            raise ValueError(f"batch_weight must return the number of items in the batch, not {weight!r:.80}.")
        return value

    def _tokens_in(self, raw: Any) -> int:
        if (count := self._trainer().count_tokens(raw)) is None:
            return 0
        with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
            if int(count) == count >= 0:
                return int(count)
        raise ValueError(f"count_tokens must return the number of tokens in the batch, not {count!r:.80}.")

    @staticmethod
    def marks_of(batch: Batch, raw: Any) -> object:
        """They differ once any part of the `raw` batch has been replaced or changed."""
        return batch.collate and (list(map(id, batches.leaves(raw))), batches.versions(raw))

    def edited(self, batch: Batch, raw: Any, marks: object) -> Batch:
        """The batch as hooks have left it. It may now have a form that the two methods were not written for."""
        is_unchanged = marks == self.marks_of(batch, raw)  # or collating anew would lose what they have done
        batch = dataclasses.replace(batch, raw=raw, collate=batch.collate if is_unchanged else None)
        if batch.is_padding:
            return batch
        try:
            batch.weight = self.weigh(batch)
        except Exception as error:
            self._notices.warn(
                "batch_weight failed on the batch as a hook left it (%r), so the batch keeps its earlier weight.", error
            )
        if batch.tokens:
            with contextlib.suppress(Exception):
                batch.tokens = self._tokens_in(raw) or batch.tokens
        return batch

    def window_of(self, taken: Iterable[Batch], source: Feed, weighted: bool = True) -> Window:
        """A window for this process alone."""
        window = Window(source)
        for batch in taken:
            if batch.raw is None and self._counter.takes_none_as_hole(source.loader):
                continue
            self._counter.look_at(batch.raw, batch.loader_samples)
            if weighted:
                batch.weight = self.weigh(batch)
                batch.tokens = self._tokens_in(batch.raw)
            window.batches.append(batch)
            window.has_guesses |= batch.basis is Basis.GUESSED
            window.steps += 1
            window.total_weight += batch.weight
            window.samples += batch.samples
            window.total_tokens += batch.tokens
        return window

    def next_window(
        self, source: Feed, steps: int, may_be_edited: bool = False, weighted: bool = True
    ) -> Window | None:
        """Take up to `steps` batches, or return None at the end of the data. The caller commits them."""
        processes = self._processes
        try:
            taken = source.take(steps)
        except Interrupted as signalled:
            if processes.is_distributed:  # the others wait for this message
                _agree(Window(source), False, processes, signalled.number)
            raise
        window = self.window_of(taken, source, weighted)
        window.may_be_edited = may_be_edited
        window.has_lost_samples = bool(taken and source.unreadable())
        has_data = _agree(window, bool(taken), processes) if processes.is_distributed else bool(taken)
        if window.has_lost_samples:
            self._on_unreadable(window)
        if self._on_weighed is not None and weighted and window.steps:
            self._on_weighed(window)
        return window if has_data else None


def _agree(window: Window, has_data: bool, processes: Processes, signal: int = 0) -> bool:
    """Give the window the totals of all processes, and a padding batch if need be. Returns whether any had data."""
    size = processes.world_size
    weights = [each.weight for each in window.batches]
    places = [0] * (2 * size)
    places[processes.rank] = window.steps
    places[size + processes.rank] = sum(weight > 0 for weight in weights)
    totals = [window.total_weight, window.samples, window.total_tokens]
    own = [*totals, window.may_be_edited, window.has_guesses, window.has_lost_samples, has_data, signal, *places]
    total_weight, all_samples, tokens, editors, guessers, with_losses, with_data, signals, *counts = processes.sum(own)
    window.has_lost_samples = with_losses > 0
    if signals:
        raise Interrupted(max(processes.gather(signal)))
    taken, useful = counts[:size], counts[size:]
    window.total_weight = total_weight
    window.samples = int(all_samples)
    window.total_tokens = int(tokens)
    window.may_be_edited = editors > 0
    window.has_guesses = guessers > 0
    window.steps = int(max(taken))
    if min(useful) < window.steps:
        lender = useful.index(max(useful)) if total_weight else taken.index(window.steps)
        lent = batches.to_cpu(window.batches[weights.index(max(weights))].raw) if processes.rank == lender else None
        window.lent = processes.broadcast(lent, lender)
    return with_data > 0
