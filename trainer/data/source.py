"""What indexed data and streams have in common."""

import abc
import copy
from collections import deque
from collections.abc import Sized
from typing import Any

from torch.utils.data import DistributedSampler, Sampler

from trainer.core import rng
from trainer.errors import CheckpointError
from trainer.parallel.processes import Processes

Item = tuple[Any, int, int | None]  # a batch, its samples, and the number that the loader put in, if that is known


def samplers_of(loader: Any) -> list[Any]:
    """The loader's samplers, from the outermost in."""
    chain: list[Any] = []
    sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None) if sampler is None else sampler
    while sampler is not None and all(sampler is not each for each in chain):
        chain.append(sampler)
        wrapped = getattr(sampler, "dataset", None) if isinstance(sampler, DistributedSampler) else None
        inner = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))
        sampler = wrapped if isinstance(wrapped, Sampler) else inner
    return chain


def length_of(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except (TypeError, NotImplementedError):  # a DataLoader over a stream has a `__len__` that fails
        return None


def has_state(thing: Any) -> bool:
    return callable(getattr(thing, "state_dict", None)) and callable(getattr(thing, "load_state_dict", None))


class Source(abc.ABC):
    """One pass over the data at a time. Batches are taken, and count as used only once they are committed."""

    uses_training_rng = False
    can_retake = True  # whether a checkpoint is right while batches are taken but not committed

    def __init__(self, loader: Any, seed: int, processes: Processes, limit: int | None) -> None:
        self.loader = loader
        self.shared = True  # the processes take turns at one sequence, rather than each having its own
        self._seed = seed
        self._processes = processes
        self._limit = limit
        self._epoch: int | None = None
        self._samples_used = 0
        self._loaded: deque[Item] = deque()
        self._samplers = samplers_of(loader)
        self._saved: dict[str, Any] | None = None

    @abc.abstractmethod
    def start(self, epoch: int) -> None:
        """Begin a pass, or go on with it."""

    @abc.abstractmethod
    def take(self, count: int) -> list[Item]:
        """This process's next batches: fewer than `count` at the end of the pass."""

    def peek(self, count: int) -> list[Item]:
        """The same, for a trial that the run must not notice."""
        return self.take(count)

    @abc.abstractmethod
    def commit(self) -> None: ...

    @abc.abstractmethod
    def exhausted(self) -> bool: ...

    @abc.abstractmethod
    def length(self) -> int | None:
        """Steps in a pass, where that is known."""

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def rewind(self) -> None:
        """Put the loader back as it was given, so that it can be taken to an earlier position."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes effect at the next `start`."""
        self.close()
        self._saved, self._epoch = state, None

    def _position(self) -> dict[str, Any]:
        count = None if self.shared else self._processes.world_size
        return {"kind": type(self).__name__, "epoch": self._epoch, "samples": self._samples_used, "processes": count}

    def _position_in(self, saved: dict[str, Any], epoch: int) -> int:
        """The samples of this epoch that the saved run had used."""
        if saved["epoch"] != epoch or not saved["samples"]:
            return 0
        count = None if self.shared else self._processes.world_size
        if saved["processes"] != count:
            raise CheckpointError(
                "This checkpoint is from the middle of an epoch, and the loader gives each process its own share of "
                f"the data, so the rest of the epoch is only known for {saved['processes'] or 'the same number of'} "
                "process(es). Continue on that many, or from a checkpoint at the end of an epoch."
            )
        return int(saved["samples"])

    def _set_epoch(self, epoch: int) -> None:
        for each in (self.loader, *self._samplers, getattr(self.loader, "dataset", None)):
            if callable(set_epoch := getattr(each, "set_epoch", None)):
                set_epoch(epoch)

    @staticmethod
    def _capture(generators: list[Any], stateful: list[Any]) -> dict[str, Any]:
        states = [copy.deepcopy(each.state_dict()) for each in stateful]
        return {"generators": [rng.generator_state(each) for each in generators], "states": states}

    @staticmethod
    def _restore(generators: list[Any], stateful: list[Any], captured: dict[str, Any]) -> None:
        for generator, state in zip(generators, captured["generators"], strict=False):
            rng.set_generator_state(generator, state)
        for each, state in zip(stateful, captured["states"], strict=False):
            each.load_state_dict(state)
