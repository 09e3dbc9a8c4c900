"""What produced each epoch: the code, the versions, the machine and the command."""

import getpass
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trainer.config import TrainerArgs, TrainerConfig
from trainer.core.table import Stateful
from trainer.settings.privacy import shareable_command
from trainer.version import __version__

_IF_IN_USE = ("transformers", "peft")


def script_path() -> str | None:
    path = getattr(sys.modules.get("__main__"), "__file__", None)
    return path if path and os.path.isfile(path) and os.path.basename(path) != "__main__.py" else None


def git(*arguments: str) -> str | None:
    """Git's answer for the script's repository, or None if there is none."""
    folder = os.path.dirname(os.path.abspath(script_path() or "." + os.sep + "script"))
    try:
        command = ["git", "--no-optional-locks", "-C", folder, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()


def without_private_words(command: Sequence[str]) -> list[str]:
    return shareable_command(command, TrainerArgs, TrainerConfig)


def _describe() -> dict[str, Any]:
    try:
        user = getpass.getuser()
    except (OSError, KeyError):  # a container's user may have no name
        user = ""
    status = git("status", "--porcelain=v2", "--branch", "--untracked-files=no")
    lines = (status or "").splitlines()
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid")), "(initial)")
    return {
        "git_commit": None if commit == "(initial)" else commit,
        "git_dirty": None if status is None else any(not line.startswith("#") for line in lines),
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "steady-trainer": __version__,
            **{
                name: str(getattr(sys.modules[name], "__version__", "")) for name in _IF_IN_USE if sys.modules.get(name)
            },
        },
        "host": platform.node(),
        "user": user,
        "command_line": without_private_words(sys.argv),
    }


class Provenance(Stateful):
    """A list of records, each valid from its `epoch` until the next. It is read once: a process's code stays."""

    def __init__(self) -> None:
        self.records: list[dict[str, Any]] = []
        self._now: dict[str, Any] | None = None

    def record(self, epoch: int) -> None:
        self._now = self._now or _describe()
        if not self.records or {**self.records[-1], "epoch": epoch} != {**self._now, "epoch": epoch}:
            self.records.append({"epoch": epoch, **self._now})

    def state_dict(self) -> list[dict[str, Any]]:
        return self.records

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        # An earlier release stored the command whole.
        self.records = [each | {"command_line": without_private_words(each["command_line"])} for each in state]
