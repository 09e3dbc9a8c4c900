"""Coqui's additions to torch: two schedules, and a sampler that shares another one among the processes."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from trainer.data.source import has_state
from trainer.schedulers import NoamLR, StepwiseGradualLR

__all__ = ["DistributedSampler", "DistributedSamplerWrapper", "NoamLR", "StepwiseGradualLR"]


class DistributedSamplerWrapper(DistributedSampler[Any]):
    """Gives each process every n-th item of a sampler or batch sampler, which is kept as `.dataset`.

    The order is the wrapped sampler's own, whatever `shuffle` says. Its first items are repeated until the shares are
    equal. They are disjoint if all processes draw the same order, which the trainer sees to.

    Args:
        sampler: The one to share.
        num_replicas: The number of processes. The default is the group's.
        rank: This one's number. The default is the group's.
        shuffle: Accepted as by torch's class.
        seed: Accepted as by torch's class.
    """

    dataset: Any

    def __init__(
        self,
        sampler: Any,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(sampler, num_replicas, rank, shuffle, seed)

    def __iter__(self) -> Iterator[Any]:
        drawn = list(self.dataset)  # a bucketing sampler may give more or fewer than its length says
        padded = len(drawn) + -len(drawn) % self.num_replicas
        return itertools.islice(itertools.cycle(drawn), self.rank, padded, self.num_replicas)

    def set_epoch(self, epoch: int) -> None:
        """Pass `epoch` on to the wrapped sampler."""
        self.epoch = epoch
        if callable(inner := getattr(self.dataset, "set_epoch", None)):
            inner(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The wrapped sampler's state, if it has any."""
        return dict(self.dataset.state_dict()) if has_state(self.dataset) else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Give `state_dict` back to the wrapped sampler."""
        if has_state(self.dataset):
            self.dataset.load_state_dict(state_dict)
