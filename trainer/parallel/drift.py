"""Noticing that the processes no longer have the same weights, and making them the same again."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core import batches
from trainer.core.checksums import checksum
from trainer.core.weights import plain_parameters
from trainer.parallel.processes import Processes

log = logging.getLogger("trainer")

_REMEDY = (
    "A hook or an optimizer that changes weights or gradients must do the same on all processes: give its random "
    "numbers a generator with one seed."
)


class DriftCheck:
    """Compares a checksum of each optimized parameter. Every process must call it.

    Once may be a fault of the hardware. A second time shows a cause that lasts, for which the run is to stop.
    """

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._repaired_at: int | None = None

    def run(self, model: nn.Module, optimizers: Sequence[Any], step: int) -> str | None:
        """Give all processes the main one's weights if they differ. Returns why to stop, if they had before."""
        groups = (group for each in optimizers for group in each.param_groups)
        wanted = {id(each) for group in groups for each in group["params"] if not nn.parameter.is_lazy(each)}
        parameters = {name: each for name, each in plain_parameters(model).items() if id(each) in wanted}
        if not (drifted := self._drifted(parameters)):
            return None
        states = batches.leaves([each.state_dict() for each in optimizers if hasattr(each, "state_dict")])
        self._processes.broadcast_tensors([*parameters.values(), *filter(torch.is_tensor, states)])
        names = drifted[0] + f" and {len(drifted) - 1} more" * (len(drifted) > 1)
        finding = f"At step {step} the processes have different values of {names}"
        if self._repaired_at is not None:
            return f"{finding}, although they were made the same at step {self._repaired_at}. {_REMEDY}"
        self._repaired_at = step
        log.warning("%s. All go on with the main one's, and the run stops if it recurs. %s", finding, _REMEDY)
        return None

    def _drifted(self, parameters: Mapping[str, Tensor]) -> list[str]:
        own = {name: checksum(each) for name, each in parameters.items()}
        if len(set(self._processes.gather(batches.fingerprint(own)))) == 1:
            return []
        main, *others = self._processes.gather(own)
        return [name for name in main if any(each.get(name) != main[name] for each in others)]
