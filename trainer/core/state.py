"""Where a run stands, and what its current step is working on."""

import copy
import enum
from dataclasses import dataclass, field
from typing import Any


class Phase(enum.StrEnum):
    """How far the current epoch has come. A continued run does exactly what is left of it."""

    NEW = "new"  # no event has fired
    TRAINING = "training"
    TRAINED = "trained"  # the schedules are still to advance
    EVALUATING = "evaluating"
    RECORDED = "recorded"  # in the history; `after_epoch` is still to fire
    DONE = "done"


@dataclass
class RunState:
    epoch: int = 0
    batch_idx: int = 0
    steps_done: int = 0
    steps_before_epoch: int = 0
    updates_done: int = 0
    samples_seen: int = 0
    evaluations_done: int = 0
    target_value: float | None = None  # at the last evaluation
    phase: str = Phase.NEW
    evaluation_due: bool = False
    skipped_in_epoch: int = 0
    split_in_epoch: int = 0
    train_means: dict[str, Any] = field(default_factory=dict)
    eval_means: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    # Set while the history ends with part of an epoch: what to put back if the run trains on.
    before_closing: dict[str, Any] | None = None

    @property
    def has_begun(self) -> bool:
        return self.epoch > 0 or self.phase != Phase.NEW

    def next_epoch(self) -> None:
        self.epoch += 1
        self.phase = Phase.NEW
        self.batch_idx = self.skipped_in_epoch = self.split_in_epoch = 0
        self.train_means, self.eval_means = {}, {}

    def state_dict(self) -> dict[str, Any]:
        return {**vars(self), "phase": str(self.phase)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        history = self.history  # the same list stays: the model holds it too
        vars(self).update(copy.deepcopy(state))
        history[:], self.history = self.history, history


@dataclass(slots=True)
class StepContext:
    """What hooks and overrides read from the trainer during a step."""

    batch: Any = None
    result: dict[str, Any] = field(default_factory=dict)
    optimizer_idx: int = 0
    training: bool = True


def crossed(interval: int | None, steps_before: int, steps_done: int) -> bool:
    """Whether an update reached or passed a multiple of `interval`."""
    return interval is not None and steps_done // interval > steps_before // interval
