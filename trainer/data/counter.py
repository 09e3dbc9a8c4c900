"""The number of samples in a run's batches, and whether a batch can be cut."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from trainer.core import batches, samples
from trainer.core.notices import Notices
from trainer.core.table import Stateful
from trainer.data.batch import Basis, Batch

T = TypeVar("T")
_BATCHES_TO_COMPARE = 4
_UNKNOWN = Batch(None)


class UncuttableError(ValueError):
    """The default `split_batch` cannot tell which samples a field belongs to."""


class SampleCounter(Stateful):
    """Behind the default `batch_weight` and `split_batch`.

    A field without an entry per sample may be a table that all share, or hold the parts of all samples in a row.
    It counts as shared once two different batches have had the same values in it. That is the state.
    """

    def __init__(self) -> None:
        self.passes_over_none = False  # whatever the loader: the step could make nothing of it
        self._batch = _UNKNOWN  # that an override point has been called with
        self.default_weight: tuple[float, Basis] | None = None  # what the default `batch_weight` has given in that call
        self._notices = Notices()
        self._looks_left = _BATCHES_TO_COMPARE
        self._seen: dict[int, dict[str, int]] = {}  # by a batch's checksum, those of its other fields

    def call_with(self, batch: Batch, override: Callable[..., T], *arguments: Any) -> T:
        """Call an override point, which takes only the raw batch, so that its default knows what the loader put in."""
        self._batch = batch
        try:
            return override(*arguments)
        finally:
            self._batch = _UNKNOWN

    def count(self, batch: Any) -> int:
        size, is_settled = samples.count(batch, self._batch.loader_samples)
        if not is_settled:
            self._notices.warn(
                "The fields of a %s do not tell how many samples it has, so it counts as %d. Accumulation and means "
                "may be off. Override batch_weight.",
                type(batch).__name__,
                size,
            )
        return size

    def takes_none_as_hole(self, loader: Any) -> bool:
        """Whether None stands for samples that were all dropped. A step that makes its own data may get None."""
        has_others = isinstance(loader, list | tuple) and any(each is not None for each in loader)
        return self.passes_over_none or has_others or isinstance(loader, DataLoader)

    def look_at(self, batch: Any, loader_samples: int | None) -> None:
        """Compare the first few batches of a launch."""
        if self._looks_left:
            self._looks_left -= 1
            size, is_settled = samples.count(batch, loader_samples)
            if is_settled and len(self._seen) < _BATCHES_TO_COMPARE and (others := samples.other_fields(batch, size)):
                self._seen[batches.fingerprint(batch)] = {k: batches.fingerprint(v) for k, v in others.items()}

    def split(self, batch: Any, parts: int) -> list[Any]:
        if (collate := self._batch.collate) is not None and _are_alike(batch, self._batch.raw):
            edges = list(
                itertools.accumulate(samples.piece_sizes(self._batch.size(), min(parts, self._batch.size())), initial=0)
            )
            return [collate(start, end) for start, end in itertools.pairwise(edges)]
        size, is_settled = samples.count(batch, self._batch.loader_samples)
        if min(parts, size) <= 1:
            return [batch]
        others = samples.other_fields(batch, size, {path for fields in self._seen.values() for path in fields})
        own = batches.fingerprint(batch) if others else None
        earlier = [fields for checksum, fields in self._seen.items() if checksum != own]
        for path, value in others.items():
            is_shared = {fields.get(path) for fields in earlier} == {batches.fingerprint(value)}
            if not (is_shared and batches.has_fingerprint(value)):
                raise UncuttableError(
                    f"{path} has no entry for each of the {size} samples, and is not known to be shared"
                )
        if not (is_settled or others):
            raise UncuttableError("its fields do not tell how many samples it has")
        return samples.split(batch, size, min(parts, size), others)

    def state_dict(self) -> dict[int, dict[str, int]]:
        return self._seen

    def load_state_dict(self, state: dict[int, dict[str, int]]) -> None:
        self._seen = dict(state)


def _are_alike(batch: Any, other: Any) -> bool:
    """An override of `split_batch` may pass on another batch than it was given."""
    return list(map(id, batches.leaves(batch))) == list(map(id, batches.leaves(other)))
