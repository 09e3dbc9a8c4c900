"""Passes over data that change nothing."""

import contextlib
import copy
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from trainer.core import batches, liveness, rng, transfer
from trainer.core.isolation import Undo, isolated
from trainer.core.modes import modes_kept
from trainer.core.weights import swapped_in, values_kept
from trainer.data.batch import Basis, Batch
from trainer.data.content import length_of
from trainer.data.counter import UncuttableError
from trainer.data.source import FirstBatches, Source
from trainer.data.window import Window
from trainer.engine import results
from trainer.engine.crossing import goes_across_samples
from trainer.engine.cutting import CannotCutError, is_out_of_memory, refusal_to_cut, release_memory
from trainer.engine.engine import Engine
from trainer.engine.rank_local import RankLocalTensors
from trainer.hooks.evaluation_weights import EvaluationWeights
from trainer.parallel.strategy import Feature
from trainer.scoring.averages import Averages, Term
from trainer.scoring.metric_set import MetricSet
from trainer.tasks import Mean
from trainer.weighing.reader import AS_WEIGHED, Noted, reweighed
from trainer.weighing.trace import Trace

T = TypeVar("T")
_LOSS = re.compile(r"loss(_\d+)?")  # also that of one of several optimizers


class _Tally(NamedTuple):
    """Where the results of some or all evaluation sets add up."""

    metrics: MetricSet
    averages: Averages


