"""Putting a complete export in its place, so that a failure leaves an earlier one as it was."""

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints.run_folder import LAUNCH_FILE
from trainer.core import storage
from trainer.errors import CheckpointError
from trainer.export import manifest
from trainer.export.manifest import MANIFEST_FILE, EarlierExport

_SCRATCH_OF_EARLIER_RELEASES = re.compile(r"\.export-\w{8}")


def files_in(folder: Path) -> list[str]:
    """Relative names, with their list first and the weights last: where those are, the rest is too."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(names, key=lambda name: (name != MANIFEST_FILE, name.endswith(".safetensors"), name))


def _scratch_name() -> str:
    """That of a partial file, which the next export to a folder and the next launch of a run both remove."""
    return f".export.{uuid.uuid4().hex[:8]}.partial"


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    scratch = folder / _scratch_name()
    scratch.mkdir(mode=0o700, parents=True)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _remove_leftovers(target: str) -> None:
    for name in storage.names(target):
        is_ours = storage.PARTIAL.fullmatch(name) and (name.startswith(".export.") or storage.is_remote(target))
        if is_ours or _SCRATCH_OF_EARLIER_RELEASES.fullmatch(name):
            storage.remove(storage.join(target, name))


def _earlier_export(target: str) -> EarlierExport:
    return EarlierExport(
        storage.names(target),
        is_file=lambda name: storage.is_file(storage.join(target, name)),
        read=lambda name: storage.read_bytes(storage.join(target, name)),
    )


def _is_base_of(export: Path, target: str) -> bool:
    base = manifest.base_named_in(export)
    return os.path.isdir(base) and os.path.isdir(target) and os.path.samefile(base, target)


@contextlib.contextmanager
def staged(target: storage.Location) -> Iterator[Path]:
    """An empty folder whose files replace any export at `target` if the block succeeds. Other files there stay."""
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
        _remove_leftovers(target)
        # Inside the target, so that the files are renamed, and need no room on another disk.
        with scratch_in(Path(tempfile.gettempdir() if remote else target)) as scratch:
            (new := scratch / "new").mkdir()
            yield new
            earlier, names = _earlier_export(target), [*files_in(new), MANIFEST_FILE]
            outdated = [] if _is_base_of(new, target) else earlier.outdated_by(names)
            (new / MANIFEST_FILE).write_bytes(manifest.encode({*earlier.files, *names} - {*outdated}))
            if remote:
                _upload(new, target, outdated)
            else:
                _swap(new, Path(target), scratch / "old", outdated)
    except BaseException as error:
        if is_new:
            with contextlib.suppress(OSError):
                os.rmdir(target)
        if isinstance(error, CheckpointError) or not isinstance(error, Exception):
            raise
        reason = storage.without_credentials(str(error))
        raise CheckpointError(f"Could not export to {shown}: {reason}. Any earlier export is untouched.") from error


def _swap(new: Path, target: Path, old: Path, outdated: list[str]) -> None:
    """The outdated files go before their list does, so that after a kill the next export knows all that is left."""
    names = files_in(new)
    for name in names:
        _settle(new / name, mode_of=new)
    old.mkdir()
    with contextlib.ExitStack() as undo:
        for place, name in enumerate([*outdated, *names]):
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
                os.replace(new / name, path)
            else:
                path.unlink()
        undo.pop_all()
    for folder in sorted({each for name in outdated for each in Path(name).parents[:-1]}, reverse=True):
        with contextlib.suppress(OSError):  # it still has files
            (target / folder).rmdir()


def _settle(path: Path, mode_of: Path) -> None:
    with contextlib.suppress(OSError):  # safetensors makes files that only their owner can read
        path.chmod(mode_of.stat().st_mode & 0o666)
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


def _upload(new: Path, target: str, outdated: list[str]) -> None:
    """A store cannot rename, so the files wait beside an earlier export until all have arrived."""
    names, present = files_in(new), storage.names(target)
    waiting = storage.join(target, _scratch_name()) if present else target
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
        for name in outdated:
            storage.remove(storage.join(target, name))
        for name in names:
            if not filesystem.async_impl:
                filesystem.makedirs(f"{inner}/{name}".rpartition("/")[0], exist_ok=True)
            filesystem.cp_file(f"{inner}/{storage.split(waiting)[1]}/{name}", f"{inner}/{name}")
    except Exception as error:
        message = f"Only part of the export in {target} was replaced: {error}. The whole new one is in {waiting}"
        raise CheckpointError(storage.without_credentials(message)) from error
    storage.remove(waiting)


def _filesystem(url: str) -> Any:
    import fsspec

    return fsspec.core.url_to_fs(url)
