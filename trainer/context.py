"""What all parts of a trainer read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from trainer.config import TrainerArgs, TrainerConfig
from trainer.core.activity import ActivityClock
from trainer.core.notices import Notices
from trainer.core.state import RunState, StepContext
from trainer.parallel.processes import Processes

if TYPE_CHECKING:
    from trainer.base import BaseTrainer

# The override points of a step. The parts are built to suit those that a subclass has.
STEP_METHODS = (
    *("prepare_input_batch", "training_step", "forward", "compute_loss", "backward", "optimization_step"),
    *("evaluation_step", "batch_weight", "split_batch", "count_tokens"),
)


@dataclass(frozen=True, slots=True)
class RunContext:
    """The settings, counters and machine of one trainer. It refers to no part."""

    # A weak reference. No part holds the trainer, so dropping it frees the model at once.
    trainer: "Callable[[], BaseTrainer]"
    overridden: frozenset[str]  # the override points of which a subclass has its own version
    args: TrainerArgs
    config: TrainerConfig
    processes: Processes
    device: torch.device
    has_old_maths: bool  # the run was begun by an earlier release or by another trainer
    state: RunState
    step: StepContext = field(default_factory=StepContext)
    clock: ActivityClock = field(default_factory=ActivityClock)
    notices: Notices = field(default_factory=Notices)
