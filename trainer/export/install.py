"""Putting a complete export in its place, so that a failure leaves an earlier one as it was."""

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints.run_folder import LAUNCH_FILE
from trainer.core import storage
from trainer.errors import CheckpointError
from trainer.export.weights import EXTRA_FILE

_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def files_in(folder: Path) -> list[str]:
    """Relative names, with the weights last: where they are, the rest is too."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(names, key=lambda name: (name.endswith(".safetensors"), name))


def outdated(present: Collection[str], new: Collection[str]) -> list[str]:
    """An earlier export's weights that the new ones do not overwrite, and that a loader might prefer."""
    if not any(map(_WEIGHTS.fullmatch, new)):
        return []
    return [name for name in present if name not in new and (_WEIGHTS.fullmatch(name) or name == EXTRA_FILE)]


@contextlib.contextmanager
def staged(target: storage.Location) -> Iterator[Path]:
    """An empty folder whose files go to `target` if the block succeeds. Other files there are left alone."""
    target = storage.normalise(target)
    shown, remote = storage.without_credentials(target), storage.is_remote(target)
    if storage.is_file(target):
        raise CheckpointError(f"{shown} is a file. An export is a folder.")
    if any(name == LAUNCH_FILE or checkpoint_format.NUMBERED.fullmatch(name) for name in storage.names(target)):
        raise CheckpointError(f"{shown} is a run folder, whose config.json an export would replace. Use a subfolder.")
    is_new = not remote and not os.path.isdir(target)
    try:
        if is_new:
            os.makedirs(target)
        # Inside the target, so that the files are renamed, and need no room on another disk.
        with tempfile.TemporaryDirectory(prefix=".export-", dir=None if remote else target) as scratch:
            (new := Path(scratch, "new")).mkdir()
            yield new
            if remote:
                _upload(new, target)
            else:
                _swap(new, Path(target), Path(scratch, "old"))
    except BaseException as error:
        if is_new:
            with contextlib.suppress(OSError):
                os.rmdir(target)
        if isinstance(error, CheckpointError) or not isinstance(error, Exception):
            raise
        reason = storage.without_credentials(str(error))
        raise CheckpointError(f"Could not export to {shown}: {reason}. Any earlier export is untouched.") from error


def _swap(new: Path, target: Path, old: Path) -> None:
    names = files_in(new)
    old.mkdir()
    with contextlib.ExitStack() as undo:
        for place, name in enumerate([*names, *outdated(storage.names(target), names)]):
            path, kept = target / name, old / str(place)
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_file():
                try:
                    os.link(path, kept, follow_symlinks=False)  # so that even a kill leaves no name without a file
                except (OSError, NotImplementedError):
                    shutil.copy2(path, kept)
                undo.callback(os.replace, kept, path)
            elif not path.exists():
                undo.callback(path.unlink, missing_ok=True)
            if name in names:
                _settle(new / name, mode_of=new)
                os.replace(new / name, path)
            else:
                path.unlink()
        undo.pop_all()


def _settle(path: Path, mode_of: Path) -> None:
    with contextlib.suppress(OSError):  # safetensors makes files that only their owner can read
        path.chmod(mode_of.stat().st_mode & 0o666)
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


def _upload(new: Path, target: str) -> None:
    """A store cannot rename, so the files wait beside an earlier export until all have arrived."""
    names, present = files_in(new), storage.names(target)
    waiting = storage.join(target, f".export-{uuid.uuid4().hex[:8]}") if present else target
    try:
        for name in names:
            storage.copy(new / name, storage.join(waiting, name))
    except BaseException:
        with contextlib.suppress(Exception):
            storage.remove(waiting)  # it was new or empty, so it holds only our files
        raise
    if waiting == target:
        return
    filesystem, inner = _filesystem(target)
    try:
        for name in names:
            if not filesystem.async_impl:
                filesystem.makedirs(f"{inner}/{name}".rpartition("/")[0], exist_ok=True)
            filesystem.cp_file(f"{inner}/{storage.split(waiting)[1]}/{name}", f"{inner}/{name}")
        for name in outdated(present, names):
            storage.remove(storage.join(target, name))
    except Exception as error:
        message = f"Only part of the export in {target} was replaced: {error}. The whole new one is in {waiting}"
        raise CheckpointError(storage.without_credentials(message)) from error
    storage.remove(waiting)


def _filesystem(url: str) -> Any:
    import fsspec

    return fsspec.core.url_to_fs(url)
