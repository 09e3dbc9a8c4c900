"""Refusing to pass off a finished run as the result of another job, such as the next fold or the next trial."""

import os
from collections.abc import Mapping
from typing import Any

from trainer.config import TrainerConfig
from trainer.core import storage
from trainer.core.state import RunState
from trainer.errors import SettingError, listed
from trainer.optim.optimizer_state import OptimizerState
from trainer.run.control import Control
from trainer.run.datasets import Datasets
from trainer.run.launch import Launch
from trainer.run.length import RunLength

_DECIDING = (
    *("batch_size", "grad_accum_steps", "shuffle", "drop_last", "training_seed", "train_for"),
    *("optimizer", "optimizer_params", "lr", "weight_decay_on", "grad_clip", "on_spike"),
    *("lr_scheduler", "lr_scheduler_params", "scheduler_after_epoch"),
    *("mixed_precision", "precision", "master_weights"),
)


class FinishedRun:
    """Knows how this launch differs from the run that it has opened."""

    def __init__(
        self,
        launch: Launch,
        state: RunState,
        length: RunLength,
        control: Control,
        datasets: Datasets,
        optimizer_state: OptimizerState,
    ) -> None:
        self._launch = launch
        self._state = state
        self._length = length
        self._control = control
        self._datasets = datasets
        self._optimizer_state = optimizer_state
        self._changed: list[str] | None = None  # None unless a run of an earlier launch is still as it was opened

    def note_changes(self, changes: Mapping[str, tuple[Any, Any]]) -> None:
        """Once the checkpoint is loaded. `changes` has each setting's value there and here."""
        if not (self._launch.is_branching or self._launch.is_throwaway) and self._launch.continues_in_place:
            deciding = [name for name, (_, value) in changes.items() if _decides_weights(name, value)]
            self._changed = deciding or self._optimizer_state.changed
            self._changed += [name for name in ("epochs", "max_updates") if name in changes and self._is_past(name)]

    def _is_past(self, limit: str) -> bool:
        done = self._state.epoch if limit == "epochs" else self._state.updates_done
        return done > (getattr(self._launch.config, limit) or done)

    def refuse_another_job(self) -> None:
        """Before `fit` writes anything."""
        changed = self._changed
        if changed is None or not self._state.is_recorded:
            return
        if self._length.reached_setting() is None and not self._control.has_ended():
            self._changed = None
            return
        if kind := self._datasets.changed_data():
            changed = [f"{kind} data", *changed]
        if changed:
            self._launch.release_folder()
            raise SettingError(
                f"The run {storage.without_credentials(self._launch.open_folder().path)} is finished, and this job "
                f"differs from it in its {listed(changed)}. Nothing would be trained, and the weights would be that "
                "run's. Give each job a run_name of its own, or raise the limit to train on."
            )


def _decides_weights(name: str, value: Any) -> bool:
    """Any field of a subclass may. For one that says where files are, the data tells."""
    field = name.partition(".")[0]
    if field in TrainerConfig.__dataclass_fields__ or field in _DECIDING:
        return field in _DECIDING
    return not (isinstance(value, str) and os.path.exists(value))
