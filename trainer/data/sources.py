"""Choosing the source that suits a loader."""

import copy
import logging
from collections.abc import Iterator
from typing import Any

import torch

from trainer.core import rng
from trainer.data.content import length_of
from trainer.data.indexed import IndexedSource, is_indexed
from trainer.data.source import Source
from trainer.data.stream import StreamSource
from trainer.parallel.processes import Processes

log = logging.getLogger("trainer")

_OVERFIT_STEPS_FOR_A_STREAM = 100


def make_source(
    loader: Any, seed: int, processes: Processes, limit: int | None, purpose: str, device: torch.device = rng.CPU
) -> Source:
    if processes.is_main and _repeats_samples_to_fill_batches(loader):
        log.warning(
            "The %s loader is from accelerator.prepare, which repeats samples to fill the last batch of each process. "
            "Pass the loader unprepared: the trainer shares it out with each sample once.",
            purpose,
        )
    return (IndexedSource if is_indexed(loader) else StreamSource)(loader, seed, processes, limit, purpose, device)


def _repeats_samples_to_fill_batches(loader: Any) -> bool:
    shard: Any = getattr(loader, "batch_sampler", None)
    if getattr(shard, "even_batches", None) is not True or shard.drop_last:
        return False
    return not shard.batch_size or bool(loader.total_dataset_length % loader.total_batch_size)


class Repeated:
    """A loader's first batch, once for each batch that the loader has."""

    def __init__(self, loader: Any, seed: int, limit: int | None) -> None:
        source = make_source(loader, seed, Processes(), limit, "train")
        with rng.isolated(seed):
            source.start(0)
            self._first = [batch for batch, _, _ in source.take(1)]
        self._length = (source.length() or length_of(loader) or _OVERFIT_STEPS_FOR_A_STREAM) if self._first else 0
        source.close()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return (copy.deepcopy(self._first[0]) for _ in range(self._length))
