"""Copying what a run needs to go on from one checkpoint into another folder. The original is only read."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from trainer.checkpoints import ranking
from trainer.checkpoints.format import BEST_FILE
from trainer.checkpoints.run_folder import RunFolder
from trainer.core import storage

log = logging.getLogger("trainer")


def copy_run(checkpoint: str, saved: Mapping[str, Any], target: RunFolder, logs: Iterable[str]) -> str:
    """The checkpoint, the best model up to it, and the `logs`. Returns the path of the checkpoint's copy."""
    source, name = storage.split(checkpoint)
    shards, best = saved["keeper"]["files"], saved["keeper"]["best"]

    def copy(file: str, new_name: str) -> None:
        folder = shards.get(new_name)
        for part in storage.names(storage.join(source, folder)) if folder else ():
            storage.copy(storage.join(source, f"{folder}/{part}"), target.file(f"{folder}/{part}"))
        storage.copy(storage.join(source, file), target.file(new_name))

    for each in logs:
        if storage.is_file(storage.join(source, each)):
            storage.copy(storage.join(source, each), target.local / each)
    new_name = f"best_model_{saved['step']}.pth" if name == BEST_FILE else name
    if best and best["file"] not in (None, new_name):
        if storage.is_file(storage.join(source, best["file"])):
            copy(best["file"], best["file"])
        else:
            log.warning(
                "The best model up to here, of step %s, is no longer in the original run, so the branch has no "
                "best_model.pth until it improves on it.",
                best["step"],
            )
    for file in ranking.files(best)[1:]:
        if file != new_name and storage.is_file(storage.join(source, file)):
            copy(file, file)
    copy(name, new_name)  # last, since it makes the folder a run that can be continued
    return target.file(new_name)
