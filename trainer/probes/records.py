"""Comparing what a replay has recorded with what the run did."""

from typing import Any

from trainer.core import storage
from trainer.core.events import listed, read_events
from trainer.logging.files import JSONL_FILE, read_rows

_VALUES = ("train/loss", "train/grad_norm")
_SAMPLES_NAMED = 8


def compared_rows(run: storage.Location, replay: storage.Location) -> dict[int, list[bool]]:
    """By step, whether each value that both have logged is the same."""
    theirs, ours = _rows(run), _rows(replay)
    return {
        step: [repr(row[name]) == repr(theirs[step][name]) for name in _VALUES if name in row and name in theirs[step]]
        for step, row in ours.items()
        if step in theirs
    }


def first_departure(run: storage.Location, replay: storage.Location, steps: range) -> str | None:
    """Where the replay of these steps has left the run's path, in words."""
    theirs, ours = _unreadable(run, steps), _unreadable(replay, steps)
    for step in sorted(theirs.keys() | ours.keys()):
        if differing := sorted(theirs.get(step, set()) ^ ours.get(step, set())):
            return (
                f"At step {step}, only one of the run and this replay could read the sample(s) "
                f"{listed(differing, _SAMPLES_NAMED)}. The data has changed, or fails only at times."
            )
    wrong = (step for step, same in compared_rows(run, replay).items() if step - 1 in steps and not all(same))
    first = min(wrong, default=None)
    return None if first is None else f"The logged values first differ at step {first}."


def _rows(folder: storage.Location) -> dict[int, dict[str, Any]]:
    rows: dict[int, dict[str, Any]] = {}
    for row in read_rows(storage.join(folder, JSONL_FILE)):
        rows.setdefault(row["step"], {}).update(row)
    return rows


def _unreadable(folder: storage.Location, steps: range) -> dict[int, set[str]]:
    found: dict[int, set[str]] = {}
    for event in read_events(folder):
        if event["kind"] == "bad_sample" and event["data"] == "train" and event["step"] in steps:
            found.setdefault(event["step"], set()).update(map(str, event["samples"]))
    return found
