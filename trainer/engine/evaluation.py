"""Passes that change nothing: evaluating and predicting."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from trainer.config import TrainerConfig
from trainer.core import batches, rng
from trainer.core.state import StepContext
from trainer.core.weights import modes_kept, swapped_in, values_kept
from trainer.data.source import Source
from trainer.data.window import Window, checked_weight, next_window
from trainer.engine import results
from trainer.engine.oom import is_out_of_memory, release_memory
from trainer.engine.protocols import Overrides
from trainer.engine.unshared import UnsharedTensors
from trainer.hooks.dispatcher import Dispatcher
from trainer.optim.optimization import Optimization
from trainer.parallel.strategy import Feature, Strategy
from trainer.scoring.averages import Averages, Term
from trainer.scoring.metric_set import MetricSet

T = TypeVar("T")


class Evaluator:
    """Runs the model over data without training it. Training finds weights, modes and generators as it left them."""

    def __init__(
        self,
        config: TrainerConfig,
        modules: list[nn.Module],
        optimization: Optimization,
        strategy: Strategy,
        unshared: UnsharedTensors,
        metrics: MetricSet,
        overrides: Overrides,
        hooks: Dispatcher,
        context: StepContext,
    ) -> None:
        self._config = config
        self._modules = modules
        self._autocast = optimization.autocast
        self._device = optimization.device
        self._strategy = strategy
        self._processes = strategy.processes
        self._unshared = unshared
        self._metrics = metrics
        self._overrides = overrides
        self._hooks = hooks
        self._context = context
        self._piece_size: int | None = None
        self._depth = 0

    def with_whoever_is_here(self) -> contextlib.AbstractContextManager[None]:
        """Inside code that only the main process runs, a pass must not wait for the others."""
        if self._hooks.is_on_main_only:
            self._strategy.require(Feature.MAIN_PROCESS_PASS)
        return self._processes.alone(self._hooks.is_on_main_only)

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Eval mode, averaged weights and a fixed seed. Training finds everything as it left it."""
        context, processes = self._context, self._processes
        before = (context.batch, context.result, context.optimizer_idx, context.training)
        with contextlib.ExitStack() as stack:
            stack.enter_context(modes_kept(*self._modules))
            stack.enter_context(rng.isolated(self._config.training_seed + processes.rank, self._device))
            stack.enter_context(torch.no_grad())
            if not self._depth:
                stack.enter_context(swapped_in(self._modules[0], self._hooks.averaged_weights()))
            if processes.is_distributed:
                stack.enter_context(values_kept(self._unshared.tensors()))
                self._unshared.take_from_main()
            stack.callback(self._strategy.after_evaluation, self._modules[0])
            for module in self._modules:
                module.eval()
            context.training, context.optimizer_idx = False, 0
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
                context.batch, context.result, context.optimizer_idx, context.training = before

    def _rounds(self, source: Source, weigh: Callable[[Any], float], step: Callable[[Any], Any]) -> Iterator[Window]:
        """A batch per process at a time. With a sharded model, a process without one runs `step` on a borrowed one."""
        source.start(0)
        while window := next_window(source, 1, weigh, self._processes, self._strategy.splits_weights):
            source.commit()
            if self._strategy.splits_weights and not window.batches:
                with self._autocast():
                    step(self._overrides.prepare_input_batch(window.padding_batch))
            yield window

    def evaluate(self, source: Source, after_batch: Callable[[int, Averages], None]) -> dict[str, float]:
        """Call it inside `measuring`. It leaves this process's last batch and result in the context."""
        metrics, processes = self._metrics, self._processes
        averages = Averages()
        metrics.reset_objects()
        step = -1
        for step, window in enumerate(
            self._rounds(source, self._overrides.batch_weight, self._overrides.evaluation_step)
        ):
            inputs = [each for raw in window.batches for each in self._evaluate_batch(raw, window.weights[0], averages)]
            if metrics.has_objects:
                for part in processes.gather_on_main(batches.to_cpu(inputs) if processes.is_distributed else inputs):
                    for each in part:
                        metrics.update_objects(batches.to_device(each, self._device))
            after_batch(step, averages)
        if step < 0:
            raise ValueError(
                "The evaluation data is empty. A generator can be read only once: pass a list or a loader."
            )
        means = {**metrics.finish(averages.means(processes)), **processes.on_main(metrics.compute_objects)}
        metrics.reset_objects()
        return means

    def _evaluate_batch(self, raw: Any, weight: float, averages: Averages) -> list[dict[str, Any]]:
        context = self._context
        context.batch, context.result = raw, {}
        self._hooks.fire_in_evaluation("before_step")
        raw = context.batch  # a hook may have replaced it

        def measure(piece: Any) -> tuple[list[Term], dict[str, Any]]:
            share = weight if piece is raw else checked_weight(self._overrides.batch_weight(piece))
            context.batch = batch = self._overrides.prepare_input_batch(batches.own_copy(piece))
            with self._autocast():
                result = results.from_step(self._overrides.evaluation_step(batch), "evaluation_step")
            context.result = result
            if isinstance(result.get("loss"), torch.Tensor):
                result["loss"] = results.scalar_loss(result["loss"])
                self._hooks.fire_in_evaluation("after_loss")
            if not share or all(value is None for value in result.values()):
                return [], {}
            return self._metrics.terms(result, batch, share, True), self._metrics.object_inputs(result, batch)

        measured = self._in_pieces(raw, measure)
        for terms, _ in measured:
            averages.add(terms)
        self._hooks.fire_in_evaluation("after_step")
        return [inputs for _, inputs in measured]

    def _in_pieces(self, raw: Any, work: Callable[[Any], T]) -> list[T]:
        """Do the work on the batch, or on as many pieces of it as memory demands."""
        size = batches.size_of(raw) or 1
        while True:
            parts = -(-size // (self._piece_size or size))
            try:
                return [work(piece) for piece in ([raw] if parts == 1 else self._overrides.split_batch(raw, parts))]
            except Exception as error:
                if (
                    self._config.on_oom == "raise"
                    or self._strategy.splits_weights
                    or parts >= size
                    or not is_out_of_memory(error)
                ):
                    raise
            self._piece_size = -(-min(self._piece_size or size, size) // 2)
            self._context.release()
            release_memory()

    def predict(self, source: Source) -> Any:
        heads = []

        def forward(piece: Any) -> Any:
            batch = self._overrides.prepare_input_batch(batches.own_copy(piece))
            with self._autocast():
                outputs = self._overrides.forward(batch)
            if isinstance(outputs, list):  # of heads, each with a row per sample; or with an entry per sample
                size = batches.size_of(piece)
                heads.append(all(torch.is_tensor(each) and each.shape[:1] == (size,) for each in outputs))
                outputs = tuple(outputs) if heads[0] else outputs
            return batches.to_cpu(_per_sample(outputs))

        with self.measuring():
            rounds = self._rounds(source, lambda batch: 1, self._overrides.forward)
            own = [[out for raw in window.batches for out in self._in_pieces(raw, forward)] for window in rounds]
        outputs = [out for turn in zip(*self._processes.gather(own), strict=True) for part in turn for out in part]
        if not outputs:
            raise ValueError("The data to predict on is empty.")
        return batches.concatenate(outputs)


def _per_sample(outputs: Any) -> Any:
    """Without the entries of a mapping that are not about samples, such as a loss or an attention cache."""
    if not isinstance(outputs, Mapping):
        return outputs
    kinds = (torch.Tensor, np.ndarray, list, tuple, Mapping)
    return {
        key: value for key, value in outputs.items() if isinstance(value, kinds) and getattr(value, "ndim", None) != 0
    }
