"""Passes over data that change nothing."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from trainer.config import TrainerConfig
from trainer.core import batches, rng, samples, transfer
from trainer.core.buffers import BufferSnapshot
from trainer.core.modes import modes_kept
from trainer.core.state import StepContext
from trainer.core.weights import swapped_in, values_kept
from trainer.data.counter import UncuttableError
from trainer.data.source import Source
from trainer.data.window import Weigher, Window
from trainer.engine import results
from trainer.engine.oom import OomPolicy, is_out_of_memory, release_memory
from trainer.engine.protocols import Overrides
from trainer.engine.unshared import UnsharedTensors
from trainer.hooks.dispatcher import Dispatcher
from trainer.hooks.evaluation_weights import EvaluationWeights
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
        weigher: Weigher,
        weights: EvaluationWeights,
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
        self._weigher = weigher
        self._weights = weights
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
        before = copy.copy(context)
        with contextlib.ExitStack() as stack:
            stack.enter_context(rng.isolated(self._config.training_seed + processes.rank, self._device))
            stack.enter_context(torch.no_grad())
            if not self._depth:
                stack.enter_context(swapped_in(self._modules[0], self._weights.overrides()))
            if processes.is_distributed:
                stack.enter_context(values_kept(self._unshared.tensors()))
                self._unshared.take_from_main()
            stack.callback(self._strategy.after_evaluation, self._modules[0])
            stack.enter_context(modes_kept(*self._modules))  # last, since `eval()` may change the weights
            for module in self._modules:
                module.eval()
            context.training = context.is_padding = context.is_predicting = False
            context.optimizer_idx = 0
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
                for field in dataclasses.fields(context):
                    setattr(context, field.name, getattr(before, field.name))

    def windows(self, source: Source, weighted: bool = True) -> Iterator[Window]:
        """A batch per process at a time. A process without one must run the padding batch."""
        source.start(0)
        while window := self._weigher.next_window(source, 1, self._processes, weighted=weighted):
            source.commit()
            if window.steps:
                yield window

    @contextlib.contextmanager
    def padding(self) -> Iterator[None]:
        """Around a step on a borrowed batch, which must leave no trace."""
        context, buffers = self._context, BufferSnapshot(self._modules)
        batch, result = context.batch, context.result
        buffers.take()
        context.is_padding = True
        with rng.isolated(device=self._device):
            yield
        buffers.restore()
        context.is_padding = False
        context.batch, context.result = batch, result

    def evaluate(self, source: Source, averages: Averages, after_batch: Callable[[int], None]) -> dict[str, float]:
        """Call it inside `measuring`. It leaves this process's last batch and result in the context."""
        metrics, processes = self._metrics, self._processes
        metrics.reset_objects()
        step = -1
        for step, window in enumerate(self.windows(source)):
            if window.batches:
                inputs = self._evaluate_batch(window.batches[0], window.hints[0], window.weights[0], averages)
            else:
                with self.padding():
                    inputs = self._evaluate_batch(window.padding_batch, None, 0.0, averages)
            if metrics.has_objects:
                for part in processes.gather_on_main(batches.to_cpu(inputs) if processes.is_distributed else inputs):
                    for each in part:
                        metrics.update_objects(transfer.to_device(each, self._device))
            after_batch(step)
        if step < 0:
            raise ValueError(
                "The evaluation data is empty. A generator can be read only once: pass a list or a loader."
            )
        means = {**metrics.finish(averages.means(processes)), **processes.on_main(metrics.compute_objects)}
        metrics.reset_objects()
        return means

    def _evaluate_batch(self, raw: Any, hint: int | None, weight: float, averages: Averages) -> list[dict[str, Any]]:
        context = self._context
        context.batch, context.result = raw, {}
        self._hooks.fire_in_evaluation("before_step")
        raw = context.batch  # a hook may have replaced it
        if self._hooks.may_edit_batches and not context.is_padding:
            weight = self._weigher.weigh_again(raw, hint, weight)

        def measure(piece: Any, own_hint: int | None) -> tuple[list[Term], dict[str, Any]]:
            share = weight if piece is raw or context.is_padding else self._weigher.weigh(piece, own_hint)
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

        measured = self.in_pieces(raw, hint, measure)
        for terms, _ in measured:
            averages.add(terms)
        self._hooks.fire_in_evaluation("after_step")
        return [inputs for _, inputs in measured]

    def in_pieces(self, raw: Any, hint: int | None, work: Callable[[Any, int | None], T]) -> list[T]:
        """Do the work on the batch, or on as many pieces of it as memory demands."""
        size = samples.count(raw, hint).samples
        while True:
            largest = min(self._piece_size or size, size) or 1
            try:
                return [work(*piece) for piece in self._weigher.split(raw, hint, largest)]
            except UncuttableError as error:
                self._piece_size = None
                raise OomPolicy.refusal_to_cut(error) from error
            except Exception as error:
                may_split = self._config.on_oom != "raise" and not self._strategy.splits_weights and largest > 1
                if not (may_split and is_out_of_memory(error)):
                    raise
            self._piece_size = -(-largest // 2)
            self._context.release()
            release_memory()
