"""Files on the local disk or at any fsspec URL. Paths are taken literally: a bracket is never a pattern."""

import contextlib
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from typing import IO, Any

from trainer.core import liveness

Location = str | os.PathLike[str]
PARTIAL = re.compile(r"\..+\.[0-9a-f]{8}\.partial")
_LARGE = 1 << 20  # bytes
_PAUSES_BETWEEN_TRIES = (0.5, 2.0)  # seconds


def is_remote(path: Location) -> bool:
    text = os.fspath(path)
    return "://" in text and not text.startswith("file://")


def normalise(path: Location) -> str:
    """An absolute local path, or a URL with no trailing slash."""
    text = os.fspath(path)
    if is_remote(text):
        return text if text.endswith("://") else text.rstrip("/")
    return os.path.abspath(os.path.expanduser(text.removeprefix("file://")))


def join(folder: Location, name: str) -> str:
    folder = normalise(folder)
    if is_remote(folder):
        return folder + name if folder.endswith("/") else f"{folder}/{name}"
    return os.path.join(folder, name)


def split(path: Location) -> tuple[str, str]:
    """The folder and the name."""
    path = normalise(path)
    if is_remote(path):
        folder, _, name = path.rpartition("/")
        return (folder + "/" if folder.endswith(":/") else folder), name
    return os.path.split(path)


def without_credentials(text: str) -> str:
    """Remove the user, password and query of each URL in a text."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)


def _remote(url: Location) -> tuple[Any, str]:
    import fsspec

    filesystem, path = fsspec.core.url_to_fs(normalise(url))
    filesystem.invalidate_cache()  # a cached listing hides what another job has written
    return filesystem, path


def is_file(path: Location) -> bool:
    return _remote_kind(path) == "file" if is_remote(path) else os.path.isfile(normalise(path))


def is_folder(path: Location) -> bool:
    return _remote_kind(path) == "directory" if is_remote(path) else os.path.isdir(normalise(path))


def _remote_kind(url: Location) -> str | None:
    """fsspec's own `isfile` takes any error of the store for a missing file."""
    filesystem, inner = _remote(url)
    try:
        return str(filesystem.info(inner)["type"])
    except (FileNotFoundError, NotADirectoryError, PermissionError):  # S3 may deny that a missing key is missing
        return None


def names(folder: Location) -> list[str]:
    """The entries of a folder; none if it does not exist."""
    try:
        if not is_remote(folder):
            return sorted(os.listdir(normalise(folder)))
        filesystem, inner = _remote(folder)
        return sorted(entry.rstrip("/").rpartition("/")[2] for entry in filesystem.ls(inner, detail=False))
    except (FileNotFoundError, NotADirectoryError):
        return []


def size(path: Location) -> int:
    if not is_remote(path):
        return os.path.getsize(normalise(path))
    filesystem, inner = _remote(path)
    return int(filesystem.size(inner))


def open_file(path: Location) -> IO[bytes]:
    if not is_remote(path):
        return open(normalise(path), "rb")
    filesystem, inner = _remote(path)
    file: IO[bytes] = filesystem.open(inner, "rb")
    return file


@contextlib.contextmanager
def open_local_copy(path: Location) -> Iterator[IO[bytes]]:
    """A remote file is fetched first, in a few tries, so that no error of the store turns up in its reader."""
    if not is_remote(path):
        with open_file(path) as file:
            yield file
        return
    with tempfile.TemporaryFile(prefix="trainer-") as local:
        for pause in (*_PAUSES_BETWEEN_TRIES, None):
            local.seek(0)
            try:
                with open_file(path) as remote:
                    shutil.copyfileobj(remote, local, 1 << 22)
                break
            except OSError as error:
                if pause is None or isinstance(error, FileNotFoundError | PermissionError):
                    raise
                time.sleep(pause)
        local.seek(0)
        yield local


def read_bytes(path: Location) -> bytes:
    with open_file(path) as file:
        return file.read()


def write(path: Location, fill: Callable[[IO[bytes]], object]) -> None:
    """Have `fill` write a file that becomes visible only when it is complete. A failure keeps the old one."""
    folder, name = split(path)
    partial = join(folder, f".{name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        if is_remote(path):
            _upload(path, partial, fill)
            return
        os.makedirs(folder, exist_ok=True)
        with open(partial, "wb") as file:
            fill(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, normalise(path))
    except BaseException:
        with contextlib.suppress(Exception):
            remove(partial)
        raise
    with contextlib.suppress(OSError):  # makes the rename durable; not every system can open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _upload(url: Location, partial: str, fill: Callable[[IO[bytes]], object]) -> None:
    # Through a local file, because an error inside `with filesystem.open(...)` commits what was written so far.
    filesystem, inner = _remote(url)
    with tempfile.TemporaryDirectory(prefix="trainer-") as scratch:
        local = os.path.join(scratch, "upload")
        with open(local, "wb") as file:
            fill(file)
        progress = {"callback": _beating()} if os.path.getsize(local) > _LARGE else {}
        if filesystem.async_impl:  # an object store: an upload is atomic, and makedirs would create a mistyped bucket
            filesystem.put_file(local, inner, **progress)
            return
        filesystem.makedirs(inner.rpartition("/")[0] or "/", exist_ok=True)
        beside = _remote(partial)[1]
        filesystem.put_file(local, beside, **progress)
        if re.search(r"[*?\[]", beside):  # `mv` would read it as a pattern
            filesystem.cp_file(beside, inner)
            filesystem.rm_file(beside)
        else:
            filesystem.mv(beside, inner)


def _beating() -> Any:
    from fsspec.callbacks import Callback

    return Callback(hooks={"pulse": liveness.beat})


def write_bytes(path: Location, data: bytes) -> None:
    write(path, lambda file: file.write(data))


def copy(source: Location, target: Location) -> None:
    with open_file(source) as original:
        write(target, lambda file: shutil.copyfileobj(original, liveness.BeatingFile(file), 1 << 22))


def copy_all(source: Location, target: Location) -> None:
    """The files of a folder."""
    for name in names(source):
        copy(join(source, name), join(target, name))


def move(source: Location, target: Location) -> None:
    if not is_remote(source):
        os.renames(normalise(source), normalise(target))
    elif is_folder(source):
        for name in names(source):
            move(join(source, name), join(target, name))
    else:
        copy(source, target)
        remove(source)


def remove(path: Location) -> None:
    """Remove a file, or a folder with all that it holds. One that is already gone is no error."""
    with contextlib.suppress(FileNotFoundError):
        if not is_remote(path):
            (shutil.rmtree if is_folder(path) else os.remove)(normalise(path))
            return
        filesystem, inner = _remote(path)
        for file in filesystem.find(inner):
            filesystem.rm_file(file)
        if not filesystem.async_impl:  # unlike an object store, it has folders of its own
            for folder in sorted(filesystem.find(inner, withdirs=True), reverse=True):
                filesystem.rmdir(folder)