class Evaluator:
    """Runs the model over data without training it. Training finds weights, modes and generators as it left them."""

    def __init__(self, engine: Engine, rank_local: RankLocalTensors, weights: EvaluationWeights) -> None:
        self._engine = engine
        self._trainer = engine.run.trainer
        self._config = engine.run.config
        self._device = engine.run.device
        self._processes = engine.run.processes
        self._context = engine.run.step
        self._modules = engine.modules
        self._strategy = engine.strategy
        self._metrics = engine.metrics
        self._hooks = engine.hooks
        self._rank_local = rank_local
        self._weights = weights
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
            stack.enter_context(self.averaged_weights(averaged))
            if processes.is_distributed:
                stack.enter_context(values_kept(self._rank_local.tensors()))
                self._rank_local.take_from_main()
            stack.callback(self._strategy.after_evaluation, self._modules[0])
            stack.enter_context(modes_kept(*self._modules))  # last, since `eval()` may change the weights
            for module in self._modules:
                module.eval()
            context.training = context.is_padding = context.is_predicting = False
            context.optimizer_idx = 0
            try:
                yield
            finally:
                context.become(before)

    @contextlib.contextmanager
    def averaged_weights(self, is_wanted: bool = True) -> Iterator[None]:
        """The outermost block decides."""
        with swapped_in(self._modules[0], self._weights.overrides() if is_wanted and not self._depth else None):
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1

    def windows(self, source: Source, weighted: bool = True, most: int | None = None) -> Iterator[Window]:
        """A batch per process at a time. A process without one must run the padding batch."""
        source.start(0)
        feed = source if most is None else FirstBatches(source, most)
        while window := self._engine.windows.next_window(feed, 1, weighted=weighted):
            feed.commit()
            liveness.beat()
            if window.steps:
                yield window

    @contextlib.contextmanager
    def padding(self) -> Iterator[None]:
        """Around a step on a borrowed batch, which must leave no trace."""
        context = self._context
        batch, result = context.batch, context.result
        context.is_padding = True
        with isolated(Undo.RNG | Undo.BUFFERS, self._modules, self._device):
            yield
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
                step = next(steps)
                try:
                    self._evaluate_window(window, tallies)
                except Exception as error:
                    error.add_note(
                        f"It was raised in step {step} of an evaluation{f', on the set {name!r}' * bool(name)}."
                    )
                    raise
                after_batch(step)
            if is_empty:
                raise ValueError(
                    f"The evaluation {f'set {name!r}' if name else 'data'} is empty. A generator can be read only "
                    "once: pass a list or a loader."
                )
            if name:
                of_sets |= {f"{name}/{key}": value for key, value in self._means(tallies[1]).items()}
        return self._means(whole) | of_sets

    def training_loss(self, window: Window) -> float:
        """The loss of the present weights on each process's first batch: in eval mode, and unseen by hooks."""
        step, batch = self._engine.try_step, next(iter(window))
        with self.measuring(averaged=False), self._hooks.muted(), self._engine.optimization.autocast():
            prepared = self._engine.prepare(copy.deepcopy(batch), step)
            with self._engine.packing.without_cache():
                result = results.from_step(step(prepared), "training_step")
        loss = result.get("loss")
        loss = loss.value if isinstance(loss, Mean) else loss
        own = float(torch.as_tensor(loss)) * batch.weight if batch.weight and loss is not None else 0.0
        total, count = self._processes.sum([own, batch.weight])
        return total / count if count else math.nan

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
            inputs = self._evaluate_batch(window.batches[0], tallies)
        else:
            with self.padding():
                inputs = self._evaluate_batch(window.padding(), tallies)
        if self._metrics.has_objects:
            gathered = processes.gather_on_main(batches.to_cpu(inputs) if processes.is_distributed else inputs)
            for each, tally in itertools.product(itertools.chain.from_iterable(gathered), tallies):
                tally.metrics.update_objects(transfer.to_device(each, self._device))

    def _evaluate_batch(self, whole: Batch, tallies: list[_Tally]) -> list[dict[str, Any]]:
        context, windows, trainer = self._context, self._engine.windows, self._trainer()
        context.batch, context.result = whole.raw, {}
        marks = windows.marks_of(whole, whole.raw)
        self._hooks.fire_in_evaluation("before_step")
        if self._hooks.may_edit_batches:
            whole = windows.edited(whole, context.batch, marks)

        def measure(piece: Batch) -> tuple[list[Term], dict[str, Any]]:
            share = whole.weight if piece is whole or whole.is_padding else windows.weigh(piece)
            context.batch = batch = self._engine.prepare(piece, trainer.evaluation_step)
            result, noted = self._run_step(batch, piece)
            if not share or all(value is None for value in result.values()):
                return [], {}
            terms = self._metrics.terms(result, batch, share, True)
            return reweighed(terms, result, noted), self._metrics.object_inputs(result, batch)

        measured = self.in_pieces(whole, measure, has_loss=True)
        for (terms, _), tally in itertools.product(measured, tallies):
            tally.averages.add(terms)
        self._hooks.fire_in_evaluation("after_step")
        return [inputs for _, inputs in measured]

    def _run_step(self, prepared: Any, piece: Batch) -> tuple[dict[str, Any], Noted]:
        """The result, and what its scalars are means over. There is no graph to tell that, so the step is traced."""
        engine, reader = self._engine, self._engine.losses.reader
        is_counted = engine.step.evaluates_forward and engine.step.is_default and engine.losses.are_counted
        is_known = piece.basis is Basis.STATED or (is_counted and piece.basis is Basis.COUNTED)
        trace = Trace()
        is_traced = not (is_known or reader.goes_by_samples or engine.run.has_old_maths or engine.step.joint)
        with (
            engine.optimization.autocast(),
            engine.packing.without_cache(),
            trace if is_traced else contextlib.nullcontext(),
        ):
            self._context.result = result = results.from_step(
                self._trainer().evaluation_step(prepared), "evaluation_step"
            )
        noted: Noted = {}
        terms = AS_WEIGHED
        for name in [name for name in result if result[name] is not None and _LOSS.fullmatch(str(name))]:
            terms = AS_WEIGHED if engine.step.joint else reader.terms(result[name], piece, trace)
            if isinstance(result[name], torch.Tensor | Mean):
                result[name] = results.scalar_loss(result[name])
                if name == "loss":
                    self._hooks.fire_in_evaluation("after_loss")
            noted[id(result[name])] = (result[name], terms)
        reader.note_others(result, noted, piece, terms, trace)
        return result, noted

    def in_pieces(self, batch: Batch, work: Callable[[Batch], T], has_loss: bool = False) -> list[T]:
        """Do the work on the batch, or on as many pieces of it as memory demands."""
        size = batch.size()
        while True:
            largest = min(self._piece_size or size, size) or 1
            try:
                return [work(piece) for piece in self._engine.cutter.cut(batch, largest)]
            except UncuttableError as error:
                self._piece_size = None
                raise refusal_to_cut(error) from error
            except Exception as error:
                may_split = self._config.on_oom != "raise" and not self._strategy.splits_weights and largest > 1
                if not (may_split and is_out_of_memory(error)):
                    raise
            self._context.release()
            release_memory()
            if has_loss and self._piece_size is None and self._goes_across_samples(batch, -(-largest // 2)):
                raise CannotCutError(
                    "Out of memory in evaluation, and the batch cannot be cut: its loss goes across samples. Lower "
                    "eval_batch_size."
                )
            self._piece_size = -(-largest // 2)

    def _goes_across_samples(self, batch: Batch, piece_size: int) -> bool:
        engine = self._engine
        if engine.step.is_default and engine.step.evaluates_forward and engine.losses.are_counted:
            return False
        return bool(engine.step.joint) or goes_across_samples(
            engine, batch, piece_size, self._trainer().evaluation_step
        )
