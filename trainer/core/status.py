"""`status.json`: what a job last said of itself, and what can be concluded from that. It needs no torch."""

import contextlib
import json
import os
import platform
import time
from typing import Any

from trainer.core import storage

STATUS_FILE = "status.json"
_BEATS_MISSED = 5
_SECONDS_OF_GRACE = 60.0  # for a machine whose clock or file cache lags


def write_note(path: str, note: dict[str, Any]) -> None:
    """Whole or not at all. It makes no run folder anew, and does not wait for the disk."""
    content = json.dumps({**note, "time": time.time()}).encode()
    if storage.is_remote(path):
        storage.write_bytes(path, content)
        return
    folder, name = storage.split(path)
    beside = os.path.join(folder, f".{name}.00000000.partial")
    with open(beside, "wb") as file:
        file.write(content)
    os.replace(beside, path)


def read_note(path: str) -> dict[str, Any]:
    """Empty if there is none."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        note = json.loads(storage.read_bytes(path))
        if isinstance(note, dict) and isinstance(note.get("time"), int | float):
            return note
    return {}


def this_process() -> dict[str, Any]:
    return {"host": platform.node(), "pid": os.getpid(), "since": time.time()}


def state_of(note: dict[str, Any]) -> str:
    """A job that has said that it is running may since have been killed, or frozen."""
    state = str(note.get("state", "stopped"))
    if state not in ("running", "stalled"):
        return state
    silence = time.time() - note["time"]
    is_alive = _is_alive(note) if note.get("host") == platform.node() else None
    if is_alive is None:
        return "dead" if silence > _BEATS_MISSED * note.get("beat", 0) + _SECONDS_OF_GRACE else state
    if not is_alive:
        return "dead"
    return (
        "stalled"
        if silence > min(_SECONDS_OF_GRACE, note.get("stall_seconds") or _SECONDS_OF_GRACE) + note["beat"]
        else state
    )


def _is_alive(note: dict[str, Any]) -> bool:
    """A younger process has only taken over the number."""
    import psutil

    try:
        process = psutil.Process(note["pid"])
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= note["since"] + 2
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True
