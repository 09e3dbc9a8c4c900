"""An epoch's order, at 4 bytes an index. A list of Python numbers takes 40."""

import array
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils.data import RandomSampler, SequentialSampler

_LARGEST = 2**31 - 1
_CHUNK = 1 << 14


def compact(items: Iterable[Any]) -> Sequence[Any]:
    """The items as an array, or as a list if any would not come back as it is."""
    packed, rest = array.array("i"), iter(items)
    while chunk := list(itertools.islice(rest, _CHUNK)):
        if set(map(type, chunk)) != {int} or max(max(chunk), -min(chunk)) > _LARGEST:
            return [*packed, *chunk, *rest]
        packed.fromlist(chunk)
    return packed


def known_order(sampler: object) -> Sequence[int] | None:
    """What torch's two usual samplers give, with the same draws, and without the lists that they make."""
    if type(sampler) is SequentialSampler:
        return range(len(sampler))
    if type(sampler) is not RandomSampler or sampler.replacement or sampler.generator is not None:
        return None
    if len(sampler) != len(sampler.data_source) or len(sampler) > _LARGEST:
        return None
    generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    return memoryview(torch.randperm(len(sampler), generator=generator, dtype=torch.int32).numpy().data)
