"""What the trainer adds to a user's DataLoader: the set-up of its workers, and the count of a batch's samples."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, default_collate, get_worker_info

from trainer.core import batches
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


class _CountingCollator:
    """Tells how many samples went into each batch, from inside a worker too."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> Counted:
        count = len(samples)  # before the collator can change the list
        return Counted(self._collate(samples), count)


def has_own_collator(loader: DataLoader[Any]) -> bool:
    return loader.collate_fn not in (default_collate, batches.collate)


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
