"""Reading a batch's samples when some of them may fail."""

import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils.data import Subset

from trainer.core import rng
from trainer.data.content import length_of

_NOTE = re.compile(r"Reading sample .* failed\..*")
# Steps of the golden ratio spread evenly, and fall in with no period, such as each hundredth sample.
_PLACES = [number * (5**0.5 - 1) / 2 % 1 for number in range(1, 32)]
_ENOUGH_IN_A_ROW = 4


class Unreadable(NamedTuple):
    """A sample that was left out."""

    place: Any  # its index
    error: str
    is_one_of_most: bool  # most of the dataset fails too


class PartialBatch(NamedTuple):
    """A batch without its unreadable samples. It is None if there were no others."""

    batch: Any
    unreadable: list[Unreadable]


def read_samples(dataset: Any, indices: Sequence[Any], skips: bool, together: bool) -> tuple[Any, list[Unreadable]]:
    """With `together`, a dataset's `__getitems__` is tried first."""
    many = getattr(dataset, "__getitems__", None) if together else None
    failure = None
    if many:
        before = rng.RngSnapshot(rng.CPU) if skips else None
        try:
            return many(list(indices)), []
        except Exception as error:
            failure = error
        if before is not None:
            before.restore()
    samples, failed = [], []
    for index in indices:
        try:
            samples.append(dataset[index])
        except Exception as error:
            if not skips or isinstance(error, MemoryError):
                remedy = 'With on_bad_sample="skip" it would be left out.'
                error.add_note(f"Reading sample {index} failed. {_origin(dataset, index)}{remedy}")
                raise
            failed.append((index, _origin(dataset, index) + repr(error)[:300]))
    if failure is not None and not failed:  # no one sample is to blame
        raise failure
    is_gone = any(isinstance(index, numbers.Integral) for index, _ in failed) and _fails_mostly(dataset)
    return samples, [Unreadable(index, error, is_gone) for index, error in failed]


def _origin(dataset: Any, index: Any) -> str:
    """After `random_split`, the index is not the one by which the user knows the sample."""
    inner: Any = dataset
    while isinstance(inner, Subset) and isinstance(index, numbers.Integral) and 0 <= int(index) < len(inner):
        index = inner.indices[int(index)]
        inner = inner.dataset
    return "" if inner is dataset else f"It is sample {index} of the whole {type(inner).__name__}. "


def _fails_mostly(dataset: Any) -> bool:
    """Tries samples from all over it. Nothing is committed yet, so a run that stops on this loses no sample."""
    if isinstance(dataset, Mapping) or not (size := length_of(dataset)):
        return False
    places = list(dict.fromkeys(int(share * size) for share in _PLACES))
    failures = 0
    with rng.isolated():
        for tried, index in enumerate(places):
            if tried == _ENOUGH_IN_A_ROW and not failures:
                return False
            try:
                dataset[index]
            except Exception:
                failures += 1
    return 2 * failures > len(places)


def restore_note(error: Exception) -> None:
    """torch raises a worker's error anew, with its notes as part of the message."""
    if not hasattr(error, "__notes__") and (found := _NOTE.search(str(error))):
        error.add_note(found[0])
