"""The parts of one trainer, by name."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from trainer.checkpoints.provenance import Provenance
from trainer.context import RunContext
from trainer.core.events import EventLog
from trainer.core.model_record import TrainingState, record_of
from trainer.core.modes import TrainingModes
from trainer.core.one_or_many import OneOrMany
from trainer.core.rng import GlobalGenerators
from trainer.core.state import RunState
from trainer.core.table import StateTable
from trainer.data.counter import SampleCounter
from trainer.engine.adapter import ModelAdapter
from trainer.engine.compiled import Compiler
from trainer.engine.engine import Engine
from trainer.engine.evaluation import Evaluator
from trainer.engine.inputs import ModelInputs
from trainer.engine.labels import Labels
from trainer.engine.losses import Losses
from trainer.engine.rank_local import RankLocalTensors
from trainer.engine.readers import Readers
from trainer.engine.skipping import Skipper
from trainer.engine.steps import Step
from trainer.hooks.dispatcher import Dispatcher
from trainer.hooks.evaluation_weights import EvaluationWeights
from trainer.hooks.loop import LoopHook
from trainer.huggingface.packing import Packing
from trainer.monitors.incidents import Incidents
from trainer.optim.modes import OptimizerModes
from trainer.optim.optimization import Optimization
from trainer.optim.optimizer_state import OptimizerState
from trainer.parallel.strategy import Strategy
from trainer.run.checkpointer import Checkpointer
from trainer.run.commands import Commands
from trainer.run.control import Control
from trainer.run.datasets import Datasets
from trainer.run.durations import Durations
from trainer.run.epochs import Epochs
from trainer.run.evaluations import EvaluationRunner
from trainer.run.feeder import Feeder
from trainer.run.finished import FinishedRun
from trainer.run.given_rate import SentRate
from trainer.run.held_modules import HeldModules
from trainer.run.late_read import LateRead
from trainer.run.launch import Launch
from trainer.run.length import RunLength
from trainer.run.model_state import CriterionWeights, OutsideParameters, TrainableFlags, Weights
from trainer.run.reporter import Reporter
from trainer.run.rewind import Rewinder
from trainer.run.scores import Scores
from trainer.run.session import Session
from trainer.run.start_events import StartEvents
from trainer.run.stateful import GivenState
from trainer.scoring.metric_set import MetricSet
from trainer.scoring.target import Target
from trainer.tasks import Task


class Parts:
    """A record, which the functions of `build` fill in from the top down.

    Only the trainer holds it, and no part refers back to one that holds it. So all are freed with the trainer.
    """

    launch: Launch
    run: RunContext
    generators: GlobalGenerators
    hooks: Dispatcher

    # The job: what is trained, on what, and how
    model: nn.Module
    adapter: ModelAdapter
    datasets: Datasets
    durations: Durations
    length: RunLength
    criteria: OneOrMany
    modules: list[nn.Module]  # the model, and those criteria that are modules
    given_state: GivenState
    strategy: Strategy
    compiler: Compiler
    task: Task | None
    optimizers: OneOrMany
    has_given_optimizer: bool  # as an argument
    has_named_optimizer: bool  # the trainer has built it
    labels: Labels
    metrics: MetricSet
    target: Target
    optimization: Optimization
    model_call: nn.Module  # the model, or the compiled wrapper that it was given in
    inputs: ModelInputs
    losses: Losses
    entries_for_loss: Callable[[Any], dict[str, Any]] | None  # of a batch, if anyone reads them
    packing: Packing
    readers: Readers
    skipper: Skipper
    counter: SampleCounter
    own_methods: dict[str, list[Callable[..., Any]]]  # the model's and the task's `batch_weight` and the like
    step: Step

    # The run: its updates, its files and its loop
    events: EventLog
    incidents: Incidents
    engine: Engine
    reporter: Reporter
    optimizer_state: OptimizerState
    optimizer_modes: OptimizerModes
    modes: TrainingModes
    model_weights: Weights
    criterion_weights: CriterionWeights
    evaluation_weights: EvaluationWeights
    held_modules: HeldModules
    outside_parameters: OutsideParameters
    rank_local: RankLocalTensors
    trainable_flags: TrainableFlags
    provenance: Provenance
    table: StateTable
    checkpointer: Checkpointer
    sent_rate: SentRate
    commands: Commands
    control: Control
    finished: FinishedRun
    evaluator: Evaluator
    evaluations: EvaluationRunner
    scores: Scores
    start_events: StartEvents
    epochs: Epochs
    late_read: LateRead
    feeder: Feeder
    rewinder: Rewinder
    session: Session
    loop_hooks: list[LoopHook]  # kept alive here: the dispatcher holds them weakly
    training_state: TrainingState | None = None  # what a `TrainerModel` has been given for its `save`

    def __init__(self) -> None:
        self._process_id = os.getpid()
        self.columns: set[str] = set()  # of tokenized rows, that the default collator keeps. Empty stands for all.

    def settled_state(self) -> RunState:
        """For user code. A dataset may ask for the counters while the last update's verdict is still unread."""
        if "late_read" in vars(self):
            self.late_read.settle()
        return self.run.state

    def __del__(self) -> None:
        """End the run's threads, and leave a `TrainerModel` what its `save` needs."""
        if sys.is_finalizing() or os.getpid() != self._process_id or "session" not in vars(self):
            return
        self.session.abandon()
        record = record_of(self.model)
        if record is not None and self.training_state and record.training_state is self.training_state:
            record.training_state = None
            with contextlib.suppress(Exception):  # the weights alone can still be saved
                record.training_state = self.checkpointer.single_file(self.control.is_in_step)
