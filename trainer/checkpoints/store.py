"""Writing checkpoints and best models, and deciding which of them stay."""

import datetime
import logging
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from torch import nn

from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints import ranking, shards
from trainer.checkpoints.format import BEST_FILE, FORMAT_VERSION, numbered_files
from trainer.checkpoints.health import HealthCheck
from trainer.checkpoints.lock import TakenOverError
from trainer.checkpoints.outbox import Outbox, stored_at
from trainer.checkpoints.run_folder import RunFolder
from trainer.checkpoints.writer import Writer
from trainer.config import TrainerConfig
from trainer.core import storage
from trainer.core.table import Stateful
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
        self._config = config
        self._processes = processes
        self._sharded = sharded
        self._writers = processes.for_another_thread() if sharded else Processes()  # all who have a part to write
        self._flush_logs = flush
        self.writer = Writer()
        self.best: dict[str, Any] | None = None  # name, mode, value, step, epoch and file
        self._health = HealthCheck()
        self.pinned: str | None = None  # the path of a file that is about to be loaded, and is not pruned
        self.protected: set[str] = set()  # the names of further checkpoints that stay
        self._own: dict[str, str | None] = {}  # the files that this run wrote, each with its folder of shards
        self._finished: deque[tuple[str, BaseException | None]] = deque()
        self._failures_in_a_row = 0
        self._has_overflowed = False
        self._outage: Exception | None = None  # why files wait in the outbox
        self._last_save = monotonic()

    def state_dict(self) -> dict[str, Any]:
        files = {"files": dict(self._own), "protected": sorted(self.protected)}
        return {"best": self.best, **files, "non_finite": self._health.by_design}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self._own = state["best"], dict(state["files"])
        self._health.by_design = state.get("non_finite", self._health.by_design)

    @property
    def best_path(self) -> str | None:
        if not (self.best and self.best["file"]):
            return None
        path = self.path_of(BEST_FILE)
        return path if self._outage or storage.is_file(path) else None

    def path_of(self, name: str) -> str:
        return stored_at(self._folder.path, name)

    def clock_says_save(self) -> bool:
        minutes = self._config.save_minutes
        return bool(minutes and monotonic() - self._last_save >= 60 * minutes)

    def save(self, name: str, state: dict[str, Any], prune: bool, best: dict[str, Any] | None = None) -> None:
        """Start writing. `best` is the new record of the best models, which this file is among."""
        self.writer.wait()
        step = state["step"]
        shard_folder = self._processes.broadcast(shards.folder_name(step)) if self._sharded else None
        earlier_best = self.best
        self.best = best or self.best
        needed = [*ranking.files(self.best), *self.protected]
        is_best = bool(best and best["file"] == name)
        self._own[name] = shard_folder
        self._last_save = self._last_save if best else monotonic()
        date = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        state = {"format_version": FORMAT_VERSION, **state, "date": date, "keeper": self.state_dict()}

        def fail(error: BaseException) -> None:
            self.best = earlier_best
            if self._processes.is_main:
                self._finished.append((name, error))

        if not (self._processes.is_main or self._sharded):
            return
        snapshot = self.writer.snapshot(state)

        def job() -> None:
            try:
                self._check_health(snapshot, name)
                contents = snapshot
                if shard_folder is not None:
                    contents = shards.save(snapshot, self._folder.path, shard_folder, self._writers)
                if not self._processes.is_main:
                    return
                self._flush_logs()  # first, so that the logs of a killed run reach as far as its checkpoint
                self._write(name, is_best, lambda path: checkpoint_format.write_encoded(path, contents))
            except BaseException as error:
                fail(error)
                return
            self._tidy(name.rpartition("_")[0], step, prune, needed)
            self._finished.append((name, None))

        self.writer.start(job)

    def _write(self, name: str, is_best: bool, write: Callable[[str], None]) -> None:
        """To the run folder, or to the outbox if that is at a URL which does not answer."""

        def write_in(folder: RunFolder | Outbox) -> None:
            write(folder.file(name))
            if is_best:
                storage.copy(folder.file(name), folder.file(BEST_FILE))

        if (outbox := self._folder.outbox) is None or self._sharded:
            self._send_waiting()
            write_in(self._folder)
            return
        try:
            self._send_waiting()
            write_in(self._folder)
        except TakenOverError:
            raise
        except Exception as error:
            write_in(outbox)
            for path in self._folder.local_logs():
                storage.copy(path, outbox.file(path.name))
            if self._outage is None:
                log.warning(
                    "The store does not answer (%s). Checkpoints are kept in %s, and sent once it does.",
                    error.__cause__ or error,
                    outbox.path,
                )
            self._outage = error

    def answers(self) -> bool:
        """Whether the run's files can be read now."""
        self.writer.wait()
        try:
            self._send_waiting()
        except Exception:  # a store's library has errors of its own
            return False
        return True

    def _send_waiting(self) -> None:
        self._folder.confirm_owner()
        if self._outage is not None and self._folder.outbox is not None:
            self._folder.outbox.send()
            self._outage = None
            log.info("The store answers again, and has been sent the checkpoints that were waiting.")

    def deliver(self) -> None:
        """As the run ends. This machine may be gone soon, so a file that is still waiting is an error."""
        try:
            if self._outage is not None:
                self._send_waiting()
        except TakenOverError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"The store does not answer ({error}). The last checkpoints are in "
                f"{self._folder.outbox and self._folder.outbox.path}. Continue the run on this machine to send them."
            ) from error

    def watch_health(self, model: nn.Module, state: dict[str, Any]) -> None:
        self.writer.wait()
        self._health.watch(model, state, self._writers.gather)

    def check_health(self, state: dict[str, Any]) -> None:
        """Of a state that is not being saved."""
        self.writer.wait()
        self._check_health(state, None)

    def _check_health(self, state: dict[str, Any], name: str | None) -> None:
        """Refuse non-finite weights. Other tensors are warned of, and all files but `name` then stay for good."""
        if self._config.on_nonfinite == "off":
            return
        findings = self._writers.gather(self._health.examine(state))
        weights = [tensor for each in findings for tensor in each.weights]
        others = [tensor for each in findings for tensor in each.others]
        if weights and name:
            raise CheckpointError(
                f"Step {state['step']} was not saved: {weights[0].removeprefix('model.')} holds non-finite values. "
                "Continue from an earlier checkpoint, with a lower lr or with grad_clip."
            )
        if (bad := weights + others) and not self._has_overflowed:
            log.warning(
                "At step %d, %s holds non-finite values, as a huge input or gradient leaves them. The model may no "
                "longer learn or evaluate rightly. Earlier checkpoints are kept for good: continue from one, with "
                "grad_clip or without the outlier.",
                state["step"],
                bad[0] + f", like {len(bad) - 1} more tensor(s)," * (len(bad) > 1),
            )
            self._own = {other: folder for other, folder in self._own.items() if other == name}
        self._has_overflowed = bool(bad)

    def _tidy(self, kind: str, step: int, prune: bool, needed: list[str]) -> None:
        folder = self._folder if self._outage is None or self._folder.outbox is None else self._folder.outbox
        try:
            present = numbered_files(folder.path, kind)
            own = [name for number, name in present if name in self._own and number <= step]
            gone = {name for name in self._own if name.startswith(kind)} - {name for _, name in present}
            if kind == "checkpoint":
                kept = own[: self._config.save_n_checkpoints or None] + needed
            else:
                kept = own if self._config.save_all_best else needed
            surplus = [name for name in own if prune and name not in kept and self._folder.file(name) != self.pinned]
            if folder is not self._folder:  # the store may have files of these names too, which stay ours
                for name in surplus:
                    storage.remove(folder.file(name))
                return
            for name in [*surplus, *gone]:
                storage.remove(folder.file(name))
                self._disown(name)
            self._remove_unused_shards()
        except Exception as error:
            log.warning("An old checkpoint could not be removed: %s", error)

    def finish_pruning(self, step: int, best_to_keep: dict[str, Any] | None) -> None:
        """A job may have been killed between writing a file and removing the ones that it replaces."""
        needed = [*ranking.files(self.best), *ranking.files(best_to_keep), *self.protected]
        for kind in ("checkpoint", "best_model"):
            self._tidy(kind, step, True, needed)

    def _disown(self, *names: str) -> None:
        self._own = {name: shard_folder for name, shard_folder in self._own.items() if name not in names}

    def _remove_unused_shards(self) -> None:
        """Those of a file that was pruned or replaced, or that a killed job never came to write."""
        folder = self._folder
        names = storage.names(folder.path)
        unused = {name for name in names if shards.FOLDER.fullmatch(name)} - set(self._own.values())
        steps = {int(name.split("_")[1]) for name in unused}
        users = [name for step, name in numbered_files(folder.path) if step in steps] if unused else []
        users += [BEST_FILE] if unused and BEST_FILE in names else []
        for name in unused - {checkpoint_format.shards_of(folder.file(each)) for each in users}:
            storage.remove(folder.file(name))

    def forget_best(self) -> None:
        """Its files stay for good."""
        self._disown(*(name for name in self._own if name.startswith("best_model")))
        self.best = None

    def path_when_written(self, name: str) -> str | None:
        """Wait for the file that has just been started. None if it fails, which `collect` reports."""
        self.writer.wait()
        has_failed = bool(self._finished) and self._finished[-1][1] is not None
        return None if has_failed else self.path_of(name)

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
                completed += [self.path_of(name)] if name.startswith("checkpoint") else []
            elif isinstance(error, TakenOverError):
                raise error
            elif (insist and not self._finished) or self._failures_in_a_row >= _FAILURES_THAT_END_A_RUN:
                self._failures_in_a_row = 0
                raise error
            else:
                log.error("Saving failed, and training goes on. %s", error)
        return completed

    def best_left_after(self, step: int) -> dict[str, Any] | None:
        """The record for a run that has gone back. If a later best model has replaced its own, that one stays."""
        best, path = self.best, self.path_of(BEST_FILE)
        if not (best and best["file"] and storage.is_file(path)):
            return best
        if best["file"] != BEST_FILE and storage.is_file(self.path_of(best["file"])):
            return best
        later = checkpoint_format.outline(path).get("keeper", {}).get("best")
        if not later or later["step"] <= step or (later["name"], later["mode"]) != (best["name"], best["mode"]):
            return best
        log.info("The best model stays that of step %d, which has replaced the one up to here.", later["step"])
        return {**ranking.entries(later)[0], "file": BEST_FILE}

    def set_aside_later(self, step: int, log_files: list[str]) -> None:
        """A run that goes on from an earlier step must not be mistaken for its old future, nor destroy it."""
        folder = self._folder
        later = [name for number, name in numbered_files(folder.path) if number > step]
        if not later:
            return
        folder.confirm_owner()
        names = storage.names(folder.path)
        stamp = f"superseded-{datetime.datetime.now():%Y-%m-%d-%H%M%S}"
        earlier = sum(name.startswith(stamp) for name in names)
        aside = f"{stamp}-{earlier + 1}" if earlier else stamp
        for name in (name for name in log_files if name in names):
            storage.copy(folder.file(name), folder.file(f"{aside}/{name}"))
        keeps_best = BEST_FILE in ranking.files(self.best) and BEST_FILE in names
        if any(name.startswith("best_model") for name in later) and not keeps_best:
            storage.remove(folder.file(BEST_FILE))  # a copy of one of them
        self.point_at_best()
        still_used = keeps_best and checkpoint_format.shards_of(folder.file(BEST_FILE))
        later += [name for name in names if (match := shards.FOLDER.fullmatch(name)) and int(match[1]) > step]
        for name in later:
            transfer = storage.copy_all if name == still_used else storage.move
            transfer(folder.file(name), folder.file(f"{aside}/{name}"))
        log.info("Files from after step %d were moved to %s.", step, aside)

    def point_at_best(self) -> None:
        """Make `best_model.pth` the recorded best, after going back to a point at which that was another one."""
        source = self._folder.file(self.best["file"]) if self.best and self.best["file"] else None
        if source and storage.is_file(source) and source != self._folder.file(BEST_FILE):
            storage.copy(source, self._folder.file(BEST_FILE))
