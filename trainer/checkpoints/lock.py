"""One live job per local run folder. The system drops the lock when its process dies, however that happens."""

import contextlib
import errno
import logging
import os
import struct
import sys
import weakref
from pathlib import Path

from trainer.errors import CheckpointError

log = logging.getLogger("trainer")

# The trainers of this process that hold a lock.
_holders: "weakref.WeakValueDictionary[Path, RunLock]" = weakref.WeakValueDictionary()


class RunLock:
    """The lock on one run folder. At most one trainer, in any process, holds it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder.resolve() / ".lock"
        self._release: weakref.finalize[[int, Path, int], RunLock] | None = None
        self.busy = False  # an idle trainer gives way to a newer one, as when a notebook cell is run again

    def acquire(self) -> None:
        holder = _holders.get(self._path)
        if holder is self:
            return
        if holder is not None:
            if holder.busy:
                raise self._in_use()
            holder.release()
        while self._release is None:
            try:
                descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            except OSError as error:
                error.strerror = f"{error.strerror}, so the run cannot go on in its folder. Use --branch for a new one"
                raise
            try:
                _lock(descriptor)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    os.close(descriptor)
                    raise self._in_use() from None
                log.warning("This file system has no locks (%s): do not start a second job on this run.", error)
            if self._path.exists() and os.path.samestat(os.fstat(descriptor), self._path.stat()):
                self._release = weakref.finalize(self, _unlock, descriptor, self._path, os.getpid())
            else:  # its holder removed the file while we were opening it
                os.close(descriptor)
        _holders[self._path] = self

    def release(self) -> None:
        if self._release is not None:
            self._release()
            self._release = None
            _holders.pop(self._path, None)

    def renew(self) -> None:
        """In a folder that has been made anew."""
        if self._release is not None:
            self.release()
            self.acquire()

    def forget(self) -> None:
        """In a forked process, such as a loader's worker, which must not hold the lock after the job has died."""
        if self._release is not None and (pending := self._release.detach()):
            os.close(pending[2][0])
        self._release = None

    def _in_use(self) -> CheckpointError:
        return CheckpointError(
            f"Another job is running in {self._path.parent} and holds its lock. Stop it first, or use restore_path "
            "to work with its weights."
        )


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # The other kind is dropped when the process opens the file again, as a copy does.
        if hasattr(fcntl, "F_OFD_SETLK"):
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
        else:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _forget_all() -> None:
    while _holders:
        _holders.popitem()[1].forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)


def _unlock(descriptor: int, path: Path, owner: int) -> None:
    with contextlib.suppress(OSError):
        if os.getpid() == owner:
            path.unlink()
    os.close(descriptor)
