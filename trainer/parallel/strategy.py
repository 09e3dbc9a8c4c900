"""How a model is spread over the processes. The rest of the trainer asks a `Strategy`, and knows no DDP or FSDP."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from trainer.core.weights import has_sparse_gradients
from trainer.parallel.blocks import blocks_of
from trainer.parallel.drift import DriftCheck
from trainer.parallel.meta import MetaModel
from trainer.parallel.processes import Processes
from trainer.parallel.reducers import AfterBackward, DuringBackward, Reducer

T = TypeVar("T")


class Feature(enum.Enum):
    """What a job may use, and a strategy may be unable to serve."""

    BUILT_OPTIMIZER = enum.auto()  # made by the script, before the trainer
    MANUAL_UPDATE = enum.auto()
    SEVERAL_OPTIMIZERS = enum.auto()
    TRAINED_CRITERION = enum.auto()
    TRIAL_UPDATES = enum.auto()
    SINGLE_FILE = enum.auto()  # `TrainerModel.save`
    MAIN_PROCESS_PASS = enum.auto()  # running the model on the main process alone
    STEP_WITHOUT_LOSS = enum.auto()


class Strategy:
    """One process with the whole model. A subclass changes only what it has to."""

    splits_weights = False  # if true, every process takes part in each pass, save and export
    compiles_blocks = False  # and not the whole step
    replicas = 1  # of each shard
    mesh: Any = None  # over which a checkpoint's shards are spread as they are read
    lasting_drift: str | None = None  # why the run must stop, once the processes have drifted apart twice

    def __init__(self, processes: Processes) -> None:
        self.processes = processes

    def require(self, feature: Feature) -> None:
        """Raise if the feature cannot be served."""

    def prepare(self, model: nn.Module, meta: MetaModel | None) -> None:
        """Called before the model has an optimizer. It is on its device, but for what `meta` is still to fill."""
        if meta is not None:
            for block in blocks_of(model):
                meta.fill(block)
            meta.fill_rest(self.processes, 0)

    def around_step(self, model: nn.Module, step: Callable[[Any], T]) -> Callable[[Any], T]:
        """Wrap a step that uses the model's weights without calling the model."""
        return step

    def after_evaluation(self, model: nn.Module) -> None:
        """Undo what forward passes without a backward pass leave behind."""

    def check_replicas(self, model: nn.Module, optimizers: Sequence[Any], step: int) -> None:
        """Before each save: where the processes' weights should be the same and are not, make them so."""

    def reducer(self, model: nn.Module, parameters: Callable[[], list[Tensor]], single_backward: bool) -> Reducer:
        """`single_backward` says that one backward pass per batch gives all gradients."""
        return Reducer()


class Replicated(Strategy):
    """Each process has the whole model, and gradients are averaged: by DDP where it can, else after the fact."""

    def __init__(self, processes: Processes) -> None:
        super().__init__(processes)
        self._drift = DriftCheck(processes)

    def check_replicas(self, model: nn.Module, optimizers: Sequence[Any], step: int) -> None:
        self.lasting_drift = self._drift.run(model, optimizers, step) or self.lasting_drift

    def reducer(self, model: nn.Module, parameters: Callable[[], list[Tensor]], single_backward: bool) -> Reducer:
        all_parameters = all(isinstance(each, nn.Parameter) for each in parameters())
        on_one_device = len({each.device for each in parameters()}) == 1
        if single_backward and all_parameters and on_one_device and not has_sparse_gradients(model):
            return DuringBackward(parameters)
        return AfterBackward(self.processes)
