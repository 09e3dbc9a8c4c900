"""Finding what a launch goes on from: a run, a checkpoint to branch off, or nothing."""

import contextlib
import json
import logging
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints import run_folder, search
from trainer.checkpoints.branch import UNFINISHED
from trainer.checkpoints.outbox import all_numbered_files, stored_at
from trainer.checkpoints.run_folder import CONFIG_FILE, LAUNCH_FILE, RunFolder
from trainer.config import TrainerArgs, TrainerConfig
from trainer.core import storage
from trainer.errors import CheckpointError, SettingError
from trainer.run import earlier_defaults
from trainer.settings.values import as_data

log = logging.getLogger("trainer")

OF_THIS_LAUNCH = ("output_path", "device")  # they say where it runs, so a run's stored values do not apply
BRANCH_KEYS = ("branched_from", "way_to_origin", "branch_settings")  # in `launch.json`


class Start(NamedTuple):
    """What a launch has found to go on from."""

    folder: str | None = None  # in which it goes on
    original: str | None = None  # the run folder from which it branches
    checkpoint: str | None = None
    stored_config: Any = None
    last_launch: Any = None
    checkpoints_config: Any = None


def trial_settings(args: TrainerArgs) -> dict[str, Any]:
    """A run with others is no run of this command."""
    return {"small_run": args.small_run, "overfit_batch": args.overfit_batch}


@dataclass
class StartSearch:
    """On the main process, before the run's stored settings are merged into `config`."""

    args: TrainerArgs
    config: TrainerConfig
    output_path: storage.Location
    has_output_path: bool  # of the user's
    foreign_stamp: run_folder.Stamp
    folder: RunFolder | None = None  # the one to go on in, once it is locked
    saved: dict[str, Any] | None = None  # the checkpoint, without its shards

    def choose(self) -> tuple[str, bool]:
        """The run or file that the arguments mean, if any, and whether to branch off from it."""
        args = self.args
        start = args.continue_path and storage.normalise(args.continue_path)
        if args.branch and not start:
            log.warning("branch has no effect without continue_path.")
        if start and (args.branch or self._lies_elsewhere(start)):
            path, is_whole = self._own_branch() or ("", False)
            if is_whole and (args.auto_resume or not args.branch):
                return path, False
            if path and not is_whole:
                self._take_over(path, [])
            return start, True
        return start or (self._newest_run() if args.auto_resume else ""), False

    def _newest_run(self) -> str:
        if self.config.run_name == TrainerConfig.run_name:
            raise SettingError("auto_resume needs a run_name of your own, or it might continue an unrelated run.")
        named = search.runs_named(self.output_path, self.config.run_name, (run_folder.OUR_STAMP, self.foreign_stamp))
        trial = trial_settings(self.args).items()
        runs = [each for each in named if all(each.launch.get(name, value) == value for name, value in trial)]
        # A branch has the name of its original, whose command this is.
        runs = [each for each in runs if not each.launch.get("branched_from")] or runs
        # Failing one that has trained, one that was killed before it saved.
        return next((each.path for each in runs if each.step > 0), runs[0].path if runs else "")

    def _lies_elsewhere(self, start: str) -> bool:
        """Whether it is the file of a run outside the `output_path` that the user gave."""
        if not (self.has_output_path and (folder := _run_folder_of(start))):
            return False
        return not _resolved(folder).is_relative_to(_resolved(self.output_path))

    def branch_marks(self, in_old_terms: bool = False) -> dict[str, Any]:
        """What tells this command's branch from others."""
        start, here = (storage.normalise(each) for each in (self.args.continue_path, self.output_path))
        way = None if storage.is_remote(start) or storage.is_remote(here) else _way_to(start, here)
        settings = {name: value for name, value in as_data(self.config).items() if name not in OF_THIS_LAUNCH}
        settings = earlier_defaults.in_old_terms(settings) if in_old_terms else settings
        text = json.dumps([settings, self.args.grad_accum_steps], sort_keys=True)
        values = (storage.without_credentials(start), way, zlib.crc32(text.encode()))
        return dict(zip(BRANCH_KEYS, values, strict=True))

    def _own_branch(self) -> tuple[str, bool] | None:
        """The one that the same command has made before, and whether it is whole. The project may have moved since."""
        marks = [
            {name: own[name], "branch_settings": own["branch_settings"], **trial_settings(self.args)}
            for own in (self.branch_marks(), self.branch_marks(in_old_terms=True))
            for name in ("branched_from", "way_to_origin")
            if own[name]
        ]
        return search.branch_with(self.output_path, marks)

    def _take_over(self, path: str, log_files: list[str]) -> None:
        self.folder = RunFolder(path, is_main=True)
        self.folder.take_over(log_files)

    def open(self, start: str, is_branching: bool, log_files: list[str], mapped: bool) -> Start:
        """Lock the run, unless it is only to be read, and read its newest checkpoint that is not damaged."""
        if not start:
            return Start()
        folder, name = storage.split(start)
        is_file = storage.is_file(stored_at(folder, name))
        path = _run_folder_of(start) if is_file else start
        if not is_file:
            _refuse_folder_of_transformers(start)
        if path is not None and UNFINISHED in run_folder.recorded_in(path, LAUNCH_FILE):
            raise CheckpointError(
                f"{storage.without_credentials(path)} is a branch whose job was killed while it copied its files. "
                "Run the command that made it again."
            )
        if path is not None and not is_branching and (is_file or storage.is_folder(path)):
            self._take_over(path, log_files)
        candidates = [stored_at(folder, name)]
        if not is_file:
            candidates = [stored_at(start, name) for _, name in all_numbered_files(start)]
            if not candidates and self.args.continue_path and start == storage.normalise(self.args.continue_path):
                candidates = [checkpoint_format.locate(start)]
        if not candidates:  # killed before its first checkpoint: it starts over in the same folder
            return Start(path)
        chosen, self.saved = _first_readable(candidates, mapped)
        config = self.saved.get("config") or {}
        stored = (path and run_folder.read_json(path, CONFIG_FILE)) or config
        earlier = (path and run_folder.recorded_in(path, LAUNCH_FILE)) or self.saved.get("launch")
        own = self.folder.path if self.folder else None
        return Start(own, path if is_branching else None, chosen, stored, earlier, config)


