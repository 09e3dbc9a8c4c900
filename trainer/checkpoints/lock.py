"""One live job per run folder: a lock on a disk, and a lease at a URL."""

import abc
import contextlib
import errno
import logging
import os
import platform
import time
import uuid
import weakref
from pathlib import Path
from typing import Any

from trainer.core import liveness, status, storage
from trainer.errors import CheckpointError

log = logging.getLogger("trainer")

OWNER_FILE = ".owner"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
_BEATS_TO_WAIT = 3

# The trainers of this process that hold a folder.
_holders: "weakref.WeakValueDictionary[tuple[int, str], RunLock]" = weakref.WeakValueDictionary()


class TakenOverError(CheckpointError):
    """Another job has the run now, so this one must write nothing more to it."""


class RunLock(abc.ABC):
    """At most one trainer, in any process, holds it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.busy = False  # an idle trainer gives way to a newer one, as when a notebook cell is run again

    def acquire(self) -> None:
        key = (os.getpid(), self._folder)
        holder = _holders.get(key)
        if holder is self:
            return
        if holder is not None:
            if holder.busy:
                raise self._in_use()
            holder.release()
        self._take()
        _holders[key] = self

    def release(self) -> None:
        if _holders.get(key := (os.getpid(), self._folder)) is self:
            del _holders[key]
            self._give_up()

    @abc.abstractmethod
    def _take(self) -> None: ...

    def _give_up(self) -> None:  # noqa: B027 - a lease ends with its heartbeat
        pass

    def confirm(self) -> None:  # noqa: B027 - only a lease can be lost
        """Before anything is written."""

    def _in_use(self) -> CheckpointError:
        return CheckpointError(
            f"Another job is running in {storage.without_credentials(self._folder)} and holds its lock. Stop it "
            "first, or use restore_path to work with its weights."
        )


class LocalLock(RunLock):
    """The system drops it when its process dies, however that happens. A forked worker does not keep it."""

    def __init__(self, folder: str) -> None:
        super().__init__(os.path.realpath(folder))
        self._unlock: weakref.finalize[[Any, int], LocalLock] | None = None

    def _take(self) -> None:
        import filelock

        lock = filelock.FileLock(Path(self._folder, ".lock"), thread_local=False, fallback_to_soft=False)
        try:
            os.stat(self._folder)  # or filelock would make it anew
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise self._in_use() from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                error.strerror = f"{error.strerror}, so the run cannot go on in its folder. Use --branch for a new one"
                raise
            log.warning("This file system has no locks (%s): do not start a second job on this run.", error)
        self._unlock = weakref.finalize(self, _unlock, lock, os.getpid())

    def _give_up(self) -> None:
        if self._unlock is not None:
            self._unlock()


def _unlock(lock: Any, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.remove(lock.lock_file)
        lock.release()


class Lease(RunLock):
    """A store has no locks. A job whose heartbeat goes on keeps others out.

    Two may still begin together, or one may wake from a long freeze. So the last to write its id owns the run.
    """

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._id = uuid.uuid4().hex
        self._earlier_owner = ""

    def _take(self) -> None:
        if self._has_live_job():
            raise self._in_use()
        self._earlier_owner = self._owner()

    def _has_live_job(self) -> bool:
        """Of one on another machine, only its next heartbeat can tell."""
        path = storage.join(self._folder, status.STATUS_FILE)
        note = status.read_note(path)
        if status.state_of(note) not in ("running", "stalled"):
            return False
        if note.get("host") == platform.node():
            return bool(note.get("pid") != os.getpid())
        beat = note.get("beat", 0)
        log.info(
            "A job on %s may still be running. Waiting up to %g s for its heartbeat.",
            note.get("host"),
            _BEATS_TO_WAIT * beat,
        )
        end = time.monotonic() + _BEATS_TO_WAIT * beat
        while (latest := status.read_note(path)) == note and time.monotonic() < end:
            time.sleep(beat / 10)
            liveness.beat()
        return latest != note and status.state_of(latest) in ("running", "stalled")

    def _owner(self) -> str:
        path = storage.join(self._folder, OWNER_FILE)
        return storage.read_bytes(path).decode(errors="replace") if storage.is_file(path) else ""

    def confirm(self) -> None:
        if (owner := self._owner()) == self._id:
            return
        if owner not in ("", self._earlier_owner):
            raise TakenOverError(
                f"Another job has taken over {storage.without_credentials(self._folder)}, so this one stops, and "
                "writes nothing more there. Give each job a run_name of its own."
            )
        storage.write_bytes(storage.join(self._folder, OWNER_FILE), self._id.encode())
