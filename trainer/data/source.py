"""What indexed data and streams have in common."""

import abc
import copy
import logging
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, Sampler, default_collate

from trainer.core import batches, rng, transfer
from trainer.core.signals import NO_SIGNALS
from trainer.data.batch import Batch
from trainer.data.unreadable import Unreadable
from trainer.errors import CheckpointError
from trainer.parallel.processes import Processes

log = logging.getLogger("trainer")

_COPYING_COLLATORS = (default_collate, batches.collate)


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


def has_state(thing: Any) -> bool:
    return callable(getattr(thing, "state_dict", None)) and callable(getattr(thing, "load_state_dict", None))


class Feed:
    """What an update needs of its data. Batches are taken, and count as used only once they are committed.

    The base class has no data, and stands for batches that a script has loaded itself.
    """

    loader: Any = None

    def take(self, count: int) -> list[Batch]:
        """This process's next batches: fewer than `count` at the end of the pass."""
        return []

    def commit(self) -> None:
        """Move the position past the batches that are taken."""

    def exhausted(self) -> bool:
        return True

    def preview(self, count: int) -> list[Any]:
        """The batches that are taken, and up to `count` that follow. The run will find everything as it was."""
        return []

    def has_batch_of_one(self) -> bool:
        """Whether this pass is known to have a batch with a single sample."""
        return False

    def taken_indices(self) -> list[list[Any]]:
        """The dataset's indices of each batch that is taken and not None. Empty where the data has none."""
        return []

    def unreadable(self) -> list[Unreadable]:
        """The samples that were left out of those batches."""
        return []


NO_DATA = Feed()


class FirstBatches(Feed):
    """A pass that ends early. Processes that take turns at one sequence count their batches together."""

    def __init__(self, source: "Source", most: int) -> None:
        self.loader = source.loader
        self._source = source
        self._left = most
        self._place, self._stride = source.turns()

    def take(self, count: int) -> list[Batch]:
        items = [] if self.exhausted() else self._source.take(count)
        items = items[: max(0, -((self._place - self._left) // self._stride))]
        self._left -= count * self._stride
        return items

    def commit(self) -> None:
        self._source.commit()

    def exhausted(self) -> bool:
        return self._left <= 0

    def preview(self, count: int) -> list[Any]:
        return self._source.preview(count)

    def unreadable(self) -> list[Unreadable]:
        return self._source.unreadable()


class Source(Feed, abc.ABC):
    """One pass over the data at a time, at a position that can be saved."""

    uses_training_rng = False
    can_retake = True  # whether a checkpoint is right while batches are taken but not committed

    def __init__(
        self, loader: Any, seed: int, processes: Processes, limit: int | None, purpose: str, device: torch.device
    ) -> None:
        self.loader = loader
        self._pin = transfer.can_pin(device)
        self.shared = True  # the processes take turns at one sequence, rather than each having its own
        self.signals = NO_SIGNALS  # whoever can save the run during a wait for data gives it the real ones
        # Told the cause and the remedy, on every process, if a saved position is one in other batches. It may raise.
        self.on_other_pass: Callable[[str], None] = lambda cause_and_remedy: None
        self._seed = seed
        self._processes = processes
        self._limit = limit
        self._purpose = purpose
        self._epoch: int | None = None
        self._samples_used = 0
        self._loaded: deque[Batch] = deque()
        # Code of the user's in this process may fill the same tensors for each batch, and we hold several at once.
        is_torchs = type(loader) is DataLoader and (loader.num_workers > 0 or loader.collate_fn in _COPYING_COLLATORS)
        self._may_refill = not (is_torchs or isinstance(loader, list | tuple))
        self._samplers = samplers_of(loader)
        self._saved: dict[str, Any] | None = None

    @abc.abstractmethod
    def start(self, epoch: int) -> None:
        """Begin a pass, or go on with it."""

    def turns(self) -> tuple[int, int]:
        """This process's first batch, and the distance to its next."""
        return (self._processes.rank, self._processes.world_size) if self.shared else (0, 1)

    def peek(self, count: int) -> list[Batch]:
        """As `take`, for a trial that the run must not notice."""
        return self.take(count)

    @abc.abstractmethod
    def length(self) -> int | None:
        """Steps in a pass, where that is known."""

    def skip_bad_samples(self) -> None:
        log.warning(
            'on_bad_sample="skip" has no effect on the %s data: a stream cannot be read on after an error. Catch it '
            "inside the stream.",
            self._purpose,
        )

    def sizes(self) -> tuple[int, int] | None:
        """The samples in a pass and in a whole step, over all processes, where they are known beforehand."""
        return None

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
