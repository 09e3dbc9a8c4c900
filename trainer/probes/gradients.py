"""The loss and gradient of any batches, through the run's own step, with no effect on the run."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from trainer.core import rng
from trainer.core.modes import modes_kept
from trainer.core.state import StepContext
from trainer.core.weights import local_part
from trainer.hooks.dispatcher import Listener
from trainer.parallel.strategy import Strategy
from trainer.tuning.trial import Trial

Batch = tuple[Any, int | None]  # with the number of samples that the loader put in


class Measured(NamedTuple):
    """The gradient is the first optimizer's. With sharding, it is this process's part."""

    loss: float
    gradient: list[torch.Tensor]
    has_drawn: bool  # from a random generator


class _GradientIsComplete(BaseException):
    """Ends an update before its optimizer steps."""


class GradientMeter:
    """It works in eval mode, where a sample's gradient does not depend on its batch or on dropout."""

    def __init__(
        self,
        open_trial: Callable[[], contextlib.AbstractContextManager[Trial]],
        modules: list[nn.Module],
        strategy: Strategy,
        context: StepContext,
    ) -> None:
        self._open_trial = open_trial
        self._modules = modules
        self._context = context
        self.is_joint = strategy.splits_weights
        self._replicas = strategy.replicas
        self._processes = strategy.processes

    def in_common(self, own: list[Any]) -> list[Any]:
        """What this process is to measure. The processes of a sharded model must all run the same batches."""
        return [each for part in self._processes.gather(own) for each in part] if self.is_joint else own

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with self._open_trial() as self._trial, modes_kept(*self._modules):
            for module in self._modules:
                module.eval()
            yield

    def cut(self, batch: Batch, largest: int) -> list[Batch]:
        return self._trial.weigher.split(*batch, largest)

    def measure(self, batches: list[Batch]) -> Measured:
        """As one update over these batches."""
        trial, optimization = self._trial, self._trial.optimization
        window = trial.weigher.window_of([(copy.deepcopy(batch), 1, hint) for batch, hint in batches], None)
        window.total_weight *= self._processes.world_size if self.is_joint else 1
        losses: list[float] = []
        gradient: list[torch.Tensor] = []
        before, drawn = rng.RngSnapshot(optimization.device), set()

        def take_gradient(trainer: object = None) -> None:
            drawn.update(rng.RngSnapshot(optimization.device).moved_since(before))
            for each in optimization.parameters(0):
                own = torch.zeros(()) if each.grad is None else local_part(each.grad).to_dense()
                gradient.append(own.detach().to("cpu", copy=True))
            raise _GradientIsComplete

        listeners = {
            "after_loss": Listener(lambda _: losses.append(float(self._context.result["loss"].detach())), "meter"),
            "before_update": Listener(take_gradient, "meter"),
        }
        optimization.zero_all()
        with trial.hooks.listening(listeners), contextlib.suppress(_GradientIsComplete):
            start = trial.state.progress
            trial.updater.run(window)
            trial.state.enter_step(start, 0)
            take_gradient()  # no optimizer has stepped, as in the middle of a model's own accumulation
        optimization.update_scale(keep=True)
        optimization.zero_all()
        return Measured(losses[0] if losses else math.nan, gradient, bool(drawn))

    def norm(self, tensors: list[torch.Tensor]) -> float:
        squares = sum(float(torch.linalg.vector_norm(each.abs(), dtype=torch.float64).square()) for each in tensors)
        return math.sqrt(self._processes.sum([squares])[0] / self._replicas if self.is_joint else squares)
