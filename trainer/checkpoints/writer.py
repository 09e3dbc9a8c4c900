"""Writing in the background, from a snapshot that training cannot change."""

import atexit
import threading
from collections.abc import Callable
from typing import Any

import torch

from trainer.core import serialization
from trainer.core.weights import is_sharded, local_part


class Writer:
    """Runs one job at a time. The snapshot's tensors are kept between saves: new memory is several times slower.

    They are not pinned: a driver may refuse that much, and torch rounds each pinned block up to a power of two.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, torch.Tensor] = {}
        self._thread: threading.Thread | None = None

    def snapshot(self, state: dict[str, Any]) -> dict[str, Any]:
        self.wait()
        earlier, self._buffers = self._buffers, {}
        copies: dict[Any, torch.Tensor] = {}

        def copy_shard(tensor: torch.Tensor, where: str) -> torch.Tensor:
            """Ties go by identity, since a process with an empty shard could not tell them by their memory."""
            if id(tensor) not in copies:
                buffer = earlier.pop(where, None)
                if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                    buffer = tensor.detach().to("cpu", copy=True)
                else:
                    local_part(buffer).copy_(local_part(tensor.detach()))
                copies[id(tensor)] = self._buffers[where] = buffer
            return copies[id(tensor)]

        def copy(tensor: torch.Tensor, where: str) -> torch.Tensor:
            if is_sharded(tensor):
                return copy_shard(tensor, where)
            plain_kind = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
            if not plain_kind or tensor.is_quantized or not tensor.numel():
                return tensor.detach().to("cpu", copy=True)
            identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            if identity not in copies:  # tied weights stay one tensor
                buffer = earlier.pop(where, None)
                if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                    buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                copies[identity] = self._buffers[where] = buffer.copy_(tensor.detach())
            return copies[identity]

        snapshot: dict[str, Any] = serialization.encode(state, "checkpoint", copy)
        return snapshot

    def start(self, job: Callable[[], None]) -> None:
        """`job` must not raise."""
        self.wait()
        self._thread = threading.Thread(target=job, name="checkpoint-writer", daemon=True)
        self._thread.start()
        atexit.register(self.wait)

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self.abandon()

    def abandon(self) -> None:
        """Do not hold up the exit. The file is never visible unless complete."""
        self._thread = None
        atexit.unregister(self.wait)

    def release(self) -> None:
        self.wait()
        self._buffers = {}
