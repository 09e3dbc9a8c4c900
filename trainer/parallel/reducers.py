"""How the gradients of several processes become one."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from trainer.core import torch_internals
from trainer.core.torch_internals import nodes_behind
from trainer.parallel.processes import Processes

_BUCKET_BYTES = 32 << 20


class Reducer:
    """For one process, where there is nothing to share."""

    in_flight = False  # a collective has begun, so this process can no longer redo the update alone
    carries_flag = False  # one more number can travel with the gradients
    status_flag: torch.Tensor | None = None  # its mean over the processes, after `finish`

    def prepare(self) -> None:
        """Before each update."""

    def backward(
        self, loss: torch.Tensor, inputs: list[torch.Tensor] | None, status_flag: torch.Tensor | None = None
    ) -> None:
        """`status_flag` comes with this process's last pass before `finish`."""
        loss.backward(inputs=inputs)

    def finish(self, parameters: list[torch.Tensor]) -> None:
        """Leave the mean over the processes in `.grad`."""


class AfterBackward(Reducer):
    """Reduces once the gradients are complete. It serves any step, but overlaps with nothing."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes

    def prepare(self) -> None:
        self.in_flight = False

    def finish(self, parameters: list[torch.Tensor]) -> None:
        self.in_flight = True
        kinds = [kind for each in parameters for kind in (each.grad is not None, _is_sparse(each.grad))]
        counts = self._processes.sum(kinds)
        bucket: list[torch.Tensor] = []
        size = 0
        for parameter, present, sparse in zip(parameters, counts[::2], counts[1::2], strict=True):
            if not present:  # unused everywhere: no gradient, as on one process
                continue
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if sparse:
                gradient = gradient if gradient.is_sparse else gradient.to_sparse(1)
                dist.all_reduce(gradient, group=self._processes.group_for(gradient))
                parameter.grad = gradient / self._processes.world_size
                continue
            parameter.grad = gradient
            if bucket and (
                size > _BUCKET_BYTES or (bucket[0].dtype, bucket[0].device) != (gradient.dtype, gradient.device)
            ):
                self._reduce(bucket)
                bucket, size = [], 0
            bucket.append(gradient)
            size += gradient.nbytes
        if bucket:
            self._reduce(bucket)
        self.in_flight = False

    def _reduce(self, gradients: list[torch.Tensor]) -> None:
        flat = torch.cat([each.flatten() for each in gradients]).div_(self._processes.world_size)
        dist.all_reduce(flat, group=self._processes.group_for(flat))
        for gradient, values in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(values.view(gradient.shape))


def _is_sparse(gradient: torch.Tensor | None) -> bool:
    return gradient is not None and gradient.is_sparse


class _Holder(nn.Module):
    """Owns the parameters for DDP, and passes a finished loss through."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)
        # DDP starts only when some parameter gets a gradient, and a process without a batch has none.
        # This one's gradient is the status flag.
        self.anchor = nn.Parameter(parameters[0].new_zeros(()))
        # With no parameter outside the loss, DDP would advise the user to turn off a flag that is not theirs.
        self.spare = nn.Parameter(parameters[0].new_zeros(()))

    def forward(self, loss: torch.Tensor | None, status_flag: torch.Tensor | float) -> torch.Tensor:
        return self.anchor * status_flag if loss is None else loss + self.anchor * status_flag


def _has_reentrant_checkpoint(loss: torch.Tensor) -> bool:
    """It hides its parameters from the graph, so DDP would send their gradients before they exist."""
    return any(map(torch_internals.is_reentrant_checkpoint, nodes_behind(loss)))


class DuringBackward(Reducer):
    """DDP, overlapping with the last backward pass. A step need not call `forward`, so DDP wraps only its loss."""

    carries_flag = True

    def __init__(self, parameters: Callable[[], list[torch.Tensor]]) -> None:
        self._parameters = parameters
        self._held: list[int] = []
        self._ddp: Any = None
        self._overlaps: bool | None = None

    def prepare(self) -> None:
        self.in_flight, self.status_flag = False, None
        trainable = [each for each in self._parameters() if each.requires_grad]
        if (held := [id(each) for each in trainable]) != self._held:  # frozen or thawed since the last update
            self._held, self._ddp, self._overlaps = held, None, None
            if trainable:
                self._ddp = nn.parallel.DistributedDataParallel(_Holder(trainable), find_unused_parameters=True)

    def backward(
        self, loss: torch.Tensor, inputs: list[torch.Tensor] | None, status_flag: torch.Tensor | None = None
    ) -> None:
        if self._overlaps is None:
            self._overlaps = not _has_reentrant_checkpoint(loss)
        if status_flag is not None and self._overlaps and self._ddp is not None:
            self._reduce_during_backward(loss, status_flag)
        else:
            loss.backward()

    def finish(self, parameters: list[torch.Tensor]) -> None:
        if not self.in_flight and self._ddp is not None:
            self._reduce_during_backward(None, math.nan)

    def _reduce_during_backward(self, loss: torch.Tensor | None, status_flag: torch.Tensor | float) -> None:
        holder = self._ddp.module
        holder.anchor.grad = holder.spare.grad = None
        # It counts as used, as after accumulation. For an unused parameter, DDP makes the host wait for the device.
        holder.spare.backward()
        self.in_flight = True
        self._ddp(loss, status_flag).backward()
        self.status_flag = holder.anchor.grad
