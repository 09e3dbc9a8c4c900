"""What `trainer check` and `trainer replay` tell the trainer inside a script, through the environment."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.core.events import as_plain

VARIABLE = "STEADY_TRAINER_ORDER"


@dataclass(frozen=True)
class ProbeRequest:
    """The trainer writes to `folder` only, leaves a report there for each process, and ends the process."""

    role: str  # "first", "repeat", "resume" or "evaluation" in a check, or "replay"
    folder: str
    start: str = ""  # the checkpoint to go on from
    updates: int = 0  # of a check
    half: int = 0  # the windows before its stop or its evaluation
    run: str = ""  # of a replay
    step: int = 0
    save: str = ""

    @classmethod
    def from_environment(cls) -> "ProbeRequest | None":
        text = os.environ.get(VARIABLE)
        return cls(**json.loads(text)) if text else None

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(dataclasses.asdict(self))}

    def file(self, name: str, rank: int) -> Path:
        return Path(self.folder, f"{name}_{rank}")

    def write_report(self, rank: int, report: dict[str, Any]) -> None:
        self.file(self.role, rank).write_text(json.dumps(report, default=as_plain))

    def read_report(self, rank: int) -> dict[str, Any]:
        path = self.file(self.role, rank)
        return dict(json.loads(path.read_text())) if path.exists() else {}
