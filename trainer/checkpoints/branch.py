"""Copying what a run needs to go on from one checkpoint into another folder. The original is only read."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from trainer.checkpoints import ranking
from trainer.checkpoints.format import BEST_FILE, missing, numbered_files
from trainer.checkpoints.outbox import stored_at
from trainer.checkpoints.run_folder import LAUNCH_FILE, RunFolder
from trainer.core import storage

log = logging.getLogger("trainer")

UNFINISHED = "is_being_copied"  # in `launch.json`, until the branch is whole


def copy_run(
    source: str, name: str, saved: Mapping[str, Any], target: RunFolder, logs: Iterable[str], launch: Mapping[str, Any]
) -> str:
    """The checkpoint `name`, the best models and the anchors up to it, and the `logs`. Returns the copy's path."""
    keeper = saved["keeper"]

    def copy(file: str, new_name: str) -> bool:
        if not storage.is_file(path := stored_at(source, file)):
            return False
        if folder := keeper["files"].get(new_name):
            storage.copy_all(storage.join(source, folder), target.file(folder))
        storage.copy(path, target.file(new_name))
        return True

    target.write_json(LAUNCH_FILE, {**launch, UNFINISHED: True})
    for _, left in numbered_files(target.path):  # by a killed try
        storage.remove(target.file(left))
    for each in logs:
        if storage.is_file(path := stored_at(source, each)):
            storage.copy(path, target.local / each)
    new_name = f"best_model_{saved['step']}.pth" if name == BEST_FILE else name
    best = ranking.files(keeper["best"])
    for file in (each for each in (*best, *keeper.get("protected", ())) if each != new_name):
        if not copy(file, file) and file in best[:1]:
            log.warning(
                "The best model up to here, of step %s, is no longer in the original run, so the branch has no "
                "best_model.pth until it improves on it.",
                keeper["best"]["step"],
            )
    if not copy(name, new_name):  # a live original has pruned it
        raise missing(storage.join(source, name))
    target.send_logs()
    return target.file(new_name)
