"""Checkpoints that wait on the local disk while their run's store is down."""

import contextlib
import hashlib
import os
from pathlib import Path

from trainer.checkpoints.format import BEST_FILE, numbered_files
from trainer.core import storage


class Outbox:
    """A folder named after the run's URL, so that a later launch on this machine finds what is left in it."""

    def __init__(self, url: str) -> None:
        self._url = url
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        name = hashlib.sha256(storage.without_credentials(url).encode(errors="backslashreplace")).hexdigest()[:16]
        self.path = Path(storage.normalise(cache), "steady-trainer", "unsent", name)

    def file(self, name: str) -> str:
        return str(self.path / name)

    @property
    def newest_step(self) -> int:
        """-1 if it is empty."""
        return max((step for step, _ in numbered_files(self.path)), default=-1)

    def send(self, with_logs: bool = False) -> None:
        """Oldest first, and each is removed once it has arrived. A live run has newer logs of its own."""
        numbered = [name for _, name in reversed(numbered_files(self.path))]
        others = [name for name in storage.names(self.path) if name not in numbered]
        for name in [*numbered, *others]:
            if name in (*numbered, BEST_FILE) or (with_logs and not storage.PARTIAL.fullmatch(name)):
                storage.copy(self.file(name), storage.join(self._url, name))
            storage.remove(self.file(name))
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def send_leftovers(self) -> None:
        """Those of an earlier launch, unless the run has since gone further on another machine."""
        if self.path.is_dir():
            if self.newest_step >= max((step for step, _ in numbered_files(self._url)), default=0):
                self.send(with_logs=True)
            else:
                storage.remove(self.path)


def stored_at(folder: str, name: str) -> str:
    """Where one of a run's files is. One that still waits to be sent is newer than the store's."""
    waiting = Outbox(folder).file(name) if storage.is_remote(folder) else None
    return waiting if waiting and storage.is_file(waiting) else storage.join(folder, name)


def all_numbered_files(folder: str) -> list[tuple[int, str]]:
    """A run's checkpoints and best models, sent or not, newest first."""
    waiting = numbered_files(Outbox(folder).path) if storage.is_remote(folder) else []
    return sorted({*numbered_files(folder), *waiting}, reverse=True)
