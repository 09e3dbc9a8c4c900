"""Which data a run has, so that a later launch can tell whether it was given the same."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, SubsetRandomSampler

from trainer.core.state import Phase, RunState
from trainer.core.table import Stateful
from trainer.data.content import Content
from trainer.data.loaders import LazyLoader, has_named_sets
from trainer.data.source import has_state, samplers_of
from trainer.errors import DataError, listed
from trainer.parallel.processes import Processes

log = logging.getLogger("trainer")

TRAINING, EVALUATION = "training", "evaluation"


class _Given:
    """A slot's data as the trainer was given it, before anything has read it."""

    def __init__(self, slot: LazyLoader, is_restored: bool) -> None:
        self._slot = slot
        self._is_restored = is_restored  # data that has a state gets that back, and may get its content from it
        self._first = content = Content(self._datasets())
        self._files = {column: [content.roots[column], each] for column, each in content.file_sums().items()}
        self.unsteady: set[str] = set()  # columns that have changed during the run: a cache, or data that was replaced

    def _datasets(self) -> dict[str, Any]:
        given = self._slot.given
        sets = given if has_named_sets(given) else {"data": given}
        datasets: dict[str, Any] = {} if given is None else {"the sets": [name.encode() for name in sorted(sets)]}
        for name, each in sets.items():
            is_loader = self._slot.is_given or isinstance(each, DataLoader)
            dataset = getattr(each, "dataset", each) if is_loader else each
            if not (self._is_restored and has_state(dataset)):
                datasets[name] = dataset
            for sampler in samplers_of(each) if is_loader else ():
                if isinstance(sampler, SubsetRandomSampler | list | range):
                    indices: Any = getattr(sampler, "indices", sampler)
                    datasets[f"{name}.sampler"] = indices if self._is_restored else np.sort(indices)
        return datasets

    def record(self) -> dict[str, Any]:
        first, now = self._first.sums, Content(self._datasets(), self._first).sums
        self.unsteady |= {column for column, _ in now.items() ^ first.items()}
        steady = {column: each for column, each in first.items() if column not in self.unsteady}
        return {"sums": steady, "files": self._files, "unsteady": sorted(self.unsteady)}


def _differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> set[str]:
    """Among the columns that both have. Files that lie under another root must be the same files."""
    common = saved["sums"].keys() & now["sums"].keys()
    found = {column for column in common if saved["sums"][column] != now["sums"][column]}
    for column in common & saved["files"].keys() & now["files"].keys():
        (old_root, old_sum), (root, files_sum) = saved["files"][column], now["files"][column]
        if old_root != root and old_sum != files_sum:
            found.add(column)
    return found


def _are_alike(records: Sequence[Mapping[str, Any]]) -> bool:
    return not any(_differences(records[0], each) for each in records[1:])


class DataRecord(Stateful):
    """Each process has its own. Until `check` has passed, it hands the checkpoint's record on as it was."""

    def __init__(self, train: LazyLoader, evaluation: LazyLoader, processes: Processes, accepts: bool) -> None:
        self._train = train
        self._given = {TRAINING: _Given(train, is_restored=True), EVALUATION: _Given(evaluation, is_restored=False)}
        self._processes = processes
        self.accepts = accepts
        self._saved: dict[str, Any] | None = None
        self._is_resharded = False
        self._was_replaced = False  # the training data, in an earlier launch
        self._has_trained = False

    def changes(self) -> dict[str, set[str]]:
        """The columns that differ from the checkpoint's on any process, by the kind of data. All must call it."""
        if self._saved is None:
            return {}
        changes = {}
        for kind, given in self._given.items():
            record = given.record()
            own = _differences(self._saved[kind], record) if kind in self._saved else set()
            has_shares = self._is_resharded and not _are_alike(self._processes.gather(record))
            if (columns := set().union(*self._processes.gather(own))) and not has_shares:
                changes[kind] = columns
        return changes

    def check(self, state: RunState) -> bool:
        """Before the run goes on: refuse other data. Returns whether it goes on with other evaluation data."""
        changes = self.changes()
        is_within_epoch = state.phase == Phase.TRAINING and state.steps_done > state.steps_before_epoch
        if changes and not self.accepts and (EVALUATION in changes or is_within_epoch):
            raise DataError(_refusal(changes))
        for kind in changes:
            log.info("Changed on continuing: the %s data.", kind)
        self._saved = None
        self._has_trained = True
        return EVALUATION in changes

    def refuse_other_pass(self, cause_and_remedy: str) -> None:
        """The part of the epoch that the checkpoint has behind it is not what this launch would have trained on."""
        if not (self.accepts or self._was_replaced or self._train.was_replaced):
            raise DataError(f"{cause_and_remedy} To go on all the same, pass --accept_changed_data.")
        log.info("Changed on continuing: the batches of this epoch. Its rest may repeat or miss samples.")

    def state_dict(self) -> dict[str, Any]:
        if self._saved is not None:
            return self._saved
        records = {kind: given.record() for kind, given in self._given.items()}
        return {**records, "replaced": self._was_replaced or self._train.was_replaced}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state
        self._is_resharded = False
        self._was_replaced = state["replaced"]
        for kind in self._given.keys() & state.keys():
            self._given[kind].unsteady |= set(state[kind]["unsteady"])

    def reshard(self, states: Sequence[dict[str, Any]], rank: int) -> None:
        """Shares that the script deals out to the processes cannot be compared with those of another number."""
        shared = [kind for kind in self._given if all(kind in each for each in states)]
        alike = {kind: states[0][kind] for kind in shared if _are_alike([each[kind] for each in states])}
        self.load_state_dict({**alike, "replaced": states[0]["replaced"]})
        self._is_resharded = True

    def reset(self) -> None:
        """A run that goes back, as in a rollback, keeps the data that it has trained on in this launch."""
        self.accepts |= self._has_trained

    @contextmanager
    def undone(self) -> Iterator[None]:
        """A trial changes no record."""
        yield


def _refusal(changes: Mapping[str, set[str]]) -> str:
    what = " and ".join(f"the {kind} data (in {listed(columns, 3)})" for kind, columns in changes.items())
    harm = (
        "Samples that it has trained on may now be held out, and its results so far cannot be compared with new ones."
        if EVALUATION in changes
        else "It stands within an epoch, whose rest would repeat or miss samples."
    )
    return (
        f"This launch differs from the checkpoint in {what}. {harm} If the data is split or listed at random, seed or "
        "sort that. For a new run, give another run_name. To go on with this data, pass --accept_changed_data."
    )