def _refuse_folder_of_transformers(folder: str) -> None:
    """One of its trainer's checkpoints, or the folder that holds them."""
    if storage.is_file(storage.join(folder, LAUNCH_FILE)):
        return
    numbered = sorted((each for each in storage.names(folder) if re.fullmatch(r"checkpoint-\d+", each)), key=_by_number)
    for each in (*(storage.join(folder, name) for name in reversed(numbered)), folder):
        if storage.is_file(storage.join(each, "trainer_state.json")):
            shown = storage.without_credentials(each)
            raise CheckpointError(
                f"{shown} is a checkpoint of Transformers' trainer, whose run cannot be continued exactly. To start a "
                f"new run from its weights, pass --restore_path '{shown}'."
            )


def _by_number(name: str) -> tuple[int, str]:
    return len(name), name


def _resolved(folder: storage.Location) -> PurePath:
    path = storage.normalise(folder)
    return PurePath(path if storage.is_remote(path) else os.path.realpath(path))


def _run_folder_of(file: str) -> str | None:
    folder, name = storage.split(file)
    is_ours = checkpoint_format.NUMBERED.fullmatch(name) or name == checkpoint_format.BEST_FILE
    is_in_run = is_ours and any(storage.is_file(storage.join(folder, each)) for each in (CONFIG_FILE, LAUNCH_FILE))
    return folder if is_in_run else None


def _way_to(path: str, folder: str) -> str | None:
    with contextlib.suppress(ValueError):  # they are on two drives
        return os.path.relpath(path, folder)
    return None


def _first_readable(candidates: list[str], mapped: bool) -> tuple[str, dict[str, Any]]:
    for path in candidates:
        try:
            return path, checkpoint_format.read(path, with_shards=False, mapped=mapped)
        except checkpoint_format.DamagedError as error:
            if path == candidates[-1]:
                raise CheckpointError(f"{error} There is no earlier checkpoint to continue from.") from error
            log.warning("%s Trying the one before it.", error)
    raise AssertionError("there is always a candidate")
