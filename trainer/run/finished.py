"""Refusing to pass off a finished run as the result of another job, such as the next fold or the next trial."""

import os
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from torch import nn

from trainer.config import TrainerConfig
from trainer.core import storage
from trainer.core.state import RunState
from trainer.core.table import Stateful
from trainer.errors import SettingError, listed
from trainer.optim.optimizer_state import OptimizerState
from trainer.run.control import Control
from trainer.run.datasets import Datasets
from trainer.run.launch import Launch
from trainer.run.length import RunLength
from trainer.settings.privacy import without_secrets

_DECIDING = (
    *("batch_size", "grad_accum_steps", "shuffle", "drop_last", "training_seed", "train_for"),
    *("optimizer", "optimizer_params", "lr", "weight_decay_on", "grad_clip", "on_spike", "optimizer_every"),
    *("lr_scheduler", "lr_scheduler_params", "scheduler_after_epoch"),
    *("mixed_precision", "precision", "master_weights"),
)


_ADDRESS = re.compile(r" at 0x\w+")


def describe_job(
    model: nn.Module, task: object, criteria: Iterable[object], loader: object, base: str
) -> dict[str, int]:
    """A checksum of each thing that decides the weights and is no setting. A later launch may leave out the `base`."""
    texts = {
        "model": repr(model),
        "task": _describe(task),
        "criterion": repr([_describe(each) for each in criteria]),
        "loader's batch_size": repr(getattr(loader, "batch_size", None)),
    }
    texts |= {"restore_path": repr(PurePath(base).parts[-2:])} if base else {}
    return {name: zlib.crc32(_ADDRESS.sub("", text).encode(errors="replace")) for name, text in texts.items()}


def _describe(thing: object) -> str:
    public = {name: value for name, value in getattr(thing, "__dict__", {}).items() if not name.startswith("_")}
    plain = {
        name: value for name, value in public.items() if isinstance(value, int | float | str) and name != "training"
    }
    return f"{getattr(thing, '__name__', type(thing).__name__)} {plain}"


class FinishedRun(Stateful):
    """Knows how this launch differs from the run that it has opened. Its state is the `job`'s description."""

    def __init__(
        self,
        launch: Launch,
        state: RunState,
        length: RunLength,
        datasets: Datasets,
        optimizer_state: OptimizerState,
        job: dict[str, int],
    ) -> None:
        self._job = job
        self._saved_job: dict[str, int] = {}
        self._launch = launch
        self._state = state
        self._length = length
        self._datasets = datasets
        self._optimizer_state = optimizer_state
        self._changed: list[str] | None = None  # None unless a run of an earlier launch is still as it was opened

    def note_changes(self, changes: Mapping[str, tuple[Any, Any]]) -> None:
        """Once the checkpoint is loaded. `changes` has each setting's value there and here."""
        if not (self._launch.is_branching or self._launch.is_throwaway) and self._launch.continues_in_place:
            deciding = [name for name, values in changes.items() if _decides_weights(name, *values)]
            of_job = [name for name, own in self._job.items() if self._saved_job.get(name, own) != own]
            self._changed = [*(deciding or self._optimizer_state.changed), *of_job]
            self._changed += [name for name in ("epochs", "max_updates") if name in changes and self._is_past(name)]

    def _is_past(self, limit: str) -> bool:
        done = self._state.epoch if limit == "epochs" else self._state.updates_done
        return done > (getattr(self._launch.config, limit) or done)

    def refuse_another_job(self, control: Control) -> None:
        """Before `fit` writes anything."""
        changed = self._changed
        if changed is None or not self._state.is_recorded:
            return
        self._launch.processes.meet("fit")
        if self._length.reached_setting() is None and not control.has_reached_limit():
            self._changed = None
            return
        if kind := self._datasets.changed_data():
            changed = [f"{kind} data", *changed]
        if changed:
            self._launch.release_folder()
            raise SettingError(
                f"The run {storage.without_credentials(self._launch.open_folder().path)} is finished, and this job "
                f"differs from it in its {listed(changed)}. Nothing would be trained, and the weights would be that "
                "run's. Give each job a run_name of its own, or raise the limit to train on. To evaluate or export "
                "that run, leave out fit."
            )

    def state_dict(self) -> dict[str, int]:
        return self._saved_job | self._job

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._saved_job = state


def _decides_weights(name: str, before: Any, now: Any) -> bool:
    """Any field of a subclass may, unless it is a secret, a number of workers, or a path that has only moved."""
    field = name.partition(".")[0]
    if field in TrainerConfig.__dataclass_fields__ or field in _DECIDING:
        return field in _DECIDING
    if not (isinstance(before, str) and isinstance(now, str)):
        return "workers" not in name
    has_moved = os.path.exists(now) and PurePath(before).name == PurePath(now).name
    return not has_moved and without_secrets(before, name) != without_secrets(now, name)
