"""Choosing the source that suits a loader."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from trainer.core import rng
from trainer.data.content import length_of
from trainer.data.indexed import IndexedSource, is_indexed
from trainer.data.source import Source
from trainer.data.stream import StreamSource
from trainer.parallel.processes import Processes

_OVERFIT_STEPS_FOR_A_STREAM = 100


def make_source(
    loader: Any, seed: int, processes: Processes, limit: int | None, purpose: str, device: torch.device = rng.CPU
) -> Source:
    return (IndexedSource if is_indexed(loader) else StreamSource)(loader, seed, processes, limit, purpose, device)


class Repeated:
    """A loader's first batch, once for each batch that the loader has."""

    def __init__(self, loader: Any, seed: int, limit: int | None) -> None:
        source = make_source(loader, seed, Processes(), limit, "train")
        with rng.isolated(seed):
            source.start(0)
            self._first = [each.raw for each in source.take(1)]
        self._length = (source.length() or length_of(loader) or _OVERFIT_STEPS_FOR_A_STREAM) if self._first else 0
        source.close()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return (copy.deepcopy(self._first[0]) for _ in range(self._length))
