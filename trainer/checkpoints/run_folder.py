"""A run's folder, on the local disk or at a URL."""

import datetime
import json
import logging
import os
import re
import shutil
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from trainer.checkpoints.lock import Lease, LocalLock, RunLock, TakenOverError
from trainer.checkpoints.outbox import Outbox
from trainer.core import storage
from trainer.errors import CheckpointError
from trainer.settings.files import decode, parse_json

log = logging.getLogger("trainer")

CONFIG_FILE = "config.json"
LAUNCH_FILE = "launch.json"


class Stamp(NamedTuple):
    """What follows the run's name in the name of its folder. The pattern has the groups `time` and maybe `number`."""

    pattern: str
    time_format: str


OUR_STAMP = Stamp(r"(?P<time>\d{4}-\d\d-\d\d-\d{6})(?:-(?P<number>\d+))?", "%Y-%m-%d-%H%M%S")


def without_forbidden(name: str) -> str:
    """Without the characters that any system forbids in a file's name."""
    return re.sub(r'[/\\:<>"|?*\x00-\x1f]', "_", name)


def safe_name(run_name: str) -> str:
    """The name as a folder's can hold it, beside the stamp."""
    return without_forbidden(run_name).encode(errors="replace")[:230].decode(errors="ignore")


def stamped_name(run_name: str) -> str:
    return f"{safe_name(run_name)}-{datetime.datetime.now():{OUR_STAMP.time_format}}"


def create(output_path: storage.Location, run_name: str) -> str:
    """Make a folder that no other run has."""
    first = storage.join(output_path, stamped_name(run_name))
    for number in range(1, 10_000):
        path = first if number == 1 else f"{first}-{number}"
        if storage.is_remote(path):
            if not storage.names(path):
                return path
            continue
        try:
            os.makedirs(storage.normalise(output_path), exist_ok=True)
            os.mkdir(path)
        except OSError as error:
            if isinstance(error, FileExistsError) and error.filename == path:
                continue
            error.strerror = f"{error.strerror}, so no run folder can be made. Set output_path to a writable folder"
            raise
        return path
    raise CheckpointError(f"No free folder name is left beside {first}.")


def recorded_in(folder: storage.Location, name: str) -> dict[str, Any]:
    """For a file that can be done without: one that cannot be parsed holds nothing."""
    try:
        return read_json(folder, name) or {}
    except CheckpointError:
        return {}


def read_json(folder: storage.Location, name: str) -> dict[str, Any] | None:
    path = storage.join(folder, name)
    if not storage.is_file(path):
        return None
    try:
        data = parse_json(decode(storage.read_bytes(path)))
        if not isinstance(data, dict):
            raise ValueError("it holds no settings")
    except ValueError as error:
        raise CheckpointError(f"Cannot read {storage.without_credentials(path)}: {error}") from None
    return data


class RunFolder:
    """Logs are written to `local`. For a URL that is a temporary folder, whose files are sent at each save."""

    def __init__(self, path: str, is_main: bool) -> None:
        self.path = path
        self.is_remote = storage.is_remote(path)
        self.local = Path(tempfile.mkdtemp(prefix="trainer-run-") if self.is_remote else path)
        self.lock: RunLock | None = (Lease if self.is_remote else LocalLock)(path) if is_main else None
        self.outbox = Outbox(path) if is_main and self.is_remote else None
        self._is_main = is_main
        self._is_unreachable = False
        self._sent: dict[str, tuple[int, int]] = {}
        self._sending = threading.Lock()
        if self.is_remote:
            weakref.finalize(self, remove_own, self.local, os.getpid())

    @property
    def public_path(self) -> str | Path:
        return self.path if self.is_remote else self.local

    def file(self, name: str) -> str:
        return storage.join(self.path, name)

    def take_over(self, log_files: list[str]) -> None:
        """Lock the folder, clear away what a killed job left half written, and fetch a remote run's logs."""
        if self.lock is not None:
            self.lock.acquire()
        if self.outbox is not None:
            self.outbox.send_leftovers()
        for name in storage.names(self.path):
            if storage.PARTIAL.fullmatch(name):
                storage.remove(self.file(name))
            elif self.is_remote and name in log_files:
                storage.copy(self.file(name), self.local / name)

    def confirm_owner(self) -> None:
        if self.lock is not None:
            self.lock.confirm()

    def write_json(self, name: str, data: Any) -> None:
        self.confirm_owner()
        text = json.dumps(data, indent=4, ensure_ascii=False) + "\n"
        storage.write_bytes(self.file(name), text.encode(errors="backslashreplace"))

    def send_logs(self) -> None:
        if not (self.is_remote and self._is_main):
            return
        with self._sending:
            for path in self.local_logs():
                try:
                    stamp = (path.stat().st_size, path.stat().st_mtime_ns)
                    if self._sent.get(path.name) != stamp:
                        self.confirm_owner()
                        storage.copy(path, self.file(path.name))
                        self._sent[path.name] = stamp
                except TakenOverError:  # the next save says so
                    return
                except Exception as error:
                    if not self._is_unreachable:
                        log.warning("Could not send %s to the store (%s). It is tried again later.", path.name, error)
                    self._is_unreachable = True
                    return
            self._is_unreachable = False

    def local_logs(self) -> list[Path]:
        return [path for path in sorted(self.local.iterdir()) if path.is_file() and not path.name.startswith(".")]


def remove_own(folder: storage.Location, owner: int) -> None:
    if os.getpid() == owner:  # not from a forked worker
        shutil.rmtree(folder, ignore_errors=True)
