"""One view of whatever a path names: a run folder, a checkpoint of ours or Coqui's, a saved model or bare weights."""

import functools
from typing import Any

import torch

from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints import shards
from trainer.checkpoints.run_folder import CONFIG_FILE, LAUNCH_FILE, recorded_in
from trainer.core import storage
from trainer.core.events import Event, read_events
from trainer.export import hub
from trainer.export import weights as export_weights
from trainer.logging.files import JSONL_FILE, Row, read_rows

_COMMON_KEYS: dict[str, Any] = {
    "model": dict,
    "config": dict,
    "optimizer": dict | list,
    "scheduler": dict | list,
    "step": int,
    "epoch": int,
    "date": str,
    "model_loss": dict | float,
}


class Run:
    """The checkpoint is read when first needed, so a run that has not saved yet can still be plotted."""

    def __init__(self, path: str, prefer_best: bool = False) -> None:
        self.name = storage.without_credentials(storage.split(path)[1])
        self.path = hub.fetch_weights(path) if path.startswith(hub.PREFIX) else storage.normalise(path)
        self.is_folder = not storage.is_file(self.path)
        self._prefer_best = prefer_best

    @functools.cached_property
    def has_only_logs(self) -> bool:
        """A run that ended before it saved, as a pruned trial does."""
        is_run = self.is_folder and storage.is_file(storage.join(self.path, LAUNCH_FILE))
        return is_run and not any(name.endswith(".pth") for name in storage.names(self.path))

    def read_logs_if_that_is_all(self) -> None:
        """For commands that can do without weights."""
        if self.has_only_logs:
            self.file = self.path
            settings = {"config": recorded_in(self.path, CONFIG_FILE), "launch": recorded_in(self.path, LAUNCH_FILE)}
            self.saved = {"model": {}, "step": max((row["step"] for row in self.rows), default=0), **settings}

    def leave_shards_on_disk(self) -> bool:
        """For a command that needs a tensor at a time. Returns whether the checkpoint has any."""
        if export_weights.find(self.file) or not any(map(shards.FOLDER.fullmatch, storage.names(self._beside))):
            return False
        saved = checkpoint_format.read(self.file, with_shards=False, mapped=True)
        if saved.get("shards"):
            self.saved = shards.left_on_disk(saved, self._beside)
        return bool(saved.get("shards"))

    @property
    def _beside(self) -> str:
        return storage.split(self.file)[0]

    @functools.cached_property
    def file(self) -> str:
        return export_weights.find(self.path) or checkpoint_format.locate(self.path, self._prefer_best)

    @functools.cached_property
    def saved(self) -> dict[str, Any]:
        if export_weights.find(self.file):
            return {"model": export_weights.read(self.file)}
        saved = checkpoint_format.read(self.file)
        if not any(map(torch.is_tensor, saved["model"].values())):
            raise checkpoint_format.DamagedError(f"{self.file} is not a checkpoint: it holds no model weights.")
        if "format_version" in saved:
            return saved
        # Another program's file may use our other keys for something else.
        return {key: saved[key] for key, kind in _COMMON_KEYS.items() if isinstance(saved.get(key), kind)}

    @property
    def folder(self) -> str | None:
        """The run folder with the logs. A file that was saved or copied elsewhere has none."""
        if self.is_folder:
            return self.path
        folder, name = storage.split(self.path)
        is_ours = checkpoint_format.NUMBERED.fullmatch(name) or name == checkpoint_format.BEST_FILE
        return folder if is_ours and storage.is_file(storage.join(folder, CONFIG_FILE)) else None

    def part(self, key: str) -> dict[str, Any]:
        """A mapping in the checkpoint, empty if this kind of file lacks it."""
        value = self.saved.get(key)
        return value if isinstance(value, dict) else {}

    @property
    def history(self) -> list[dict[str, Any]]:
        return [*self.part("about_model").get("earlier_history", ()), *self.part("state").get("history", ())]

    @property
    def rows(self) -> list[Row]:
        """The logged records: all of a folder's, and for a checkpoint those up to its step."""
        rows = read_rows(storage.join(self.folder, JSONL_FILE)) if self.folder else []
        return rows if self.is_folder else [row for row in rows if row["step"] <= self.saved.get("step", 0)]

    @property
    def events(self) -> list[Event]:
        """Likewise."""
        events = read_events(self.folder) if self.folder else []
        return events if self.is_folder else [each for each in events if each["step"] < self.saved.get("step", 0)]


def open_runs(paths: list[str]) -> list[Run]:
    """Runs with names that tell them apart."""
    runs = [Run(path) for path in paths]
    if len({run.name for run in runs}) < len(runs):
        for run in runs:
            run.name = f"{storage.split(storage.split(run.path)[0])[1]}/{run.name}"
    if len({run.name for run in runs}) < len(runs):
        for number, run in enumerate(runs, 1):
            run.name += f" ({number})"
    return runs
