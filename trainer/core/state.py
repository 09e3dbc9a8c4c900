"""Where a run stands, and what its current step is working on."""

import contextlib
import copy
import enum
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple

from trainer.core.table import Stateful

if TYPE_CHECKING:
    from trainer.engine.update import Update

# The keys on disk. One that is renamed here needs a new format version.
STORED_KEYS = (
    *("epoch", "batch_idx", "steps_done", "steps_before_epoch", "updates_done", "samples_seen"),
    *("evaluations_done", "target_value", "phase", "evaluation_due", "skipped_in_epoch", "split_in_epoch"),
    *("train_means", "eval_means", "evaluated_at", "history", "before_closing", "fired", "tokens_seen"),
)


class Phase(enum.StrEnum):
    """How far the current epoch has come. A continued run does exactly what is left of it."""

    NEW = "new"  # no event has fired
    TRAINING = "training"
    TRAINED = "trained"  # the schedules are still to advance
    EVALUATING = "evaluating"
    RECORDED = "recorded"  # in the history; `after_epoch` is still to fire
    DONE = "done"


class Progress(NamedTuple):
    """The step counters at a boundary between updates."""

    steps_done: int
    batch_idx: int


@dataclass
class RunState(Stateful):
    """The counters, the phase and the history. Only its own methods write the counters."""

    epoch: int = 0
    batch_idx: int = 0  # of the current step in its epoch; it moves on after `after_step`
    steps_done: int = 0
    steps_before_epoch: int = 0
    updates_done: int = 0
    samples_seen: int = 0
    tokens_seen: int = 0
    evaluations_done: int = 0
    target_value: float | None = None  # at the last evaluation
    phase: str = Phase.NEW
    evaluation_due: bool = False
    skipped_in_epoch: int = 0
    split_in_epoch: int = 0
    train_means: dict[str, Any] = field(default_factory=dict)
    eval_means: dict[str, Any] = field(default_factory=dict)
    evaluated_at: int | None = None  # the step of `eval_means`
    history: list[dict[str, Any]] = field(default_factory=list)
    # Set while the history ends with part of an epoch: what to put back if the run trains on.
    before_closing: dict[str, Any] | None = None
    # The events that open or close a `fit` or an epoch, and have had their effect since training last went on.
    fired: list[str] = field(default_factory=list)

    @property
    def progress(self) -> Progress:
        return Progress(self.steps_done, self.batch_idx)

    @property
    def has_begun(self) -> bool:
        return self.epoch > 0 or self.phase != Phase.NEW

    @property
    def has_training_left(self) -> bool:
        """In the current epoch."""
        return self.phase in (Phase.NEW, Phase.TRAINING)

    @property
    def is_recorded(self) -> bool:
        """Whether the history covers all steps so far, so that the run may end here."""
        return self.phase == Phase.NEW or self.before_closing is not None

    def enter_epoch(self) -> None:
        """Start the epoch's training, or go on with it."""
        self.fired = []
        if self.phase == Phase.NEW:
            self.steps_before_epoch = self.steps_done
            self.phase = Phase.TRAINING
        self.batch_idx = self.steps_done - self.steps_before_epoch  # a checkpoint from `after_step` is one behind

    def enter_step(self, start: Progress, step: int) -> None:
        """Stand before this step of the update that began at `start`. An update that is redone goes back."""
        self.steps_done = start.steps_done + step
        self.batch_idx = start.batch_idx + step

    def count_step(self) -> None:
        self.steps_done += 1

    def leave_step(self) -> None:
        self.batch_idx += 1

    def count_update(
        self, samples: int, tokens: int, applied: bool, skipped: bool = False, split: bool = False
    ) -> None:
        self.samples_seen += samples
        self.tokens_seen += tokens
        self.updates_done += applied
        self.skipped_in_epoch += skipped
        self.split_in_epoch += split

    def count_evaluation(self, target_value: float | None) -> None:
        self.evaluations_done += 1
        self.target_value = target_value

    def next_epoch(self) -> None:
        self.epoch += 1
        self.phase = Phase.NEW
        self.fired = []
        self.batch_idx = self.skipped_in_epoch = self.split_in_epoch = 0
        self.train_means = {}
        self.eval_means = {}
        self.evaluated_at = None

    @contextlib.contextmanager
    def as_at_epoch_start(self) -> Iterator[None]:
        """Show the step count that the epoch began with."""
        steps_done = self.steps_done
        self.steps_done = self.steps_before_epoch
        try:
            yield
        finally:
            self.steps_done = steps_done

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in STORED_KEYS} | {"phase": str(self.phase)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.fired = []
        for key in STORED_KEYS:
            if key == "history":
                self.history[:] = copy.deepcopy(state[key])  # the same list stays: the model holds it too
            elif key in state:
                setattr(self, key, copy.deepcopy(state[key]))


@dataclass(slots=True)
class StepContext:
    """What hooks and overrides read from the trainer during a step. It is never saved."""

    batch: Any = None
    result: dict[str, Any] = field(default_factory=dict)
    optimizer_idx: int = 0
    training: bool = True
    is_padding: bool = False  # the batch is borrowed, and counts for nothing
    is_predicting: bool = False
    has_read_optimizer_idx: bool = False  # the step has, so its loss may be meant for that optimizer alone
    update: "Update | None" = None  # in progress

    def become(self, earlier: "StepContext") -> None:
        for each in fields(self):
            setattr(self, each.name, getattr(earlier, each.name))

    def release_batch(self) -> None:
        self.batch = None

    def release(self) -> None:
        """Let go of all of the step's tensors."""
        self.batch = None
        self.result = {}


def crossed(interval: int | None, steps_before: int, steps_done: int) -> bool:
    """Whether an update reached or passed a multiple of `interval`."""
    return interval is not None and steps_done // interval > steps_before // interval
