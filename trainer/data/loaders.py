"""Where the training and evaluation loaders come from, and when they are built anew."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from trainer.core import rng
from trainer.core.signals import NO_SIGNALS, Signals
from trainer.core.table import Stateful
from trainer.data.content import length_of
from trainer.data.indexed import IndexedSource, is_indexed
from trainer.data.source import Source, has_state
from trainer.data.stream import StreamSource
from trainer.parallel.processes import Processes

_COLUMN_NAMES = {"input_ids", "labels", "label"}
PREPARED_LOADER = (
    "is from accelerator.prepare. Such a loader may repeat samples on several processes, and lose some when a run is "
    "continued. Pass it unprepared: the trainer shares it out and moves its batches."
)


class AsStream(IterableDataset[Any]):
    """Any iterable of samples as a dataset. Its epoch and its state stay its own."""

    def __init__(self, samples: Iterable[Any]) -> None:
        self.samples = samples

    def __iter__(self) -> Iterator[Any]:
        return iter(self.samples)

    def __getattr__(self, name: str) -> Any:
        if name in ("set_epoch", "state_dict", "load_state_dict"):
            return getattr(self.samples, name)
        raise AttributeError(name)


def dataset_loader(
    dataset: Any,
    collator: Any,
    default: Any,
    *,
    batch_size: int,
    workers: int,
    shuffle: bool = False,
    drop_last: bool = False,
) -> DataLoader[Any]:
    """The `default` collator serves if none is given and the dataset has none."""
    collator = collator or getattr(dataset, "data_collator", None)
    if collator is None and _is_unformatted_hugging_face(dataset):
        dataset = dataset.with_format("torch")  # or a column of lists would be collated sample-last
    if not isinstance(dataset, IterableDataset) and not (
        hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    ):
        dataset = AsStream(dataset)
    return DataLoader(
        dataset,
        batch_size=batch_size,
        shuffle=shuffle and not isinstance(dataset, IterableDataset),
        drop_last=drop_last,
        num_workers=workers,
        collate_fn=collator or default,
    )


def _is_unformatted_hugging_face(dataset: Any) -> bool:
    library = sys.modules.get("datasets")
    if not hasattr(library, "Dataset") or library is None:
        return False
    if isinstance(dataset, library.IterableDataset):
        return getattr(dataset, "_formatting", None) is None
    return (
        isinstance(dataset, library.Dataset) and dataset.format["type"] is None and not dataset.format["format_kwargs"]
    )


def has_named_sets(data: Any) -> bool:
    """A dict with the key 0 is one dataset."""
    return isinstance(data, dict) and 0 not in data


def check_data(name: str, data: Any) -> None:
    if name in ("eval_dataset", "eval_loader") and has_named_sets(data):
        _check_named_sets(name, data)
        return
    if isinstance(data, list | tuple) and data and isinstance(data[0], DataLoader):
        raise TypeError(f"{name} is a list of loaders. Pass one, or several evaluation sets as a dict by name.")
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise TypeError(f"{name} must be a dataset or an iterable, not {type(data).__name__}.")
    if has_named_sets(data):
        raise TypeError(f"{name} is a dict with the keys {list(data)[:5]}. Pass one dataset, such as data['train'].")
    _refuse_if_prepared(name, data)
    if length_of(data) == 0:
        raise ValueError(f"{name} is empty. With drop_last, a loader needs at least one full batch.")


def _refuse_if_prepared(name: str, data: Any) -> None:
    """One with a state of its own is only warned of: unshuffled and on one process, it does no harm."""
    for each in data.values() if has_named_sets(data) else [data]:
        if getattr(each, "use_stateful_dataloader", None) is False:
            raise TypeError(f"{name} {PREPARED_LOADER}")


def _check_named_sets(name: str, sets: dict[Any, Any]) -> None:
    if not sets or sets.keys() & _COLUMN_NAMES or not all(isinstance(key, str) and key for key in sets):
        raise TypeError(
            f"{name} is a dict with the keys {list(sets)[:5]}. Pass one dataset, or several by name, such as "
            "{'news': news, 'code': code}."
        )
    for key, each in sets.items():
        check_data(f"{name}[{key!r}]", each)


class LazyLoader(Stateful):
    """Holds a loader and its source. A loader that we can build is built when first needed, and again whenever the
    settings that it was built from have changed."""

    def __init__(
        self,
        name: str,
        given: Any,
        build: Callable[[], Any] | None,
        settings: Callable[[], Any],
        make_source: Callable[[Any], Source],
        seed: int,
        samples: Any,
    ) -> None:
        self.samples = samples  # the dataset or sample list that a loader is built from
        self.name = name
        self.build = build
        self._loader = given
        self._settings = settings
        self._built_from: Any = None
        self._make_source = make_source
        self._seed = seed
        self._source: Source | None = None
        self._named_sources: dict[str, Source] = {}
        self._saved: dict[str, Any] = {}
        self.was_replaced = False  # by the script or a hook

    @property
    def exists(self) -> bool:
        return self._loader is not None or self.build is not None

    @property
    def is_given(self) -> bool:
        """Whether the loader is the script's own object."""
        return self._loader is not None and self._built_from is None

    @property
    def given(self) -> Any:
        """What the script has passed: a loader, a dataset or samples. None where the model finds its own data."""
        return self._loader if self.is_given else self.samples

    @property
    def set_names(self) -> list[str]:
        """Empty unless it holds several evaluation sets."""
        return next((list(each) for each in (self._loader, self.samples) if has_named_sets(each)), [])

    def take_over(self, other: "LazyLoader") -> None:
        """Go on with its data, from the present position."""
        self.loader = other._loader
        self.was_replaced = True
        self.samples, self.build, self._settings = other.samples, other.build, other._settings

    def describe(self) -> str:
        """For the start-up summary. It builds nothing: a model's loader has to wait for `on_epoch_start`."""
        if self.set_names:
            return f"eval: {', '.join(self.set_names)}"
        samples = length_of(getattr(self._loader, "dataset", self.samples))
        batches = length_of(self._loader)
        parts = [f"{count:,} {unit}" for count, unit in ((samples, "samples"), (batches, "batches")) if count]
        return f"{self.name.partition('_')[0]}: {' in '.join(parts) or 'length unknown'}"

    @property
    def loader(self) -> Any:
        self._build_if_missing(NO_SIGNALS)
        return self._loader

    @loader.setter
    def loader(self, loader: Any) -> None:
        """Replace the loader. None has it built anew."""
        _refuse_if_prepared(self.name, loader)
        self._saved = dict(self.state_dict()) if self.name == "train_loader" else {}  # an evaluation starts over
        for key in ("order", "used"):  # other batches are no surprise
            self._saved.pop(key, None)
        self.was_replaced |= loader is not None
        self.close()
        self._loader, self._built_from, self._source = loader, None, None
        self._named_sources = {}

    def _build_if_missing(self, signals: Signals) -> None:
        if self._loader is None and self.build is not None:
            with rng.isolated(self._seed):  # a continued run builds it at another moment
                loader = signals.wait_for(self.build)
            check_data(self.name, loader)
            self._loader, self._built_from = loader, self._settings()

    def refresh(self, signals: Signals = NO_SIGNALS) -> None:
        if self._built_from is not None and self._built_from != self._settings():
            self.loader = None
        self._build_if_missing(signals)  # at the point where Coqui's models expect that

    @property
    def source(self) -> Source:
        if self._source is None:
            if not self.exists:
                kind = self.name.partition("_")[0]
                raise ValueError(
                    f"There is no data to {kind} on. Pass {kind}_dataset, {kind}_loader or {kind}_samples."
                )
            self._source = self._make_source(self.loader)
            if self._saved:
                self._source.load_state_dict(self._saved)
        return self._source

    @property
    def sources(self) -> dict[str, Source]:
        """By the name of their set. A single one has the name ""."""
        if not has_named_sets(self.loader):
            return {"": self.source}
        if not self._named_sources:
            self._named_sources = {name: self._make_source(each) for name, each in self.loader.items()}
        return self._named_sources

    def close(self) -> None:
        for each in filter(None, [self._source, *self._named_sources.values()]):
            each.close()

    @property
    def can_be_read_again(self) -> bool:
        return not any(isinstance(each, Iterator) and not has_state(each) for each in (self._loader, self.samples))

    def reset(self) -> None:
        if self._source is not None:
            self._source.rewind()

    def state_dict(self) -> dict[str, Any]:
        return self._saved if self._source is None else self._source.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state
        if self._source is not None:
            self._source.load_state_dict(state)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """A trial only peeks, which moves no position. Loading anew would lose what it read of a generator."""
        yield


_OVERFIT_STEPS_FOR_A_STREAM = 100


def make_source(
    loader: Any, seed: int, processes: Processes, limit: int | None, purpose: str, device: torch.device = rng.CPU
) -> Source:
    return (IndexedSource if is_indexed(loader) else StreamSource)(loader, seed, processes, limit, purpose, device)


class Repeated:
    """A loader's first batch, once for each batch that the loader has."""

    def __init__(self, loader: Any, seed: int, limit: int | None) -> None:
        source = make_source(loader, seed, Processes(), limit, "train")
        with rng.isolated(seed):
            source.start(0)
            self._first = [each.raw for each in source.take(1)]
        self._length = (source.length() or length_of(loader) or _OVERFIT_STEPS_FOR_A_STREAM) if self._first else 0
        source.close()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return (copy.deepcopy(self._first[0]) for _ in range(self._length))
