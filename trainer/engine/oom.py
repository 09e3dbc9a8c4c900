"""Recognising that memory ran out, and remembering how large a piece of a batch fits."""

import gc
import logging
from typing import Any

import torch

log = logging.getLogger("trainer")

_PHRASES = (
    "out of memory",  # CUDA, MPS, XPU
    "can't allocate memory",  # the CPU allocator
    "cannot allocate memory",
    "not enough memory",  # the same, on Windows
    "bad_alloc",
    "_status_alloc_failed",  # cuBLAS, cuDNN, cuSOLVER
)
_STEPS_THAT_COUNT_AS_AGAIN = 50


def is_out_of_memory(error: BaseException) -> bool:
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


class PieceSize:
    """The number of samples that are run at once. One shortage is forgotten; a second soon after is not."""

    def __init__(self) -> None:
        self.remembered: int | None = None
        self._last_shortage: int | None = None

    def fitted(self, samples: int, step: int) -> None:
        if self._last_shortage is None:
            log.warning(
                "Out of memory at step %d: the update was redone in pieces of %d samples. The gradient is the same, "
                "except for BatchNorm and for losses computed across samples. Lower batch_size to avoid this.",
                step,
                samples,
            )
        elif step - self._last_shortage <= _STEPS_THAT_COUNT_AS_AGAIN:
            self.remembered = samples
            log.info("From step %d on, batches are run in pieces of %d samples.", step, samples)
        self._last_shortage = step

    def state_dict(self) -> dict[str, Any]:
        return {"remembered": self.remembered, "last_shortage": self._last_shortage}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.remembered, self._last_shortage = state["remembered"], state["last_shortage"]
