"""Recognising that memory ran out, deciding what to try next, and remembering how large a piece fits."""

import gc
import logging
from typing import Any

import torch

from trainer.config import TrainerConfig
from trainer.core import batches, samples
from trainer.core.parts import Stateful
from trainer.data.counter import UncuttableError
from trainer.data.window import Window
from trainer.engine.attempt import Attempt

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


class PieceSize(Stateful):
    """The number of samples that are run at once. One shortage is forgotten; a second soon after is not."""

    def __init__(self) -> None:
        self.remembered: int | None = None
        self.warning: str | None = None  # of the first shortage, until it has been given
        self._last_shortage: int | None = None

    def fitted(self, samples: int, step: int) -> None:
        if self._last_shortage is None:
            self.warning = (
                f"Out of memory at step {step}: the update was redone in pieces of {samples} samples. The gradient is "
                "the same, except for BatchNorm and for losses computed across samples. Lower batch_size to avoid this."
            )
        elif step - self._last_shortage <= _STEPS_THAT_COUNT_AS_AGAIN:
            self.remembered = samples
            log.info("From step %d on, batches are run in pieces of %d samples.", step, samples)
        self._last_shortage = step

    def state_dict(self) -> dict[str, Any]:
        return {"remembered": self.remembered, "last_shortage": self._last_shortage}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.remembered, self._last_shortage = state["remembered"], state["last_shortage"]


class OomPolicy:
    """Applies `on_oom` to an update. One that has changed weights, a batch or other processes is never redone."""

    def __init__(self, config: TrainerConfig, piece_size: PieceSize) -> None:
        self._config = config
        self.piece_size = piece_size

    @property
    def splits(self) -> bool:
        return self._config.on_oom == "split"

    def handles(self, error: Exception) -> bool:
        return self._config.on_oom != "raise" and is_out_of_memory(error)

    @staticmethod
    def refusal_to_cut(error: UncuttableError, step: int | None = None) -> torch.OutOfMemoryError:
        return torch.OutOfMemoryError(
            f"Out of memory {'in evaluation' if step is None else f'at step {step}'}, and the batch cannot be cut into "
            f"pieces: {error}. Lower the batch size, or define split_batch(batch, parts) on the trainer, model or task."
        )

    def next_size(
        self,
        error: Exception,
        window: Window,
        attempt: Attempt,
        size: int | None,
        *,
        step: int,
        has_stepped: bool,
        has_communicated: bool,
        can_redo: bool,
        has_master_weights: bool,
    ) -> int | None:
        """The piece size for the next attempt, which may be marked as dropped. Raises if there can be none."""
        largest = max(
            (samples.count(*each).samples for each in zip(window.batches, window.hints, strict=True)), default=1
        )
        smallest_tried = min(size or largest, largest)
        versions = zip(window.batches, attempt.batch_versions, strict=False)
        advice = 'Lower batch_size, or set on_oom="skip" to drop such batches.'
        if has_stepped:
            reason = "the optimizer was already at work"
            advice = "The model and its optimizer state need less memory."
        elif has_communicated:
            reason = "the processes were already exchanging gradients"
            advice = "Lower batch_size."
        elif self._config.on_oom == "skip" and not attempt.is_dropped:
            attempt.is_dropped = True
            return size
        elif not can_redo:
            reason = "the step has several optimizers, or runs an optimizer itself"
        elif any(batches.versions(batch) != seen for batch, seen in versions):
            reason = "the step has changed its batch in place"
        elif smallest_tried <= 1:
            reason = "even a single sample, or a single row of packed ones, does not fit"
        else:
            return -(-smallest_tried // 2)
        if has_master_weights:
            advice += f" {MASTER_WEIGHTS_ADVICE}"
        raise torch.OutOfMemoryError(
            f"Out of memory at step {step}, and the update cannot be redone in pieces: {reason}. "
            f"{advice} ({str(error).partition(chr(10))[0]:.300})"
        ) from error
