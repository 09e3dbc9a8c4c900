"""A batch, with what the trainer knows of it."""

from dataclasses import dataclass
from typing import Any

from trainer.core import samples


@dataclass(slots=True)
class Batch:
    """What a loader has given, or a piece of that."""

    raw: Any  # as the override points get it
    samples: int = 0  # what it adds to `samples_seen`
    loader_samples: int | None = None  # the number that the loader gave the collator, where that is known
    weight: float = 1.0  # the number of items that its mean loss covers
    tokens: int = 0
    is_padding: bool = False  # borrowed, at weight 0, so that this process takes part in the step's collectives

    def size(self) -> int:
        """The samples that it holds now. A collator or a hook may have dropped or added some."""
        return samples.count(self.raw, self.loader_samples).samples
