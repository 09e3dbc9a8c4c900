"""The fields of one update while it is being tried. None of this is saved."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from trainer.core.buffers import BufferSnapshot
from trainer.optim.guard import Verdict
from trainer.scoring.averages import Term


class Piece(NamedTuple):
    """What one step runs on: a raw batch, or part of one after memory has run out."""

    raw: Any
    weight: float  # the number of items that its mean loss covers
    factor: float  # what its loss is multiplied by, for its share of the update
    is_last: bool  # of this process, in this update
    is_padding: bool = False  # borrowed, so that this process takes part in the step's collectives


WHOLE_BATCH = Piece(None, 1.0, 1.0, is_last=False)


@dataclass(slots=True)
class Attempt:
    """What an update has gathered so far. `restart` drops what a redo gathers again, and keeps what is past undoing."""

    buffers: BufferSnapshot | None = None  # as they were before the update
    losses: dict[int, list[torch.Tensor]] = field(default_factory=dict)  # by optimizer
    weights: list[float] = field(default_factory=list)  # of the pieces so far
    without_loss: dict[int, list[float]] = field(default_factory=dict)  # by optimizer: of those whose step gave none
    terms: list[Term] = field(default_factory=list)
    was_split: bool = False
    steps_run: int = 0

    steps_announced: int = 0  # `before_step` has fired for them
    steps_ended: int = 0  # and `after_step`
    weight_gained: float = 0.0  # by this process's batches, through hooks
    tokens_gained: int = 0
    padding_batch: Any = None  # as the hooks left it
    batch_versions: list[list[int]] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    is_stepping: bool = False  # an optimizer is at work
    is_dropped: bool = False  # for lack of memory

    def restart(self) -> None:
        self.losses = {}
        self.weights = []
        self.without_loss = {}
        self.terms = []
        self.was_split = False
        self.steps_run = 0


@dataclass(slots=True)
class UpdateResult:
    """What came of an update. With several optimizers it can be applied and skipped at once."""

    applied: bool
    skipped: bool
    split: bool
    terms: list[Term]
    is_spoilt: bool = False  # by a NaN, a spike or lack of memory: it must leave no trace in buffers or means
    is_dropped: bool = False  # for lack of memory
