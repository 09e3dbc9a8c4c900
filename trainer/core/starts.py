"""`starts.json`: with which settings, and on how many processes, each stretch of a run was trained."""

import contextlib
import json
from pathlib import Path
from typing import Any

from trainer.core import storage

STARTS_FILE = "starts.json"
Start = dict[str, Any]  # step, config, grad_accum_steps and processes, and at step 0 the checksum of the weights


def read_starts(folder: storage.Location) -> list[Start]:
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError):
        return sorted(json.loads(storage.read_bytes(storage.join(folder, STARTS_FILE))), key=lambda each: each["step"])
    return []


def start_before(folder: storage.Location, step: int) -> Start:
    """The one under which this step was trained. Empty for a run that has no record of it."""
    return next((each for each in reversed(read_starts(folder)) if each["step"] <= step), {})


def record_start(folder: Path, start: Start) -> None:
    """It replaces those from its step on. One that changes nothing is left out."""
    known = read_starts(folder)
    starts = [each for each in known if each["step"] < start["step"]]
    if not starts or any(starts[-1][key] != value for key, value in start.items() if key != "step"):
        starts.append(start)
    if starts != known:
        with contextlib.suppress(OSError):  # only a replay misses it
            storage.write_bytes(folder / STARTS_FILE, json.dumps(starts, indent=1).encode())
