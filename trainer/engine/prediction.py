"""The model's outputs for a whole dataset."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainer.core import batches, samples
from trainer.core.joining import Joiner
from trainer.data.batch import Batch
from trainer.data.counter import UncuttableError
from trainer.data.source import Source
from trainer.engine.engine import Engine
from trainer.engine.evaluation import Evaluator
from trainer.huggingface.packing import has_samples_in_one_row

log = logging.getLogger("trainer")

Output = tuple[Any, int]  # of a batch, with the number of samples in that


class Predictor:
    """Runs `forward` on each batch, and joins the outputs in the dataset's order. Every process gets all of them."""

    def __init__(self, engine: Engine, evaluator: Evaluator) -> None:
        self._engine = engine
        self._evaluator = evaluator
        self._processes = engine.run.processes
        self._context = engine.run.step
        self._sample_ndim: int | None = None  # where the samples are bare tensors, which a collator may leave in a list

    def predict(self, source: Source) -> Any:
        own: list[list[Output]] = []
        first: Batch | None = None
        has_packed_rows = False
        dataset = getattr(source.loader, "dataset", None)
        self._sample_ndim = (
            dataset[0].ndim if isinstance(dataset, list | tuple) and torch.is_tensor(dataset[0]) else None
        )
        with self._evaluator.measuring(seeded=False):
            self._context.is_predicting = True
            for window in self._evaluator.windows(source, weighted=False):
                if window.batches:
                    (batch,) = window.batches
                    first = first or batch
                    has_packed_rows = has_packed_rows or has_samples_in_one_row(batch.raw, batch.loader_samples)
                    own.append(self._outputs_for(batch))
                else:
                    own.append([])
                    with self._evaluator.padding():
                        self._outputs_for(window.padding())
            everyones = self._processes.gather(own)
            outputs = [output for turn in zip(*everyones, strict=True) for part in turn for output in part]
            if not outputs:
                raise ValueError("The data to predict on is empty.")
            joined, joiner = _joined(outputs)
            lender = next(rank for rank, turns in enumerate(everyones) if any(turns))
            if joiner.is_ambiguous and (probe := self._probe(first, lender)):
                joined, joiner = _joined(outputs, probe)
        if has_packed_rows:
            log.warning(
                "Documents are packed into rows, so predict has an entry per row. Pad them to get one for each."
            )
        if joiner.without_axis:
            log.warning(
                "%s has no axis with an entry per sample, so its batches were joined along the first. To join them "
                "another way, override forward.",
                ", ".join(joiner.without_axis),
            )
        return joined

    def _outputs_for(self, batch: Batch) -> list[Output]:
        if isinstance(batch.raw, batches.OneByOne):
            return [self._forward(Batch(each, loader_samples=1)) for each in batch.raw]
        return self._evaluator.in_pieces(batch, self._forward)

    def _forward(self, batch: Batch) -> Output:
        engine, size = self._engine, samples.count(batch.raw, batch.loader_samples).samples
        step = engine.step.predict or engine.run.trainer().forward
        prepared = engine.prepare(batch, step)
        if self._is_list_of_images(batch):
            size = len(batch.raw)
            is_default = engine.step.predict is None and "forward" not in engine.run.overridden
            prepared = [prepared] if is_default else prepared  # which takes a list for the inputs and the labels
        with engine.optimization.autocast(), engine.packing.without_cache():
            outputs = step(prepared)
        return batches.to_cpu(_about_samples(outputs, keeps_scalars=engine.step.predict is not None)), size

    def _is_list_of_images(self, batch: Batch) -> bool:
        is_list = batches.is_sequence(batch.raw) and len(batch.raw) == batch.loader_samples
        return (
            is_list
            and self._sample_ndim is not None
            and {getattr(x, "ndim", None) for x in batch.raw} == {self._sample_ndim}
        )

    def _probe(self, first: Batch | None, lender: int) -> Output | None:
        """All batches had one size, and so have several axes. A smaller batch shows which of them is the samples'."""
        piece = None
        if first is not None and self._processes.rank == lender and not isinstance(first.raw, batches.OneByOne):
            with contextlib.suppress(UncuttableError):
                half, *rest = self._engine.cutter.cut(first, -(-first.size() // 2))
                piece = Batch(batches.to_cpu(half.raw), loader_samples=half.loader_samples) if rest else None
        if (piece := self._processes.broadcast(piece, lender)) is None:
            return None
        try:
            return self._forward(piece)
        except Exception:  # a model that takes batches of one size only
            return None


def _joined(outputs: list[Output], *probes: Output) -> tuple[Any, Joiner]:
    values, sizes = zip(*outputs, *probes, strict=True)
    joiner = Joiner(sizes, len(probes))
    return joiner.join(values), joiner


def _about_samples(outputs: Any, keeps_scalars: bool) -> Any:
    """Without the entries of a mapping that are not about samples, such as a loss or an attention cache."""

    def is_kept(value: Any) -> bool:
        is_scalar = isinstance(value, int | float | str) or getattr(value, "ndim", None) == 0
        return keeps_scalars if is_scalar else isinstance(value, torch.Tensor | np.ndarray | list | tuple | Mapping)

    return {key: each for key, each in outputs.items() if is_kept(each)} if isinstance(outputs, Mapping) else outputs
