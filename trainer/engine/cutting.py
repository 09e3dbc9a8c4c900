"""Recognising that memory ran out, cutting batches into pieces, and remembering how large a piece fits."""

import gc
import logging
from collections.abc import Callable
from typing import Any

import torch

from trainer.context import RunContext
from trainer.core import batches, samples
from trainer.core.table import Stateful
from trainer.data.batch import Batch
from trainer.data.counter import SampleCounter, UncuttableError

log = logging.getLogger("trainer")

_PHRASES = (
    "out of memory",  # CUDA, MPS, XPU
    "can't allocate memory",  # the CPU allocator
    "cannot allocate memory",
    "not enough memory",  # the same, on Windows
    "bad_alloc",
    "_status_alloc_failed",  # cuBLAS, cuDNN, cuSOLVER
    "cufft_alloc_failed",
    "_allocation_failed",  # cuDNN 9
    "invalid buffer size",  # MPS, for one tensor that is too large
)
_STEPS_THAT_COUNT_AS_AGAIN = 50
MASTER_WEIGHTS_ADVICE = (
    "The float32 copies of the bf16 weights, with their optimizer state, more than double what those need. Train fewer "
    "parameters, shard them, or set master_weights=False, which rounds small updates away."
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that the memory of the host or of a device has run out."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in _PHRASES)


def release_memory() -> None:
    """Call this outside the `except` block: the traceback holds the failed step's tensors."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def refusal_to_cut(error: UncuttableError, step: int | None = None) -> torch.OutOfMemoryError:
    return CannotCutError(
        f"Out of memory {'in evaluation' if step is None else f'at step {step}'}, and the batch cannot be cut into "
        f"pieces: {error}. Lower the batch size, or define split_batch(batch, parts) on the trainer, model or task."
    )


class CannotCutError(torch.OutOfMemoryError):
    """Memory has run out, and pieces would give another result. The update has been undone."""


def _from(first: int, collate: Callable[[int, int], Any]) -> Callable[[int, int], Any]:
    return lambda start, end: collate(first + start, first + end)


class Cutter(Stateful):
    """Cuts through the trainer's `split_batch`. One lack of memory is forgotten; a second soon after is not."""

    def __init__(self, run: RunContext, counter: SampleCounter) -> None:
        self._trainer = run.trainer
        self._counter = counter
        self.piece_size: int | None = None  # the samples that an update runs at once. None runs whole batches.
        self.warning: str | None = None  # of the first lack of memory, until it has been given
        self._last_oom: int | None = None
        self.has_checked_loss = False  # in this launch: it does not go across samples

    def cut(self, batch: Batch, largest: int) -> list[Batch]:
        """Pieces of at most `largest` samples, not yet weighed. A batch that fits is its own piece."""
        size = batch.size()
        if (parts := -(-size // largest)) <= 1:
            return [batch]
        split = self._trainer().split_batch
        pieces = list(self._counter.call_with(batch, split, batches.own_copy(batch.raw), parts))
        sizes = samples.piece_sizes(size, parts) if len(pieces) == parts else [None] * len(pieces)
        cut, start = [], 0
        for raw, own in zip(pieces, sizes, strict=True):
            collate = None if batch.collate is None or own is None else _from(start, batch.collate)
            start += own or 0
            if raw is not None:  # a collator may drop all of its samples
                cut.append(Batch(raw, loader_samples=own, weight=0.0, is_padding=batch.is_padding, collate=collate))
        return cut

    def note_fit(self, piece_size: int, step: int) -> None:
        """An update had to be cut finer, and went through at this size."""
        if self._last_oom is None:
            self.warning = (
                f"Out of memory at step {step}: the update was redone in pieces of {piece_size} samples. The gradient "
                "is the same, except for BatchNorm and random draws. Lower batch_size to avoid this."
            )
        elif step - self._last_oom <= _STEPS_THAT_COUNT_AS_AGAIN:
            self.piece_size = piece_size
            log.info("From step %d on, batches are run in pieces of %d samples.", step, piece_size)
        self._last_oom = step

    def state_dict(self) -> dict[str, Any]:
        return {"remembered": self.piece_size, "last_shortage": self._last_oom}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.piece_size = state["remembered"]
        self._last_oom = state["last_shortage"]
