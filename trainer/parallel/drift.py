"""Noticing that the processes no longer have the same weights."""

import torch
from torch import Tensor, nn

from trainer.core.notices import Notices
from trainer.core.weights import plain_parameters
from trainer.parallel.processes import Processes


class DriftCheck:
    """Compares a checksum of each optimized parameter. Every process must call it, and the main one warns, once."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._notices = Notices()

    def run(self, model: nn.Module, optimized: list[Tensor], step: int) -> None:
        wanted = {id(each) for each in optimized if not nn.parameter.is_lazy(each)}
        parameters = {name: each for name, each in plain_parameters(model).items() if id(each) in wanted}
        own = dict(zip(parameters, _checksums(list(parameters.values())), strict=True))
        everyones = self._processes.gather_on_main(own)
        if drifted := [name for name in own if any(each.get(name) != own[name] for each in everyones)]:
            self._notices.warn(
                "At step %d the processes have different values of %s, and only the main one's are saved. A hook or "
                "an optimizer that changes weights or gradients must do the same on all: give its random numbers a "
                "generator with one seed.",
                step,
                drifted[0] + f" and {len(drifted) - 1} more" * (len(drifted) > 1),
            )


def _checksums(tensors: list[Tensor]) -> list[int]:
    """Sums of the bits, which are exact in any order, and are computed on the device."""
    raw = (each.detach().contiguous().flatten().view(torch.uint8) for each in tensors)
    sums = [(each if len(each) % 4 else each.clone().view(torch.int32)).sum() for each in raw]
    return [int(each) for each in sums]
