"""Continuing from a run of coqui-tts-trainer 0.3 or 0.4."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints.run_folder import Stamp
from trainer.core import storage
from trainer.core.state import RunState
from trainer.errors import CheckpointError
from trainer.run.launch import ForeignRuns
from trainer.scoring.target import Target

log = logging.getLogger("trainer")


def _as_list(states: Any, own_key: str) -> list[Any]:
    """One state, a list of them or a dict of them, as a list."""
    if isinstance(states, dict):
        return [states] if own_key in states else list(states.values())
    return [each for each in states or () if each is not None]


def loss_value(loss: Any) -> float | None:
    """The number that Coqui ranks models by, from a number or a dict of losses. None unless it is finite."""
    if isinstance(loss, Mapping):
        loss = loss.get("train_loss") if loss.get("eval_loss") is None else loss["eval_loss"]
    return float(loss) if loss is not None and math.isfinite(loss) else None


def best_in(saved: dict[str, Any]) -> float | None:
    """The loss that a file records for itself."""
    return loss_value(saved.get("model_loss"))


def upgrade(saved: dict[str, Any], path: str, optimizers: int, target: Target) -> dict[str, Any]:
    """Add what our format has, as far as it can be known."""
    if "step" not in saved or not saved.get("optimizer"):
        raise CheckpointError(f"{path} holds weights but no training state. Use restore_path to start a run from it.")
    folder, name = storage.split(path)
    at_epoch_end = name.startswith("best_model") and not (saved.get("config") or {}).get("run_eval_steps")
    state = RunState(epoch=saved.get("epoch", 0) + at_epoch_end, steps_done=saved["step"], updates_done=saved["step"])
    best = None
    for file in [name for _, name in checkpoint_format.numbered_files(folder, "best_model")][:1] or ["best_model.pth"]:
        try:
            other = saved if file == name else checkpoint_format.read(storage.join(folder, file))
        except CheckpointError:
            continue
        if (value := best_in(other)) is not None:
            best = {
                **vars(target),
                "value": value,
                "step": other.get("step"),
                "epoch": other.get("epoch"),
                "file": file,
            }
    states = _as_list(saved["optimizer"], "param_groups")
    log.warning(
        "%s was written by Coqui's trainer. Its weights, optimizer, schedule, step and best loss are restored. That "
        "format has no data position, random state or history, so training goes on from the start of epoch %d.",
        name,
        state.epoch + 1,
    )
    return {
        "about_model": {},
        "last_record": {},
        **saved,
        "optimizer": [states] if optimizers == 1 and len(states) > 1 else states,  # Capacitron's state is a list
        "scheduler": _as_list(saved.get("scheduler"), "last_epoch"),
        "state": state.state_dict(),
        "keeper": {"best": best, "files": {}},
    }


COQUI_RUNS = ForeignRuns(
    stamp=Stamp(r"(?P<time>[A-Za-z]+-\d\d-\d{4}_\d\d\+\d\d[AP]M)-[0-9a-f]+", "%B-%d-%Y_%I+%M%p"),
    extra_settings=("restore_path", "github_branch"),
    upgrade=upgrade,
    best_in=best_in,
)
