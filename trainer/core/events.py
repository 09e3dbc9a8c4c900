"""`events.jsonl` and `starts.json`: what happened in a run, and with which settings each stretch of it was trained."""

import contextlib
import json
import logging
import math
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.core import storage

log = logging.getLogger("trainer")


EVENTS_FILE = "events.jsonl"
Event = dict[str, Any]

_IDENTIFYING = ("step", "kind", "samples", "data", "id")


def read_records(path: storage.Location) -> Iterator[dict[str, Any]]:
    """The lines of a JSON Lines file that are of a step, without one that a kill has cut short."""
    for line in storage.read_bytes(path).splitlines() if storage.is_file(path) else ():
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            yield record


def read_events(folder: storage.Location) -> list[Event]:
    return [each for each in read_records(storage.join(folder, EVENTS_FILE)) if isinstance(each.get("kind"), str)]


def describe_event(event: Event) -> str:
    samples = f" Samples: {listed(event['samples'], 8)}." if event.get("samples") else ""
    return f"{event.get('detail', '')}{samples}".strip()


def listed(samples: list[Any], most: int) -> str:
    return ", ".join(map(str, samples[:most])) + f" and {len(samples) - most} more" * (len(samples) > most)


def as_plain(value: Any) -> Any:
    """For JSON. A sampler may give NumPy's numbers, or keys of any kind."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _line(event: Event) -> bytes:
    strict = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in event.items()}
    return json.dumps(strict, default=as_plain).encode()


def _identity(event: Event) -> bytes:
    return _line({key: event.get(key) for key in _IDENTIFYING})


class EventLog:
    """Appends to the file in a local folder. An event that it has already, as after a resume, is not added again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: set[bytes] | None = None
        self._lock = threading.Lock()  # the watchdog writes from its own thread

    def read(self) -> list[Event]:
        return read_events(self._folder)

    def add(self, step: int, kind: str, **facts: Any) -> bool:
        """Returns whether the file has it."""
        event = {"step": step, "kind": kind, **facts}
        with self._lock:
            try:
                if self._known is None:
                    self._known = set(map(_identity, self.read()))
                if _identity(event) not in self._known:
                    self._append(_line(event))
                    self._known.add(_identity(event))
            except OSError as error:
                log.warning("The %s at step %d could not be written to %s: %s", kind, step, EVENTS_FILE, error)
                return False
        return True

    def _append(self, line: bytes) -> None:
        with open(self._folder / EVENTS_FILE, "a+b") as file:
            file.seek(max(0, file.tell() - 1))
            is_cut_short = file.read() not in (b"", b"\n")
            file.write(b"\n" * is_cut_short + line + b"\n")

    def keep_before(self, step: int) -> None:
        """For a branch, whose later steps are its own."""
        if events := self.read():
            lines = (_line(each) + b"\n" for each in events if each["step"] < step)
            storage.write_bytes(self._folder / EVENTS_FILE, b"".join(lines))
            self._known = None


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
