"""A batch, with what the trainer knows of it."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer.core import samples


class Basis(enum.Enum):
    """Where a batch's weight comes from."""

    STATED = enum.auto()  # by a `batch_weight` of the user's
    COUNTED = enum.auto()  # the labels that a task or a criterion counts
    GUESSED = enum.auto()  # its samples. The loss may tell better.


@dataclass(slots=True)
class Batch:
    """What a loader has given, or a piece of that."""

    raw: Any  # as the override points get it
    samples: int = 0  # what it adds to `samples_seen`
    loader_samples: int | None = None  # the number that the loader gave the collator, where that is known
    weight: float = 1.0  # the number of items that its mean loss covers
    basis: Basis = Basis.GUESSED
    tokens: int = 0
    is_padding: bool = False  # borrowed, at weight 0, so that this process takes part in the step's collectives
    uploaded: Any = None  # `raw` on the device, if it was sent while the last update ran
    # Where we drive a loader with a collator of the user's: makes a raw batch anew from a range of its samples.
    collate: Callable[[int, int], Any] | None = None

    def size(self) -> int:
        """The samples between which it can be cut. A collator or a hook may have dropped or added some."""
        if self.collate is not None and self.loader_samples:
            return self.loader_samples
        return samples.count(self.raw, self.loader_samples).samples
