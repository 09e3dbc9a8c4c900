"""Showing how far a stream's replay has come."""

import logging
import time

from trainer.core import liveness
from trainer.core.text import is_interactive, open_bar

log = logging.getLogger("trainer")

_SECONDS_BETWEEN_LINES = 10.0


class ReplayProgress:
    """A bar in a terminal, and a line now and then elsewhere."""

    def __init__(self, total: int, reason: str, is_main: bool) -> None:
        log.info("Replaying %s samples of the stream to reach the checkpoint's position, as %s.", f"{total:,}", reason)
        self._bar = open_bar("Replaying", 0, total, "samples") if is_main and is_interactive() else None
        self._total = total
        self._last_line = time.monotonic()

    def show(self, done: int) -> None:
        liveness.beat()
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info("Replayed %s of %s samples.", f"{done:,}", f"{self._total:,}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
