"""Asking a stream for its position: inside loader workers, and knowing when the answer leaves something out."""

import copy
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from trainer.core import rng, torch_internals
from trainer.data.source import has_state
from trainer.data.workers import StandIn, for_one_pass

_DEEPEST = 64
_FEW = 64  # entries of a list or dict that may hold streams
_LOADER_SETTINGS = (
    "batch_size",
    "drop_last",
    "num_workers",
    "collate_fn",
    "worker_init_fn",
    "pin_memory",
    "timeout",
    "generator",
    "prefetch_factor",
    "multiprocessing_context",
)


def has_shuffle_buffer(thing: object) -> bool:
    """Whether it reads a shuffled `datasets` stream, whose state lacks the samples that wait in the buffer."""
    if "datasets" not in sys.modules:
        return False
    seen: set[int] = set()
    level = [thing]
    for _ in range(_DEEPEST):
        level = [each for each in level if id(each) not in seen]
        seen.update(map(id, level))
        if any("BufferShuffled" in type(each).__name__ for each in level):
            return True
        level = [inner for each in level for inner in _iterables_in(each)]
    return False


def _iterables_in(thing: Any) -> list[Any]:
    if isinstance(thing, dict | list | tuple):
        parts = list(thing.values() if isinstance(thing, dict) else thing) if len(thing) <= _FEW else []
    else:
        parts = list(getattr(thing, "__dict__", {}).values())
    return [each for each in parts if hasattr(type(each), "__iter__") and not isinstance(each, str | bytes)]


def has_state_in_workers(loader: Any) -> bool:
    is_stream = type(loader) is DataLoader and isinstance(loader.dataset, IterableDataset)
    is_ordered = getattr(loader, "in_order", True)
    return is_stream and is_ordered and loader.num_workers > 0 and has_state(loader.dataset)


class _InWorker(StandIn, IterableDataset[Any]):
    """A worker's stream. Its state also has the worker's random generators, and whether it has ended."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._has_ended = False
        self._just_loaded: dict[str, Any] | None = None  # a stream may not show its new state until it is read

    def __iter__(self) -> Iterator[Any]:
        return iter(()) if self._has_ended else self._until_the_end(iter(self.dataset))

    def _until_the_end(self, samples: Iterator[Any]) -> Iterator[Any]:
        self._just_loaded = None
        yield from samples
        self._has_ended = True

    def state_dict(self) -> dict[str, Any]:
        """In a tuple, which torchdata passes on whole."""
        if self._just_loaded is not None:
            return self._just_loaded
        return {"whole": (copy.deepcopy(self.dataset.state_dict()), rng.capture(), self._has_ended)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own, generators, self._has_ended = state["whole"]
        self.dataset.load_state_dict(copy.deepcopy(own))
        rng.restore(generators)
        self._just_loaded = dict(state)


class WorkerStream:
    """A loader's batches through torchdata, which collects the workers' states. Outside a pass the state is empty."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._running: Any = None
        self._waiting: dict[str, Any] = {}

    def __iter__(self) -> Iterator[Any]:
        from torchdata.stateful_dataloader import StatefulDataLoader

        loader = for_one_pass(self._loader)
        settings = {name: getattr(loader, name) for name in _LOADER_SETTINGS}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # torchdata's call
            running = StatefulDataLoader(_InWorker(loader.dataset), **settings)
        running.load_state_dict(copy.deepcopy(self._waiting.get("loader", {})))
        batches = torch_internals.iterate(running)
        self._running, self._waiting = running, {}
        return self._until_the_end(batches)

    def _until_the_end(self, batches: Iterator[Any]) -> Iterator[Any]:
        yield from batches
        self._running = None

    def fits(self, state: dict[str, Any]) -> bool:
        """Whether a saved state can be gone on from."""
        return state.get("layout") == [self._loader.num_workers, self._loader.batch_size]

    def state_dict(self) -> dict[str, Any]:
        if self._running is None:
            return self._waiting
        return {"layout": [self._loader.num_workers, self._loader.batch_size], "loader": self._running.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._running = None
        self._waiting = state if self.fits(state) else {}

    def close(self) -> None:
        """Let the workers end."""
        self.load_state_dict({})
