"""Writing checkpoints and best models, and deciding which of them stay."""

import datetime
import logging
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

import torch

from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints import shards
from trainer.checkpoints.format import BEST_FILE, FORMAT_VERSION, numbered_files
from trainer.checkpoints.run_folder import RunFolder
from trainer.checkpoints.writer import Writer
from trainer.config import TrainerConfig, quick_view
from trainer.core import storage
from trainer.core.batches import leaves
from trainer.core.parts import Stateful
from trainer.errors import CheckpointError
from trainer.parallel.processes import Processes

log = logging.getLogger("trainer")

_FAILURES_THAT_END_A_RUN = 3


class CheckpointStore(Stateful):
    """The run's checkpoint files and its best result. It removes only files that it wrote, after a newer one."""

    def __init__(
        self, folder: RunFolder, config: TrainerConfig, processes: Processes, sharded: bool, flush: Callable[[], None]
    ) -> None:
        self._folder = folder
        self._config = quick_view(config)
        self._processes = processes
        self._sharded = sharded
        self._flush_logs = flush
        self.writer = Writer()
        self.best: dict[str, Any] | None = None  # name, mode, value, step, epoch and file
        self.must_be_finite: list[str] = []
        self.pinned: str | None = None  # the path of a file that is about to be loaded, and is not pruned
        self._own: dict[str, str | None] = {}  # the files that this run wrote, each with its folder of shards
        self._finished: deque[tuple[str, BaseException | None]] = deque()
        self._failures_in_a_row = 0
        self._optimizers_were_finite = True
        self._last_save = monotonic()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "files": dict(self._own)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self._own = state["best"], dict(state["files"])

    @property
    def best_path(self) -> str | None:
        path = self._folder.file(BEST_FILE)
        return path if self.best and self.best["file"] and storage.is_file(path) else None

    def clock_says_save(self) -> bool:
        minutes = self._config.save_minutes
        return bool(minutes and monotonic() - self._last_save >= 60 * minutes)

    def save(self, name: str, state: dict[str, Any], prune: bool, best: dict[str, Any] | None = None) -> None:
        """Start writing. With `best`, the file becomes the best model."""
        self.writer.wait()
        step = state["step"]
        shard_folder = self._processes.broadcast(shards.folder_name(step)) if self._sharded else None
        earlier_best, replaced_shards = self.best, self._own.get(name)
        self.best = {**best, "file": name} if best else self.best
        self._own[name] = shard_folder
        self._last_save = self._last_save if best else monotonic()
        date = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        state = {"format_version": FORMAT_VERSION, **state, "date": date, "keeper": self.state_dict()}
        if shard_folder is not None:
            state = shards.save(state, self._folder.path, shard_folder)
        if not self._processes.is_main:
            return
        snapshot = state if self._sharded else self.writer.snapshot(state)

        def job() -> None:
            try:
                self._check_health(snapshot)
                self._flush_logs()  # first, so that the logs of a killed run reach as far as its checkpoint
                checkpoint_format.write_encoded(self._folder.file(name), snapshot)
                if best:
                    storage.copy(self._folder.file(name), self._folder.file(BEST_FILE))
            except BaseException as error:
                self.best = earlier_best
                self._finished.append((name, error))
                return
            self._check_optimizers(name, snapshot)
            self._tidy(name, step, prune, replaced_shards)
            self._finished.append((name, None))

        self.writer.start(job)

    def _check_health(self, snapshot: dict[str, Any]) -> None:
        for name in self.must_be_finite if self._config.on_nonfinite != "off" else ():
            weight = snapshot["model"].get(name)
            if isinstance(weight, torch.Tensor) and not is_finite(weight):
                raise CheckpointError(
                    f"Step {snapshot['step']} was not saved: {name} holds non-finite values. Continue from an earlier "
                    "checkpoint, with a lower lr or with grad_clip."
                )

    def _check_optimizers(self, name: str, snapshot: dict[str, Any]) -> None:
        """A finite gradient can overflow a moment, and its weights never move again. The files from before stay."""
        tensors = [each for each in leaves(snapshot["optimizer"]) if isinstance(each, torch.Tensor)]
        dense = [each for each in tensors if each.is_floating_point() and each.layout == torch.strided]
        are_finite = self._config.on_nonfinite == "off" or all(is_finite(each) for each in dense if each.itemsize > 1)
        if self._optimizers_were_finite and not are_finite:
            log.warning(
                "At step %d the optimizer's state holds non-finite values, as a huge gradient leaves them, and some "
                "weights may no longer learn. The earlier checkpoints are kept for good: continue from one, with "
                "grad_clip.",
                snapshot["step"],
            )
            self._own = {other: folder for other, folder in self._own.items() if other == name}
        self._optimizers_were_finite = are_finite

    def _tidy(self, written: str, step: int, prune: bool, replaced_shards: str | None) -> None:
        kind = written.rpartition("_")[0]
        keep = self._config.save_n_checkpoints if kind == "checkpoint" else None if self._config.save_all_best else 1
        try:
            if replaced_shards:
                storage.remove(self._folder.file(replaced_shards))
            present = numbered_files(self._folder.path, kind)
            own = [name for number, name in present if name in self._own and number <= step]
            gone = {name for name in self._own if name.startswith(kind)} - {name for _, name in present}
            surplus = [name for name in own[keep:] if self._folder.file(name) != self.pinned] if prune and keep else []
            for name in [*surplus, *gone]:
                for each in filter(None, (name, self._own[name])):
                    storage.remove(self._folder.file(each))
                self._own = {other: folder for other, folder in self._own.items() if other != name}
        except Exception as error:
            log.warning("An old checkpoint could not be removed: %s", error)

    @property
    def has_news(self) -> bool:
        return bool(self._finished)

    def collect(self, wait: bool = False, insist: bool = False) -> list[str]:
        """The checkpoints completed since the last call. A failure is a warning, unless it repeats or `insist`."""
        if wait:
            self.writer.wait()
        completed = []
        while self._finished:
            name, error = self._finished.popleft()
            self._failures_in_a_row = self._failures_in_a_row + 1 if error else 0
            if error is None:
                completed += [self._folder.file(name)] if name.startswith("checkpoint") else []
            elif (insist and not self._finished) or self._failures_in_a_row >= _FAILURES_THAT_END_A_RUN:
                self._failures_in_a_row = 0
                raise error
            else:
                log.error("Saving failed, and training goes on. %s", error)
        return completed

    def set_aside_later(self, step: int, log_files: list[str]) -> None:
        """A run that goes on from an earlier step must not be mistaken for its old future, nor destroy it."""
        folder = self._folder
        later = [name for number, name in numbered_files(folder.path) if number > step]
        names = storage.names(folder.path)
        if later:
            aside = f"superseded-{datetime.datetime.now():%Y-%m-%d-%H%M%S}"
            for name in (name for name in log_files if name in names):
                storage.copy(folder.file(name), folder.file(f"{aside}/{name}"))
            later += [name for name in names if (match := shards.FOLDER.fullmatch(name)) and int(match[1]) > step]
            for name in later:
                storage.move(folder.file(name), folder.file(f"{aside}/{name}"))
            if any(name.startswith("best_model") for name in later):
                storage.remove(folder.file(BEST_FILE))  # a copy of one of them
            self.point_at_best()
            if self.best and self.best["file"] and not self.best_path:
                log.warning(
                    "The best model up to here, of step %s, was replaced by a later one, so there is no best_model.pth "
                    "until the run improves on it. Set save_all_best to keep each.",
                    self.best["step"],
                )
            log.info("Files from after step %d were moved to %s.", step, aside)
        for name in names:  # left by a job that was killed before it wrote the file that refers to them
            if shards.FOLDER.fullmatch(name) and name not in self._own.values() and int(name.split("_")[1]) > step:
                storage.remove(folder.file(name))

    def point_at_best(self) -> None:
        """Make `best_model.pth` the recorded best, after going back to a point at which that was another one."""
        source = self._folder.file(self.best["file"]) if self.best and self.best["file"] else None
        if source and storage.is_file(source) and source != self._folder.file(BEST_FILE):
            storage.copy(source, self._folder.file(BEST_FILE))


def is_finite(tensor: torch.Tensor) -> bool:
    # A sum needs no temporary of the tensor's size, and is finite in nearly every healthy case.
    return bool(tensor.sum().isfinite()) or bool(tensor.isfinite().all())
