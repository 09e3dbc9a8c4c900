"""The loss of the weights as they are, on a training batch, without a trace."""

import copy
import math

import torch

from trainer.data.window import Window
from trainer.engine import results
from trainer.engine.evaluation import Evaluator
from trainer.engine.protocols import Overrides
from trainer.hooks.dispatcher import Dispatcher
from trainer.optim.optimization import Optimization
from trainer.parallel.processes import Processes


class HeldLoss:
    """In eval mode, unseen by hooks, on each process's first batch of a window. All get the same number."""

    def __init__(
        self,
        evaluator: Evaluator,
        overrides: Overrides,
        optimization: Optimization,
        hooks: Dispatcher,
        processes: Processes,
        is_manual: bool,
    ) -> None:
        self._evaluator = evaluator
        self._overrides = overrides
        self._optimization = optimization
        self._hooks = hooks
        self._processes = processes
        self._is_manual = is_manual

    def __call__(self, window: Window) -> float:
        overrides = self._overrides
        raw, weight = (window.batches[0], window.weights[0]) if window.batches else (window.padding_batch, 0.0)
        step = overrides.evaluation_step if self._is_manual else overrides.training_step  # which then skips backward
        with self._evaluator.measuring(averaged=False), self._hooks.muted(), self._optimization.autocast():
            result = results.from_step(step(overrides.prepare_input_batch(copy.deepcopy(raw))), "training_step")
        loss = result.get("loss")
        own = float(torch.as_tensor(loss)) * weight if weight and loss is not None else 0.0
        total, count = self._processes.sum([own, weight])
        return total / count if count else math.nan
