"""From the data arguments of a trainer to its loaders."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from trainer.context import RunContext
from trainer.core import batches, rng
from trainer.core.methods import weakly
from trainer.data.indexed import is_indexed
from trainer.data.loaders import (
    PREPARED_LOADER,
    AsStream,
    LazyLoader,
    Repeated,
    check_data,
    has_named_sets,
    make_source,
)
from trainer.data.rollouts import Rollouts, RolloutSource
from trainer.data.source import Source
from trainer.data.stream import StreamSource
from trainer.errors import SettingError
from trainer.run.data_record import DataRecord
from trainer.run.launch import Launch
from trainer.settings.values import as_data

log = logging.getLogger("trainer")

_DATASET_SETTINGS = {
    "train": ("batch_size", "shuffle", "drop_last", "num_loader_workers"),
    "eval": ("eval_batch_size", "num_eval_loader_workers"),
}


class GivenData(NamedTuple):
    """The three forms in which training or evaluation data can be passed. At most one is not None."""

    dataset: Any
    loader: Any
    samples: Any

    def by_argument(self, kind: str) -> dict[str, Any]:
        return {f"{kind}_{form}": value for form, value in zip(self._fields, self, strict=True)}


class Datasets:
    """Owns the two loader slots. It reads datasets from the trainer and builds through it, so that changes apply."""

    generating: Callable[[], contextlib.AbstractContextManager[None]]  # the engine's, once that is built

    def __init__(
        self, run: RunContext, launch: Launch, train: GivenData, evaluation: GivenData, model_has_loaders: bool
    ) -> None:
        self._trainer: Callable[[], Any] = run.trainer
        self._run = run
        self._launch = launch
        self._args = launch.args
        self._config = launch.config
        self._model_has_loaders = model_has_loaders
        self._notices = run.notices
        self.unread_settings: dict[str, str] = {}  # each with the reason
        for name, given in (train.by_argument("train") | evaluation.by_argument("eval")).items():
            self._check(name, given)
        model_has_data = all(each is None for each in train)
        self.train = self._slot("train", train, model_has_data)
        self.eval = self._slot("eval", evaluation, model_has_data)
        # A check must find changed data, and a replay says by itself whether the step came out as recorded.
        accepts = self._args.accept_changed_data if launch.probe is None else bool(launch.probe.run)
        self.record = DataRecord(self.train, self.eval, launch.processes, accepts)

    def changed_data(self) -> str | None:
        """Which data differs from the checkpoint's: "training", else "evaluation". Every process must call it.

        None if it is the same, is not known or is accepted, and once the run has gone on.
        """
        return None if self.record.accepts else next(iter(self.record.changes()), None)

    def _slot(self, kind: str, given: GivenData, model_has_data: bool) -> LazyLoader:
        dataset, loader, samples = given
        if isinstance(dataset, DataLoader | Rollouts):
            dataset, loader = None, dataset
        build: Callable[[], Any] | None = None
        settings = weakly(self._all_settings)
        if loader is not None:
            self.unread_settings |= dict.fromkeys(_DATASET_SETTINGS[kind], f"the script has built the {kind}_loader")
        elif dataset is not None:
            if not getattr(self._config, size := _DATASET_SETTINGS[kind][0]) and (
                kind == "train" or self._config.run_eval
            ):
                raise SettingError(f"{size} must be at least 1 for a {kind}_dataset.")
            build = functools.partial(weakly(self._from_dataset), kind)
            settings = functools.partial(weakly(self._dataset_settings), kind)
        elif self._model_has_loaders and (samples is not None or model_has_data):
            build = functools.partial(weakly(self._from_samples), kind)
        source = functools.partial(weakly(self._source), purpose=kind)
        seed = rng.derive_seed(self._config.training_seed, kind)
        return LazyLoader(
            f"{kind}_loader", loader, build, settings, source, seed, samples if dataset is None else dataset
        )

    def assign(self, kind: str, form: str, value: Any) -> None:
        """The script has replaced the trainer's dataset or samples."""
        slot, name = self.train if kind == "train" else self.eval, f"{kind}_{form}"
        if slot.is_given and not isinstance(value, DataLoader):
            if value is not None and value is not getattr(slot.loader, "dataset", None):
                log.warning("The trainer's %s has no effect beside its %s. Assign that instead.", name, slot.name)
        elif value is not slot.samples and (form == "dataset" or self._model_has_loaders):
            self._check(name, value)
            given = GivenData(value, None, None) if form == "dataset" else GivenData(None, None, value)
            slot.take_over(self._slot(kind, given, model_has_data=False))

    def _check(self, name: str, given: Any) -> None:
        if given is not None:
            check_data(name, given)
            if name.endswith("samples") and not self._model_has_loaders:
                raise SettingError(f"{name} is for a model with get_data_loader. Pass a dataset or a loader.")

    def _from_dataset(self, kind: str) -> Any:
        create, given = (
            getattr(self._trainer(), f"create_{kind}_dataloader"),
            getattr(self._trainer(), f"{kind}_dataset"),
        )
        if has_named_sets(given):
            return {name: each if isinstance(each, DataLoader) else create(each) for name, each in given.items()}
        return create(given)

    def _from_samples(self, kind: str) -> Any:
        samples, limit = getattr(self._trainer(), f"{kind}_samples"), self._args.small_run
        samples = samples[:limit] if limit and isinstance(samples, list | tuple) else samples
        return getattr(self._trainer(), f"get_{kind}_dataloader")(samples, verbose=self._launch.processes.is_main)

    def _dataset_settings(self, kind: str) -> object:
        values = [getattr(self._config, name) for name in _DATASET_SETTINGS[kind]]
        return values, self._args.small_run, id(self._trainer().data_collator)

    def _all_settings(self) -> object:
        """A model that builds its own loader may have read any of them."""
        return as_data(self._config), self._args.small_run

    def _source(self, loader: Any, purpose: str, whole: bool = False) -> Source:
        if isinstance(loader, Rollouts):
            prompts = self._source(loader.prompts, purpose, whole)
            return RolloutSource(loader, prompts, self._run, weakly(self._generating), purpose)
        if getattr(loader, "use_stateful_dataloader", None) is True:
            self._notices.warn("The %s loader %s", purpose, PREPARED_LOADER)
        seed = self._config.training_seed
        if purpose == "predict" and _draws_elsewhere(loader):
            seed = self._launch.processes.broadcast(int(torch.randint(2**62, ())))
        limit = None if whole else self._args.small_run
        if purpose == "train" and self._args.overfit_batch:
            loader, limit = Repeated(loader, seed, limit), None
        source = make_source(loader, seed, self._launch.processes, limit, purpose, self._launch.device)
        if purpose == "train":
            source.on_other_pass = weakly(self.record.refuse_other_pass)
        if isinstance(source, StreamSource) and purpose == "train" and self._launch.has_old_maths:
            source.compares_workers = isinstance(getattr(loader, "dataset", None), AsStream)
        if self._config.on_bad_sample == "skip" and purpose != "predict" and not isinstance(loader, list | Repeated):
            source.skip_bad_samples()
        return source

    def _generating(self) -> contextlib.AbstractContextManager[None]:
        return self.generating()

    def sources_for(self, data: Any) -> dict[str, Source]:
        """For the set or sets that are passed to `evaluate`."""
        if not has_named_sets(data):
            return {"": self.source_for(data, "eval")}
        check_data("eval_dataset", data)
        return {name: self.source_for(each, "eval") for name, each in data.items()}

    def source_for(self, data: Any, purpose: str) -> Source:
        """For data that is passed to `evaluate` or `predict`."""
        check_data("The dataset", data)
        with rng.isolated(self._config.training_seed):
            if isinstance(data, list) and self._model_has_loaders and self._trainer().train_dataset is None:
                data = self._trainer().get_eval_dataloader(data, verbose=False)
            elif not isinstance(data, DataLoader):
                data = self._trainer().create_eval_dataloader(data)
                if purpose == "predict" and getattr(data, "collate_fn", None) is batches.collate:
                    data.collate_fn = batches.collate_for_prediction
        return self._source(data, purpose, whole=True)

    def limit_samples(self, size: int | None) -> None:
        """Change `small_run`."""
        if size != self._args.small_run:
            self._args.small_run = size
            for slot in (self.train, self.eval):
                slot.loader = None if slot.build else slot.loader


def _draws_elsewhere(loader: Any) -> bool:
    """Whether its samples' random augmentation follows from a seed, and not from the generators as they stand."""
    return not is_indexed(loader) or loader.num_workers > 0
