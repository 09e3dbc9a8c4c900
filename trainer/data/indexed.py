"""Map-style data. Its order is drawn at the start of each epoch, so any position is reached without loading."""

import bisect
import contextlib
import heapq
import itertools
import logging
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
)

from trainer.core import rng, samples
from trainer.core.batches import cloned
from trainer.core.isolation import AttributeSnapshot
from trainer.data.batch import Batch
from trainer.data.content import Content, length_of
from trainer.data.fetch import Fetcher, Order
from trainer.data.order import compact, known_order
from trainer.data.source import Source, has_state
from trainer.data.unreadable import PartialBatch, Unreadable, restore_note
from trainer.errors import CheckpointError, DataError
from trainer.parallel.processes import Processes

log = logging.getLogger("trainer")

_MOST_BATCHES = 10**8  # a longer sampler is as good as endless
# A sampler that gives this many more than twice its length is taken to be endless.
_SPARE_SAMPLES = 1_000_000
_SPARE_BATCHES = 50_000


def is_indexed(loader: Any) -> bool:
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and not has_state(loader)
        and (length_of(loader) or 0) < _MOST_BATCHES
        and length_of(loader) is not None
    )


def _is_torchs(sampler: object) -> bool:
    return type(sampler).__module__.startswith("torch.")


