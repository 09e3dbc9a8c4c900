"""The loss and gradient of any batches, through the run's own step, with no effect on the run."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from trainer.core import rng
from trainer.core.isolation import Undo, comparable_kernels, isolated
from trainer.core.weights import local_part
from trainer.data.batch import Batch
from trainer.data.source import NO_DATA
from trainer.hooks.dispatcher import Listener
from trainer.parts import Parts
from trainer.tuning.trial import open_trial


class Measured(NamedTuple):
    """With sharding, the gradients are this process's part."""

    loss: float  # the sum, if the optimizers have one each
    gradients: list[list[torch.Tensor]]  # by optimizer, all at the same weights
    has_drawn: bool  # from a random generator


class _GradientIsComplete(BaseException):
    """Ends an update before its optimizer steps."""


class GradientMeter:
    """It works in eval mode, where a sample's gradient does not depend on its batch or on dropout."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._modules = parts.modules
        self._context = parts.run.step
        self._processes = parts.run.processes
        self._replicas = parts.strategy.replicas
        self.is_joint = parts.strategy.splits_weights

    def in_common(self, own: list[Any]) -> list[Any]:
        """What this process is to measure. The processes of a sharded model must all run the same batches."""
        return [each for part in self._processes.gather(own) for each in part] if self.is_joint else own

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with (
            open_trial(self._parts, may_join=True) as self._trial,
            isolated(Undo.MODES, self._modules),
            comparable_kernels(),
        ):
            for module in self._modules:
                module.eval()
            yield

    def cut(self, batch: Batch, largest: int) -> list[Batch]:
        return self._trial.engine.cutter.cut(batch, largest)

    def measure(self, batches: list[Batch]) -> Measured:
        """As one update over these batches."""
        engine, optimization = self._trial.engine, self._trial.engine.optimization
        window = engine.windows.window_of(copy.deepcopy(batches), NO_DATA)
        window.total_weight *= self._processes.world_size if self.is_joint else 1
        losses: list[float] = []
        gradients: dict[int, list[torch.Tensor]] = {}
        before, drawn = rng.RngSnapshot(optimization.device), set()

        def take(index: int) -> None:
            drawn.update(rng.RngSnapshot(optimization.device).moved_since(before))
            gradients.setdefault(index, [_gradient_of(each) for each in optimization.parameters(index)])

        def take_in_place_of_stepping(trainer: object) -> None:
            take(index := self._context.optimizer_idx)
            if len(gradients) == optimization.count:
                raise _GradientIsComplete
            for each in optimization.parameters(index):
                each.grad = None  # so that it stays as it is

        listeners = {
            "after_loss": Listener(lambda _: losses.append(float(self._context.result["loss"].detach())), "meter"),
            "before_update": Listener(take_in_place_of_stepping, "meter"),
        }
        optimization.zero_all()
        with engine.hooks.listening(listeners), contextlib.suppress(_GradientIsComplete):
            start = engine.run.state.progress
            self._trial.update(window)
            engine.run.state.enter_step(start, 0)
            for index in range(optimization.count):  # any that has not stepped, as in a model's own accumulation
                take(index)
        optimization.update_scale(keep=True)
        optimization.zero_all()
        in_order = [gradients[index] for index in range(optimization.count)]
        return Measured(sum(losses) if losses else math.nan, in_order, bool(drawn))

    def norm(self, tensors: list[torch.Tensor]) -> float:
        squares = sum(float(torch.linalg.vector_norm(each.abs(), dtype=torch.float64).square()) for each in tensors)
        return math.sqrt(self._processes.sum([squares])[0] / self._replicas if self.is_joint else squares)


def _gradient_of(parameter: torch.Tensor) -> torch.Tensor:
    own = torch.zeros(()) if parameter.grad is None else local_part(parameter.grad).to_dense()
    return own.detach().to("cpu", copy=True)
