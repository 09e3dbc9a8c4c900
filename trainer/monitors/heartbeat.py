"""Keeping `status.json` up to date, for `trainer status`."""

import math
import time
from collections import deque
from typing import Any

from trainer.checkpoints.run_folder import RunFolder
from trainer.checkpoints.store import CheckpointStore
from trainer.core.state import RunState
from trainer.core.status import STATUS_FILE, this_process, write_note
from trainer.run.length import RunLength
from trainer.run.reporter import Reporter

_BEATS_FOR_THE_SPEED = 300


class Heartbeat:
    """It only reads the run, so any thread may call it."""

    def __init__(
        self, folder: RunFolder, state: RunState, length: RunLength, reporter: Reporter, store: CheckpointStore
    ) -> None:
        self._folder = folder
        self._state = state
        self._length = length
        self._reporter = reporter
        self._store = store
        self._process = this_process()
        self._marks: deque[tuple[float, int, float | None]] = deque(maxlen=_BEATS_FOR_THE_SPEED)
        self.seconds_between = 30.0 if folder.is_remote else 1.0

    def write(self, state: str, **more: Any) -> None:
        run, best = self._state, self._store.best
        note = {
            "state": state,
            "step": run.steps_done,
            "epoch": run.epoch,
            "updates": run.updates_done,
            "tokens": run.tokens_seen,
            **self._pace(),
            "latest": {name: value for name, value in self._reporter.latest_record.items() if math.isfinite(value)},
            "best": best and {key: best[key] for key in ("name", "value", "step")},
            "beat": self.seconds_between,
        }
        self._folder.confirm_owner()
        write_note(self._folder.file(STATUS_FILE), note | self._process | more)

    def _pace(self) -> dict[str, float | None]:
        """By the clock on the wall, so that evaluations and saves count."""
        now, step, share = time.monotonic(), self._state.steps_done, self._length.share_done()
        marks = self._marks
        if marks and (step < marks[-1][1] or (share is not None and marks[0][2] is None)):
            marks.clear()  # it has gone back, or has only now learnt its length
        marks.append((now, step, share))
        then, step_then, share_then = marks[0]
        speed = (step - step_then) / (now - then) if now > then else None
        if share is None or share_then is None or share <= share_then:
            return {"steps_per_second": speed, "seconds_left": None}
        return {"steps_per_second": speed, "seconds_left": max(0.0, 1 - share) * (now - then) / (share - share_then)}
