"""What the trainer adds to a user's DataLoader: the set-up of its workers, and the count of a batch's samples."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from trainer.core import batches, rng
from trainer.core.signals import shield_worker


class StandIn:
    """A worker reads it in place of the user's dataset."""

    dataset: Any


class StartWorker:
    """Sets a worker up, then runs the user's `worker_init_fn`. It can be pickled."""

    def __init__(self, users_own: Callable[[int], None] | None) -> None:
        self._users_own = users_own

    def __call__(self, worker_id: int) -> None:
        shield_worker()
        info = get_worker_info()
        if info is not None and isinstance(info.dataset, StandIn):
            object.__setattr__(info, "dataset", info.dataset.dataset)  # user code expects its own dataset here
        if self._users_own is not None:
            self._users_own(worker_id)


class Counted(NamedTuple):
    """A batch with the number of samples that went in. One that is packed into a single row does not show it."""

    batch: Any
    samples: int
    kept: list[Any] | None = None  # the samples themselves, where there is no worker


class _CountingCollator:
    """Tells how many samples went into each batch, from inside a worker too."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> Counted:
        count = len(samples)  # before the collator can change the list
        kept = copies_of(samples) if get_worker_info() is None else None
        return Counted(self._collate(samples), count, kept)


def copies_of(samples: Any) -> list[Any] | None:
    """A collator may take entries out of its samples. None if a dataset's `__getitems__` has given no list."""
    return [batches.own_copy(each) for each in samples] if isinstance(samples, list) else None


def collating_anew(collate: Callable[[Any], Any], read: Callable[[], Any]) -> Callable[[int, int], Any]:
    """For `Batch.collate`. The collator's draws follow from the run's generators, and leave them as they stand."""

    def collate_range(start: int, end: int) -> Any:
        samples = copies_of(list(read())[start:end])
        with rng.isolated(rng.derive_seed(batches.fingerprint([torch.get_rng_state(), samples]))):
            return collate(samples)

    return collate_range


def has_own_collator(loader: DataLoader[Any]) -> bool:
    return loader.collate_fn not in (default_collate, batches.collate, batches.collate_for_prediction)


def for_one_pass(loader: Any) -> Any:
    """A stream's loader, whose batches may be `Counted`. Workers start anew: a continued run has not the old ones."""
    if type(loader) is not DataLoader:
        return loader
    twin = copy.copy(loader)
    if loader.num_workers:
        vars(twin).update(persistent_workers=False, worker_init_fn=StartWorker(loader.worker_init_fn))
    if loader.batch_sampler is not None and has_own_collator(loader):
        twin.collate_fn = _CountingCollator(loader.collate_fn)
    return twin


class _FirstBatch(StandIn, IterableDataset[Any]):
    """In each of two workers, the checksum of the first batch that it would read, were they seeded alike."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset = loader.dataset
        self._batch_size = loader.batch_size
        self._collate = loader.collate_fn

    def __iter__(self) -> Iterator[int]:
        info = get_worker_info()
        if info is None or info.id > 1:
            return
        object.__setattr__(info, "seed", 0)
        rng.seed_all(0)
        if callable(set_epoch := getattr(self.dataset, "set_epoch", None)):
            set_epoch(0)
        if first := list(itertools.islice(self.dataset, self._batch_size or 1)):
            yield batches.fingerprint(self._collate(first if self._batch_size else first[0]))


def workers_repeat_each_other(loader: Any) -> bool:
    """Whether each worker would read all of the loader's stream, in whatever order."""
    if not (isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset) and loader.num_workers > 1):
        return False
    probe = DataLoader(
        _FirstBatch(loader),
        batch_size=None,
        num_workers=loader.num_workers,
        worker_init_fn=StartWorker(loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
        timeout=loader.timeout,
        generator=torch.Generator(),  # or making an iterator would draw from the training RNG
    )
    with cpu_by_default():
        checksums = list(probe)
    return len(checksums) == 2 and checksums[0] == checksums[1]


def cpu_by_default() -> contextlib.AbstractContextManager[object]:
    """For starting workers. torch draws their seed on the default device, and our generator is the CPU's."""
    return contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
