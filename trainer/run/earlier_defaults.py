"""Runs that were stored before some defaults changed. Each goes on with the maths that it began with."""

from collections.abc import Mapping
from typing import Any

from trainer.config import TrainerConfig

# Kept in `launch.json` from a run's start. A run without it has the defaults below, and `Launch.has_old_maths`.
MATHS_VERSION = 2

OLD_DEFAULTS = {
    "mixed_precision": False,
    "scheduler_after_epoch": True,
    "on_spike": "warn",
    "master_weights": False,
    "skip_padding": False,
}
_NEW_FIELDS = ("master_weights", "restore_skip", "skip_padding", "optimizer_every")


def _left_at_default(script: Mapping[str, Any]) -> list[str]:
    return [name for name in OLD_DEFAULTS if script[name] == getattr(TrainerConfig, name)]


def in_todays_terms(recorded: Mapping[str, Any], script: Mapping[str, Any]) -> dict[str, Any]:
    """A script's settings as they were `recorded`, but for the defaults that have changed under it since."""
    unchanged = [name for name in _left_at_default(script) if recorded.get(name) in (None, OLD_DEFAULTS[name])]
    return {**recorded, **{name: script[name] for name in unchanged}}


def in_old_terms(script: Mapping[str, Any]) -> dict[str, Any]:
    """A script's settings as they would have been recorded before."""
    settings = {**script, **{name: OLD_DEFAULTS[name] for name in _left_at_default(script)}}
    return {name: value for name, value in settings.items() if name not in _NEW_FIELDS}
