"""Asking a stream for its position: inside loader workers, and knowing when the answer leaves something out."""

import copy
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from trainer.core import rng
from trainer.core.signals import shield_worker
from trainer.data.source import has_state

_DEEPEST = 64
_FEW = 64  # entries of a list or dict that may hold streams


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


class _InWorker(IterableDataset[Any]):
    """A worker's stream. Its state also has the worker's random generators, and whether it has ended."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._has_ended = False

    def __iter__(self) -> Iterator[Any]:
        return iter(()) if self._has_ended else self._until_the_end(iter(self.dataset))

    def _until_the_end(self, samples: Iterator[Any]) -> Iterator[Any]:
        yield from samples
        self._has_ended = True

    def state_dict(self) -> dict[str, Any]:
        """In a tuple, which torchdata passes on whole."""
        return {"whole": (copy.deepcopy(self.dataset.state_dict()), rng.capture(), self._has_ended)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own, generators, self._has_ended = state["whole"]
        self.dataset.load_state_dict(copy.deepcopy(own))
        rng.restore(generators)


class _StartWorker:
    """Sets a worker up, then runs the user's `worker_init_fn`. It can be pickled."""

    def __init__(self, users_own: Callable[[int], None] | None) -> None:
        self._users_own = users_own

    def __call__(self, worker_id: int) -> None:
        shield_worker()
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)  # user code expects its own dataset here
        if self._users_own is not None:
            self._users_own(worker_id)


class WorkerStream:
    """A loader's batches through torchdata, which collects the workers' states. Outside a pass the state is empty."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._running: Any = None
        self._waiting: dict[str, Any] = {}

    def __iter__(self) -> Iterator[Any]:
        from torchdata.stateful_dataloader import StatefulDataLoader

        names = ("batch_size", "drop_last", "num_workers", "collate_fn", "pin_memory", "timeout", "generator")
        settings = {
            name: getattr(self._loader, name) for name in (*names, "prefetch_factor", "multiprocessing_context")
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # torchdata's call
            start = _StartWorker(self._loader.worker_init_fn)
            running = StatefulDataLoader(_InWorker(self._loader.dataset), worker_init_fn=start, **settings)
        running.load_state_dict(copy.deepcopy(self._waiting.get("loader", {})))
        batches = iter(running)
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
