"""Passes over data that change nothing."""

import contextlib
import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from trainer.config import TrainerConfig
from trainer.core import batches, pulse, rng, samples, transfer
from trainer.core.buffers import BufferSnapshot
from trainer.core.modes import modes_kept
from trainer.core.state import StepContext
from trainer.core.weights import swapped_in, values_kept
from trainer.data.content import length_of
from trainer.data.counter import UncuttableError
from trainer.data.source import FirstBatches, Source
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


class _Tally(NamedTuple):
    """Where the results of some or all evaluation sets add up."""

    metrics: MetricSet
    averages: Averages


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

    def with_whoever_is_here(self, call: str) -> contextlib.AbstractContextManager[None]:
        """Inside code that only the main process runs, a pass must not wait for the others. Elsewhere it does."""
        if self._hooks.is_on_main_only:
            self._strategy.require(Feature.MAIN_PROCESS_PASS)
        else:
            self._processes.meet(call)
        return self._processes.alone(self._hooks.is_on_main_only)

    @contextlib.contextmanager
    def measuring(self, averaged: bool = True, seeded: bool = True) -> Iterator[None]:
        """Eval mode, averaged weights and a fixed seed. Training finds everything as it left it."""
        context, processes = self._context, self._processes
        before = copy.copy(context)
        with contextlib.ExitStack() as stack:
            if seeded:
                stack.enter_context(rng.isolated(self._config.training_seed + processes.rank, self._device))
            stack.enter_context(torch.no_grad())
            if averaged and not self._depth:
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

    def windows(self, source: Source, weighted: bool = True, most: int | None = None) -> Iterator[Window]:
        """A batch per process at a time. A process without one must run the padding batch."""
        source.start(0)
        feed = source if most is None else FirstBatches(source, most, self._processes)
        while window := self._weigher.next_window(feed, 1, self._processes, weighted=weighted):
            feed.commit()
            pulse.beat()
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

    def evaluate(
        self, sources: dict[str, Source], most: int | None, averages: Averages, after_batch: Callable[[int], None]
    ) -> dict[str, float]:
        """Call it inside `measuring`. It leaves this process's last batch and result in the context.

        Each named set has means of its own, such as `news/loss`. The plain ones cover all sets.
        """
        self._metrics.reset_objects()
        steps, whole = itertools.count(), _Tally(self._metrics, averages)
        part = None if "" in sources else self._metrics.twin()
        of_sets: dict[str, float] = {}
        for name, source in sources.items():
            tallies = [whole] if part is None else [whole, _Tally(part, Averages())]
            if name:  # so that a set's result does not depend on the others
                rng.seed_all(self._config.training_seed + self._processes.rank, self._device)
            is_empty = True
            for window in self.windows(source, most=most):
                is_empty = False
                self._evaluate_window(window, tallies)
                after_batch(next(steps))
            if is_empty:
                raise ValueError(
                    f"The evaluation {f'set {name!r}' if name else 'data'} is empty. A generator can be read only "
                    "once: pass a list or a loader."
                )
            if name:
                of_sets |= {f"{name}/{key}": value for key, value in self._means(tallies[1]).items()}
        return self._means(whole) | of_sets

    def expected_steps(self, sources: Iterable[Source], most: int | None) -> int | None:
        """For a bar. It sends no message, and takes it that the processes share the data."""
        counts = [min(length_of(each.loader) or math.inf, most or math.inf) for each in sources]
        return None if math.inf in counts else sum(math.ceil(each / self._processes.world_size) for each in counts)

    def _means(self, tally: _Tally) -> dict[str, float]:
        metrics, processes = tally.metrics, self._processes
        means = {**metrics.finish(tally.averages.means(processes)), **processes.on_main(metrics.compute_objects)}
        metrics.reset_objects()
        return means

    def agreed(self, means: dict[str, Any]) -> dict[str, Any]:
        """With the main process's numbers: a hook may have added one there alone."""
        own = {name: value for name, value in means.items() if isinstance(value, int | float)}
        return means | self._processes.broadcast(own)

    def _evaluate_window(self, window: Window, tallies: list[_Tally]) -> None:
        processes = self._processes
        if window.batches:
            inputs = self._evaluate_batch(window.batches[0], window.hints[0], window.weights[0], tallies)
        else:
            with self.padding():
                inputs = self._evaluate_batch(window.padding_batch, None, 0.0, tallies)
        if self._metrics.has_objects:
            gathered = processes.gather_on_main(batches.to_cpu(inputs) if processes.is_distributed else inputs)
            for each, tally in itertools.product(itertools.chain.from_iterable(gathered), tallies):
                tally.metrics.update_objects(transfer.to_device(each, self._device))

    def _evaluate_batch(self, raw: Any, hint: int | None, weight: float, tallies: list[_Tally]) -> list[dict[str, Any]]:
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
        for (terms, _), tally in itertools.product(measured, tallies):
            tally.averages.add(terms)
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
