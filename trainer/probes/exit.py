"""Reporting to the command that launched the script, and ending the process."""

import contextlib
import math
import os
import sys
import traceback
from typing import Any, NoReturn

from trainer.core.probe_request import ProbeRequest
from trainer.hooks.dispatcher import Listener
from trainer.parts import Parts


class ProbeExit:
    """Training never returns to the script, even through an error: its `finally` might publish the model."""

    def __init__(self, request: ProbeRequest, parts: Parts) -> None:
        self.request = request
        self.processes = parts.run.processes
        self.report: dict[str, Any] = {}
        self._datasets = parts.datasets
        self._store = parts.checkpointer.store
        for event in ("after_error", "after_cancel"):
            parts.hooks.listen(event, Listener(self._fail, request.role, -math.inf))

    def note(self, **facts: Any) -> None:
        self.report |= facts
        self.request.write_report(self.processes.rank, self.report)

    def finish(self, **facts: Any) -> NoReturn:
        """Every process must call it."""
        self._store.writer.wait()
        self.note(**facts, is_complete=True)
        self.processes.any(True)  # none may leave while another still needs it
        self._exit(0)

    def _fail(self, trainer: object) -> NoReturn:
        error = sys.exception()
        traceback.print_exception(error)
        self.note(error=" ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]))
        self._exit(1)

    def _exit(self, status: int) -> NoReturn:
        for close in (self._datasets.train.close, self._datasets.eval.close, sys.stdout.flush, sys.stderr.flush):
            with contextlib.suppress(Exception):
                close()
        os._exit(status)
