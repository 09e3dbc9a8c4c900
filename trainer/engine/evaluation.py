"""Passes that change nothing: evaluating and predicting."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from trainer.core import batches, rng
from trainer.core.weights import BufferSnapshot, modes_kept, swapped_in, values_kept
from trainer.data.source import Source
from trainer.data.window import Window, checked_weight, next_window
from trainer.engine import results
from trainer.engine.oom import is_out_of_memory, release_memory
from trainer.engine.update import Workbench, own_copy
from trainer.parallel import fsdp
from trainer.scoring.averages import Averages


class Evaluator:
    def __init__(self, bench: Workbench, sharded: bool) -> None:
        self._bench = bench
        self._sharded = sharded
        self._piece_size: int | None = None
        self._depth = 0

    def unshared_tensors(self) -> list[torch.Tensor]:
        """What each process changes by itself: buffers, and parameters that none of our optimizers has."""
        optimized = {id(each) for each in self._bench.optimization.all_parameters()}
        model = self._bench.modules[0]
        others = [] if self._sharded else [p for p in model.parameters() if p.requires_grad and id(p) not in optimized]
        return [*BufferSnapshot(self._bench.modules).tensors(), *others]

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Eval mode, averaged weights and a fixed seed. Training finds everything as it left it."""
        bench, current, processes = self._bench, self._bench.current, self._bench.processes
        before = (current.batch, current.result, current.optimizer_idx, current.training)
        with contextlib.ExitStack() as stack:
            stack.enter_context(modes_kept(*bench.modules))
            stack.enter_context(rng.isolated(bench.config.training_seed + processes.rank, bench.device))
            stack.enter_context(torch.no_grad())
            if not self._depth:
                stack.enter_context(swapped_in(bench.modules[0], bench.hooks.averaged_weights()))
            if processes.is_distributed:
                stack.enter_context(values_kept(self.unshared_tensors()))
                processes.broadcast_tensors(self.unshared_tensors())
            if self._sharded:
                stack.callback(fsdp.reshard, bench.modules[0])
            for module in bench.modules:
                module.eval()
            current.training, current.optimizer_idx = False, 0
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
                current.batch, current.result, current.optimizer_idx, current.training = before

    def _rounds(self, source: Source, weigh: Callable[[Any], float], step: Callable[[Any], Any]) -> Iterator[Window]:
        """A batch per process at a time. With a sharded model, a process without one runs `step` on a borrowed one."""
        source.start(0)
        while window := next_window(source, 1, weigh, self._bench.processes, self._sharded):
            source.commit()
            if self._sharded and not window.batches:
                with self._bench.optimization.autocast():
                    step(self._bench.overrides.prepare_input_batch(window.padding_batch))
            yield window

    def evaluate(self, source: Source, after_batch: Callable[[int, Averages], None]) -> dict[str, float]:
        """Call it inside `measuring`. It leaves this process's last batch and result in `current`."""
        bench, measures, processes = self._bench, self._bench.measures, self._bench.processes
        averages = Averages()
        measures.reset_objects()
        step = -1
        for step, window in enumerate(
            self._rounds(source, bench.overrides.batch_weight, bench.overrides.evaluation_step)
        ):
            inputs = [each for raw in window.batches for each in self._evaluate_batch(raw, window.weights[0], averages)]
            if measures.has_objects:
                for part in processes.gather_on_main(batches.to_cpu(inputs) if processes.is_distributed else inputs):
                    for each in part:
                        measures.update_objects(batches.to_device(each, bench.device))
            after_batch(step, averages)
        if step < 0:
            raise ValueError(
                "The evaluation data is empty. A generator can be read only once: pass a list or a loader."
            )
        means = {**measures.finish(averages.means(processes)), **processes.on_main(measures.compute_objects)}
        measures.reset_objects()
        return means

    def _evaluate_batch(self, raw: Any, weight: float, averages: Averages) -> list[dict[str, Any]]:
        bench, current = self._bench, self._bench.current
        current.batch, current.result = raw, {}
        bench.hooks.fire_in_evaluation("before_step")
        raw = current.batch  # a hook may have replaced it

        def measure(piece: Any) -> tuple[Any, Any]:
            share = weight if piece is raw else checked_weight(bench.overrides.batch_weight(piece))
            current.batch = batch = bench.overrides.prepare_input_batch(own_copy(piece))
            with bench.optimization.autocast():
                result = results.from_step(bench.overrides.evaluation_step(batch), "evaluation_step")
            current.result = result
            if isinstance(result.get("loss"), torch.Tensor):
                result["loss"] = results.scalar_loss(result["loss"])
                bench.hooks.fire_in_evaluation("after_loss")
            if not share or all(value is None for value in result.values()):
                return [], {}
            return bench.measures.terms(result, batch, share, True), bench.measures.object_inputs(result, batch)

        measured = self._in_pieces(raw, measure)
        for terms, _ in measured:
            averages.add(terms)
        bench.hooks.fire_in_evaluation("after_step")
        return [inputs for _, inputs in measured]

    def _in_pieces(self, raw: Any, work: Callable[[Any], Any]) -> list[Any]:
        """Do the work on the batch, or on as many pieces of it as memory demands."""
        bench = self._bench
        size = batches.size_of(raw) or 1
        while True:
            parts = -(-size // (self._piece_size or size))
            try:
                return [work(piece) for piece in ([raw] if parts == 1 else bench.overrides.split_batch(raw, parts))]
            except Exception as error:
                if bench.config.on_oom == "raise" or self._sharded or parts >= size or not is_out_of_memory(error):
                    raise
            self._piece_size = -(-min(self._piece_size or size, size) // 2)
            bench.current.batch, bench.current.result = None, {}
            release_memory()

    def predict(self, source: Source) -> Any:
        bench, heads = self._bench, []

        def forward(piece: Any) -> Any:
            batch = bench.overrides.prepare_input_batch(own_copy(piece))
            with bench.optimization.autocast():
                outputs = bench.overrides.forward(batch)
            if isinstance(outputs, list):  # of heads, each with a row per sample; or with an entry per sample
                size = batches.size_of(piece)
                heads.append(all(torch.is_tensor(each) and each.shape[:1] == (size,) for each in outputs))
                outputs = tuple(outputs) if heads[0] else outputs
            return batches.to_cpu(_per_sample(outputs))

        with self.measuring():
            rounds = self._rounds(source, lambda batch: 1, bench.overrides.forward)
            own = [[out for raw in window.batches for out in self._in_pieces(raw, forward)] for window in rounds]
        outputs = [out for turn in zip(*bench.processes.gather(own), strict=True) for part in turn for out in part]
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
