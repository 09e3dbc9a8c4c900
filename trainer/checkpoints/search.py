"""Finding the run that `auto_resume` means, by what the folders record."""

import contextlib
import datetime
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trainer.checkpoints.branch import UNFINISHED
from trainer.checkpoints.outbox import all_numbered_files
from trainer.checkpoints.run_folder import CONFIG_FILE, LAUNCH_FILE, Stamp, recorded_in, safe_name, without_forbidden
from trainer.core import storage


class FoundRun(NamedTuple):
    """Runs sort by their start. A copy of a folder has the same, and gives way to the one with the run's own name."""

    started: float
    has_own_name: bool
    step: int  # of its newest checkpoint, or -1
    path: str
    launch: dict[str, Any]


def runs_named(output_path: storage.Location, run_name: str, stamps: Sequence[Stamp]) -> list[FoundRun]:
    """The runs of exactly this name, ours or another trainer's, newest first.

    A folder's own name counts only for what its files do not tell.
    """
    found = []
    for name in storage.names(output_path):
        path, stamped = storage.join(output_path, name), _time_in(name, run_name, stamps)
        try:
            recorded = recorded_in(path, CONFIG_FILE).get("run_name", None if stamped is None else run_name)
        except PermissionError:  # somebody else's
            continue
        if recorded != run_name:
            continue
        launch, step = recorded_in(path, LAUNCH_FILE), _newest_step(path)
        is_run = launch or stamped is not None or step >= 0  # an export has a config too
        if is_run and UNFINISHED not in launch:
            started = launch.get("started") or stamped or 0.0
            found.append(FoundRun(started, stamped is not None, step, path, launch))
    return sorted(found, reverse=True)


def branch_with(output_path: storage.Location, marks: Sequence[Mapping[str, Any]]) -> tuple[str, bool] | None:
    """The newest branch whose `launch.json` has all of one of these marks, and whether it is whole."""
    found = []
    for path in (storage.join(output_path, name) for name in storage.names(output_path)):
        with contextlib.suppress(PermissionError):  # somebody else's
            launch = recorded_in(path, LAUNCH_FILE)
            if any(mark.items() <= launch.items() for mark in marks):
                is_whole = UNFINISHED not in launch and _newest_step(path) >= 0
                found.append((is_whole, launch.get("started") or 0.0, path))
    return (max(found)[2], max(found)[0]) if found else None


def _newest_step(path: str) -> int:
    return max((step for step, _ in all_numbered_files(path)), default=-1)


def _time_in(folder_name: str, run_name: str, stamps: Sequence[Stamp]) -> float | None:
    """It is local time, to the second. Runs that share one are numbered."""
    for stamp in stamps:
        if match := re.fullmatch(f"{re.escape(safe_name(run_name))}-{stamp.pattern}", without_forbidden(folder_name)):
            with contextlib.suppress(ValueError, OverflowError):
                seconds = datetime.datetime.strptime(match["time"], stamp.time_format).timestamp()
                return seconds + int(match.groupdict().get("number") or 0) / 10_000
    return None
