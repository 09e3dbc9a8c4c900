"""Loading given index batches the way a user's DataLoader would, in this process or in its workers."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from trainer.core import rng, torch_internals, transfer
from trainer.data.unreadable import PartialBatch, read_samples
from trainer.data.workers import StandIn, StartWorker, collating_anew, copies_of, cpu_by_default, has_own_collator

Order = tuple[int, Sequence[Any]]  # a batch's seed and its indices


class _Load(StandIn):
    """Loads and collates one index batch. As a dataset, it is what a worker runs."""

    def __init__(self, loader: DataLoader[Any], skips: bool, keeps: bool = False) -> None:
        self._skips = skips
        self.dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._batched = loader.batch_sampler is not None
        self.kept: list[Any] | None = None  # the last batch's samples, as the collator was given them
        self._keeps = keeps

    def __call__(self, indices: Sequence[Any]) -> Any:
        samples, unreadable = read_samples(self.dataset, indices, self._skips, self._batched)
        if unreadable and not samples:
            return PartialBatch(None, unreadable)
        self.kept = copies_of(samples) if self._keeps else None
        try:
            batch = self._collate(samples if self._batched else samples[0])
        except Exception as error:
            error.add_note(f"Collating the samples {list(indices)} failed.")
            raise
        return PartialBatch(batch, unreadable) if unreadable else batch

    def __getitem__(self, order: Order) -> Any:
        rng.seed_all(order[0])  # per batch, so that its random draws depend neither on the worker nor on its past
        return self(order[1])


class _Orders:
    """A sampler whose content is replaced for each pass, so that persistent workers can stay."""

    def __init__(self) -> None:
        self.orders: Iterator[Order] = iter(())

    def __iter__(self) -> Iterator[Order]:
        return self.orders


class _Parcel:
    """A worker's batch. torch's pinning thread calls our method, where its own walk would change containers' types."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def pin_memory(self) -> "_Parcel":
        return _Parcel(transfer.pinned(self.batch))


def _whole_tensors(loader: DataLoader[Any]) -> Callable[[Sequence[Any]], Any] | None:
    """One indexing operation per tensor, where that gives just what collating the samples would."""
    dataset: Any = loader.dataset
    subsets = []
    while type(dataset) is Subset:
        subsets.append(torch.as_tensor(dataset.indices))
        dataset = dataset.dataset
    plain = loader.batch_sampler is not None and not has_own_collator(loader)
    if not plain or type(dataset) is not TensorDataset or any(x.layout != torch.strided for x in dataset.tensors):
        return None

    def load(indices: Sequence[Any]) -> Any:
        index = torch.from_numpy(np.array(indices))  # a third of the time of `torch.tensor`
        for subset in subsets:
            index = subset[index]
        try:
            return [tensor.index_select(0, index) for tensor in dataset.tensors]
        except (IndexError, RuntimeError):  # a negative index, or a tensor on another device
            return [tensor[transfer.to_device(index, tensor.device)] for tensor in dataset.tensors]

    return load


class Fetcher:
    """Owns a loader's workers. What a batch holds depends on its indices and seed, not on who loads it."""

    def __init__(self, loader: DataLoader[Any], seed: int, pin: bool) -> None:
        self._loader = loader
        self._seed = seed
        self._pin = pin
        self.skips_bad_samples = False
        self._orders = _Orders()
        self._workers: DataLoader[Any] | None = None
        self._load: _Load | None = None
        self.can_collate_anew = loader.batch_sampler is not None and has_own_collator(loader)
        whole = _whole_tensors(loader)
        self.uses_workers = loader.num_workers > 0 and whole is None
        self.uses_training_rng = loader.num_workers == 0 and whole is None

    def fetch(self, orders: Iterator[Order]) -> Iterator[Any]:
        if self.uses_workers:
            self._orders.orders = ((seed, list(indices)) for seed, indices in orders)  # a view cannot be pickled
            with cpu_by_default():
                return map(operator.attrgetter("batch"), torch_internals.iterate(self._worker_loader()))
        # Made anew, as a hook may have changed the dataset.
        self._load = _Load(self._loader, self.skips_bad_samples, keeps=self.can_collate_anew)
        load = _whole_tensors(self._loader) or self._load
        loaded = (load(indices) for _, indices in orders)
        return map(transfer.pinned, loaded) if self._pin else loaded

    def collator_for(self, order: Order) -> Callable[[int, int], Any]:
        """For the batch that was fetched last. A worker's samples are read again, under the seed that it had."""
        dataset, skips, kept = self._loader.dataset, self.skips_bad_samples, self._load and self._load.kept

        def read_again() -> Any:
            with rng.isolated(order[0]):
                return read_samples(dataset, order[1], skips, together=True)[0]

        return collating_anew(self._loader.collate_fn, read_again if kept is None else lambda: kept)

    def _worker_loader(self) -> DataLoader[Any]:
        if self._workers is None:
            loader = self._loader
            self._workers = DataLoader(
                _Load(loader, self.skips_bad_samples),  # type: ignore[arg-type]
                batch_size=None,
                sampler=self._orders,
                collate_fn=_Parcel,
                num_workers=loader.num_workers,
                worker_init_fn=StartWorker(loader.worker_init_fn),
                # A worker that stays has a copy of the dataset, which `set_epoch` does not reach.
                persistent_workers=loader.persistent_workers and not hasattr(loader.dataset, "set_epoch"),
                prefetch_factor=loader.prefetch_factor,
                multiprocessing_context=loader.multiprocessing_context,
                timeout=loader.timeout,
                pin_memory=self._pin,
                generator=torch.Generator(),  # or making an iterator would draw from the training RNG
            )
        self._workers.generator.manual_seed(self._seed)
        return self._workers

    def close(self) -> None:
        """Let the workers end."""
        self._workers = None