class IndexedSource(Source):
    """`purpose` is "train", "eval" (no sample is repeated as padding) or "predict" (also in dataset order)."""

    def __init__(
        self, loader: Any, seed: int, processes: Processes, limit: int | None, purpose: str, device: torch.device
    ) -> None:
        super().__init__(loader, seed, processes, limit, purpose, device)
        self._items_are_batches = loader.batch_sampler is None
        self._fetcher = Fetcher(loader, rng.derive_seed(seed, "workers", processes.rank), self._pin)
        self._generators = rng.own_generators([loader, *self._samplers])
        self._stateful_samplers = [each for each in self._samplers if has_state(each)]
        self._stateful_data = [loader.dataset] if has_state(loader.dataset) and loader.num_workers == 0 else []
        self.uses_training_rng = self._fetcher.uses_training_rng
        self.can_retake = not self._stateful_data
        self._count = 0  # of steps that were taken last
        self._epochs_drawn = 0
        self._endless: Iterator[Any] | None = None
        self._content: int | None = None
        self._length = 0
        self._at_start: dict[str, Any] = {}
        self._indices: Sequence[Any] = []
        self._edges: Sequence[int] = (0,)  # where each remaining batch starts, then where the last one ends
        self._all_edges: Sequence[int] = (0,)
        self._batches_used = 0
        self._taken = (0, 0)  # the batches and samples that will be used once the caller commits
        self._own_taken = 0
        self._unreadable: dict[int, list[Unreadable]] = {}  # by the number of a loaded batch
        self._batches: Iterator[Any] | None = None
        self._opaque_samplers = [each for each in self._samplers if not (_is_torchs(each) or has_state(each))]
        self._stateful = [*self._stateful_samplers, *self._stateful_data] if purpose == "train" else []
        self._states_as_given = self._capture(self._generators, self._stateful)
        self._attributes_as_given = AttributeSnapshot(self._opaque_samplers if purpose == "train" else ())

    def rewind(self) -> None:
        self._epochs_drawn = 0
        self._endless = None
        self._attributes_as_given.restore()
        self._restore(self._generators, self._stateful, self._states_as_given)

    def start(self, epoch: int) -> None:
        if self._epoch != epoch or self._purpose != "train":
            saved, self._saved = self._saved, None
            try:
                self._begin(epoch, saved if saved and saved["kind"] == type(self).__name__ else None)
            except (CheckpointError, DataError):  # a refusal holds for the next call too
                self._saved, self._epoch = saved, None
                raise
        # A changed batch size can put the position inside a batch, whose rest then comes first.
        later = self._all_edges[bisect.bisect_right(self._all_edges, self._samples_used) :]
        self._edges = compact(itertools.chain([self._samples_used], later))
        self._batches_used = 0
        self._forget_loaded()

    def _forget_loaded(self) -> None:
        self._loaded.clear()
        self._unreadable = {}
        self._batches = None

    def _begin(self, epoch: int, saved: dict[str, Any] | None) -> None:
        self._catch_up(saved["epoch"] if saved else epoch)
        if saved:
            self._restore(self._generators, self._stateful_samplers, saved["at_start"])
            if saved["epoch"] != epoch:
                self._draw(saved["epoch"])
            self._restore([], self._stateful_data, saved["data"])
        if self._generators and self._processes.is_distributed:
            self._restore(self._generators, [], self._processes.broadcast(self._capture(self._generators, [])))
        self._at_start = self._capture(self._generators, self._stateful_samplers)
        self._indices, self._all_edges = self._draw(epoch)
        if self._processes.is_distributed:
            self._compare_with_others()
        self._length = self._steps_for(len(self._all_edges) - 1)
        self._epoch, self._samples_used = epoch, self._position_in(saved, epoch) if saved else 0
        if saved and saved["epoch"] == epoch:
            self._restore([], self._stateful_data, saved["data"])  # `set_epoch` may have reset it
            self._compare_order(saved.get("order"))

    def _compare_order(self, saved: int | None) -> None:
        is_midway = 0 < self._samples_used < self._all_edges[-1]
        if self._processes.any(is_midway and saved not in (None, self._checksum())):
            self.on_other_pass(
                "The checkpoint is from the middle of an epoch, and the samples now come in another order, so the "
                "epoch's rest would repeat or miss some. Continue with the earlier training_seed, shuffle, small_run "
                "and sampler, and seed a sampler of your own."
            )

    def _compare_with_others(self) -> None:
        """The processes take turns, unless each has been given its own share already."""
        if self._content is None:
            self._content = Content({"data": self.loader.dataset}).whole_sum()
        differs = len(set(self._processes.gather((self._checksum(), self._content)))) > 1
        if differs and self.shared and not self._shards_itself():
            log.info("The processes have different %s data or orders, so each reads all of its own.", self._purpose)
        self.shared = not (differs or self._shards_itself())

    def _catch_up(self, epoch: int) -> None:
        """Draw the epochs that a new sampler has missed, unless it is known to keep nothing from one to the next."""
        if self._opaque_samplers:
            while self._epochs_drawn < epoch and self._purpose == "train":
                self._draw(self._epochs_drawn)

    def _shards_itself(self) -> bool:
        return self._purpose != "predict" and any(isinstance(each, DistributedSampler) for each in self._samplers)

    def _draw(self, epoch: int) -> tuple[Sequence[Any], Sequence[int]]:
        """An epoch's indices, and the edges of its batches."""
        self._epochs_drawn = epoch + 1
        batcher = self.loader.batch_sampler
        with rng.isolated(rng.derive_seed(self._seed, "order", epoch)), rng.CPU:  # whatever the default device is
            self._set_epoch(epoch)
            if self.loader.generator is not None:  # iter(loader) draws the workers' seed from it first
                torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator)
            if batcher is not None and type(batcher) is not BatchSampler:
                drawn = self._one_pass((compact(batch) for batch in batcher), len(batcher), _SPARE_BATCHES)
                edges = compact(itertools.accumulate((len(batch) for batch in drawn if batch), initial=0))
                if self._limit is not None:
                    edges = edges[: bisect.bisect_left(edges, self._limit) + 1]
                return compact(itertools.chain.from_iterable(drawn)), edges
            indices = self._draw_samples(self.loader.sampler if batcher is None else batcher.sampler)
        size = 1 if batcher is None else batcher.batch_size
        drop = batcher is not None and batcher.drop_last and self._purpose != "predict"
        end = len(indices) - (len(indices) % size if drop else 0)
        return indices, compact(itertools.chain(range(0, end, size), [end]))

    def _draw_samples(self, sampler: Any) -> Sequence[Any]:
        if self._purpose == "predict" and type(sampler) in (RandomSampler, DistributedSampler):
            return range(len(self.loader.dataset))
        if self._purpose == "predict" and type(sampler) is SubsetRandomSampler:
            indices = compact(sampler.indices)
        else:
            indices = known_order(sampler) or self._one_pass(sampler, len(sampler), _SPARE_SAMPLES)
        if self._purpose == "eval" and isinstance(sampler, DistributedSampler):
            indices = indices[: len(range(sampler.rank, length_of(sampler.dataset) or 0, sampler.num_replicas))]
        if self._limit is not None and len(indices) > self._limit:
            if isinstance(indices[0], int):  # the same samples in every epoch, however they are shuffled
                largest = heapq.nsmallest(self._limit, indices)[-1]
                indices = [index for index in indices if index <= largest]
            indices = indices[: self._limit]
        return indices

    def _one_pass(self, items: Iterable[Any], length: int, spare: int) -> Sequence[Any]:
        """A sampler may never end, and give a length all the same. Each epoch then takes that many of its items."""
        if self._endless is None:
            rest, most = iter(items), 2 * length + spare
            drawn = compact(itertools.islice(rest, most))
            if len(drawn) < most:
                return drawn
            if self._purpose != "train":
                return drawn[:length]
            self._endless = itertools.chain(drawn, rest)
        return compact(itertools.islice(self._endless, length))

    def _checksum(self) -> int:
        indices = self._indices
        return zlib.crc32(repr((len(indices), list(indices[:256]), list(indices[-256:]))).encode())

    def _orders(self) -> Iterator[Order]:
        first, stride = self.turns()
        for batch in range(first + self._batches_used + len(self._loaded) * stride, len(self._edges) - 1, stride):
            yield self._order_of(batch)

    def _order_of(self, batch: int) -> Order:
        start, end = self._edges[batch], self._edges[batch + 1]
        owner = None if self.shared else self._processes.rank
        seed = rng.derive_seed(self._seed, self._epoch, start, owner) if self._fetcher.uses_workers else 0
        return seed, self._indices[start:end]

    def take(self, count: int) -> list[Batch]:
        end = self._load(count)
        self._count, self._taken, self._own_taken = count, (end, self._edges[end]), len(self._loaded)
        return list(self._loaded)

    def _load(self, count: int) -> int:
        """Have this process's batches of the next `count` steps loaded. Returns where those steps end."""
        first, stride = self.turns()
        edges, loaded = self._edges, self._loaded
        end = min(self._batches_used + count * stride, len(edges) - 1)
        source, self._batches = self._batches, None  # stays None if loading fails, and is made anew for a retry
        for batch in range(self._batches_used + first + len(loaded) * stride, end, stride):
            if loaded and self._may_refill:
                loaded[-1].raw = cloned(loaded[-1].raw)
            if source is None:
                source = self._fetcher.fetch(self._orders())
            try:
                content = self.signals.wait_for(next, source) if self.can_retake else next(source)
            except Exception as error:
                restore_note(error)
                raise
            size = edges[batch + 1] - edges[batch]
            if type(content) is PartialBatch:
                content, self._unreadable[batch] = content
                size -= len(self._unreadable[batch])
            if self._items_are_batches:
                loaded.append(Batch(content, size and samples.count(content).samples))
            else:
                collate = self._fetcher.collator_for(self._order_of(batch)) if self._fetcher.can_collate_anew else None
                loaded.append(Batch(content, size, size, collate=collate))
        self._batches = source
        return end

    def skip_bad_samples(self) -> None:
        self._fetcher.skips_bad_samples = True

    def _taken_batches(self) -> range:
        first, stride = self.turns()
        return range(self._batches_used + first, self._taken[0], stride)

    def unreadable(self) -> list[Unreadable]:
        if not self._unreadable:
            return []
        return [each for batch in self._taken_batches() for each in self._unreadable.get(batch, ())]

    def taken_indices(self) -> list[list[Any]]:
        left_out, edges = [each.place for each in self.unreadable()], self._edges
        taken = (
            batch for batch, item in zip(self._taken_batches(), self._loaded, strict=False) if item.raw is not None
        )
        return [[i for i in self._indices[edges[batch] : edges[batch + 1]] if i not in left_out] for batch in taken]

    def peek(self, count: int) -> list[Batch]:
        before = self._capture([], self._stateful_data)
        try:
            return self.take(count)
        finally:
            self._restore([], self._stateful_data, before)
            self.close()

    def preview(self, count: int) -> list[Any]:
        before = self._capture([], self._stateful_data)
        with rng.isolated(), contextlib.suppress(Exception):  # an error comes again, in its turn
            self._load(self._count + count)
        batches = [each.raw for each in self._loaded]
        self._loaded = deque(itertools.islice(self._loaded, self._own_taken))
        self._batches = None
        self._restore([], self._stateful_data, before)
        return batches

    def has_batch_of_one(self) -> bool:
        edges = self._all_edges[-2:] if type(self.loader.batch_sampler) is BatchSampler else self._all_edges
        return not self._items_are_batches and any(end - start == 1 for start, end in itertools.pairwise(edges))

    def commit(self) -> None:
        self._batches_used, self._samples_used = self._taken
        if self._unreadable:
            self._unreadable = {batch: each for batch, each in self._unreadable.items() if batch >= self._batches_used}
        for _ in range(min(self._own_taken, len(self._loaded))):  # a hook may have closed the source
            self._loaded.popleft()

    def exhausted(self) -> bool:
        return self._batches_used >= len(self._edges) - 1

    def length(self) -> int | None:
        count, size = len(self.loader), self.loader.batch_size
        if self._epoch is not None:
            return self._length
        if self._limit is not None and size:
            count = min(count, self._limit // size if self.loader.drop_last else -(-self._limit // size))
        if self._processes.is_distributed and self._content is None:
            self._compare_with_others()
        return self._steps_for(count)

    def sizes(self) -> tuple[int, int] | None:
        batcher, processes = self.loader.batch_sampler, self._processes.world_size
        self.length()  # which settles whether the processes share the data
        if type(batcher) is not BatchSampler or not self.shared:
            return None
        count = min(length_of(batcher.sampler) or 0, self._limit or _MOST_BATCHES * batcher.batch_size)
        count -= count % batcher.batch_size if batcher.drop_last else 0
        return (count, batcher.batch_size * processes) if count else None

    def _steps_for(self, own_batches: int) -> int:
        """The same on every process, since a schedule may be sized by it."""
        return (
            -(-own_batches // self._processes.world_size) if self.shared else max(self._processes.gather(own_batches))
        )

    def close(self) -> None:
        self._forget_loaded()
        self._fetcher.close()

    def state_dict(self) -> dict[str, Any]:
        if self._epoch is None:
            return self._saved or {}
        data = self._capture([], self._stateful_data)
        return {
            **self._position(),
            "order": self._checksum(),
            "at_start": self._at_start,
            "data": data,
        }
