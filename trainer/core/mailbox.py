"""Commands for a running job: a small JSON file each, in the run's folder `commands`."""

import json
import math
import time
import uuid
from typing import Any, NamedTuple

from trainer.core import storage
from trainer.errors import SettingError, unknown

FOLDER = "commands"
_NAMES = ("stop", "save", "evaluate", "lr")
_MOST_BYTES = 1024


class Command(NamedTuple):
    """Only `lr` has a value."""

    name: str
    value: float | None = None

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value:g}"


def _checked(name: Any, value: Any) -> Command:
    if name not in _NAMES:
        raise SettingError(unknown("command", name, ("stop", "save", "evaluate", "lr=3e-4")))
    if name != "lr" and value is not None:
        raise SettingError(f"{name} takes no value.")
    if name == "lr" and not (type(value) in (int, float) and 0 < value < math.inf):
        raise SettingError(f"lr needs a number above 0, as in lr=3e-4, not {value!r:.40}.")
    return Command(name, None if value is None else float(value))


def parse_command(text: str) -> Command:
    name, has_value, value = (part.strip() for part in text.partition("="))
    try:
        number: object = float(value) if has_value else None
    except ValueError:
        number = value
    return _checked(name.lower(), number)


def post(run_folder: str, command: Command) -> None:
    """The names sort in the order of sending."""
    path = storage.join(run_folder, f"{FOLDER}/{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.json")
    storage.write_bytes(path, json.dumps({"command": command.name, "value": command.value}).encode())


def waiting(run_folder: str) -> list[str]:
    return sorted(name for name in storage.names(storage.join(run_folder, FOLDER)) if not name.startswith("."))


def read(run_folder: str, name: str) -> Command:
    path = storage.join(run_folder, f"{FOLDER}/{name}")
    if not storage.is_file(path) or storage.size(path) > _MOST_BYTES:
        raise SettingError("It is no small file.")
    data = json.loads(storage.read_bytes(path))
    if not isinstance(data, dict):
        raise SettingError('It must hold an object such as {"command": "save"}.')
    return _checked(data.get("command"), data.get("value"))


def remove(run_folder: str, name: str) -> None:
    storage.remove(storage.join(run_folder, f"{FOLDER}/{name}"))
