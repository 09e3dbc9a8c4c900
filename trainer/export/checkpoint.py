"""A checkpoint as it may be sent to a dashboard. The one in the run folder keeps all settings."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoints import format as checkpoint_format
from trainer.export.folder import is_models_config
from trainer.logging import media
from trainer.settings.privacy import shareable, without_secrets

_SETTINGS_IN_A_LAUNCH = ("config", "model_settings", "set_in_run")
_WITH_TEXT_OF_THE_USERS = ("config", "launch", "about_model", "optimizer", "scheduler", "hooks")


@contextlib.contextmanager
def shareable_checkpoint(path: str, config: Any, model: Any) -> Iterator[Path]:
    """The file itself if it has nothing to hold back, or else a copy of the same name."""
    with media.on_disk(path) as file:
        saved = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        shared = {key: saved[key] for key in _WITH_TEXT_OF_THE_USERS if key in saved}
        if not is_models_config(config, getattr(model, "config", None)):
            shared |= _with_shareable_settings(
                {key: saved[key] for key in ("config", "launch") if key in saved}, config
            )
        shared = saved | without_secrets(shared)
        if shared == saved:  # their tensors are the same objects, and are not compared
            yield file
            return
        with tempfile.TemporaryDirectory(prefix="trainer-") as scratch:
            checkpoint_format.write_encoded(copy := Path(scratch, file.name), shared)
            yield copy


def _with_shareable_settings(record: Any, config: Any) -> Any:
    if not isinstance(record, dict):
        return record
    return {
        key: shareable(value, config) if key in _SETTINGS_IN_A_LAUNCH else _with_shareable_settings(value, config)
        for key, value in record.items()
    }
