"""Where the messages of the `trainer` logger go: the console and the run's log file. The root logger is left alone."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from trainer.core.text import is_interactive

log = logging.getLogger("trainer")

LOG_FILE = "trainer_0_log.txt"


class _Console(logging.Handler):
    """Prints each message once, beside a progress bar if there is one. It never raises."""

    def emit(self, record: logging.LogRecord) -> None:
        # An error's traceback is for the log file: the caller gets the exception itself.
        if not record.exc_info and not _application_prints():
            warning = record.levelno >= logging.WARNING
            text = f"{record.levelname.title()}: " * warning + record.getMessage()
            stream = sys.stderr if warning else sys.stdout
            bars = sys.modules.get("tqdm")
            with contextlib.suppress(OSError, ValueError):  # a closed pipe must not end the run
                encoding = getattr(stream, "encoding", None) or "utf-8"
                text = text.encode(encoding, "replace").decode(encoding)
                if bars is not None and is_interactive():
                    bars.tqdm.write(text, file=stream)
                else:
                    print(text, file=stream, flush=True)


def _application_prints() -> bool:
    """Whether the application, Hydra for one, already sends our records to the console."""
    handlers = logging.getLogger().handlers if log.propagate else []
    return any(getattr(each, "stream", None) in (sys.stdout, sys.stderr) for each in handlers)


class Messages(logging.Handler):
    """Writes the log file. It is opened for each line, so that no handle outlives an error."""

    def __init__(self, is_main: bool) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._is_main = is_main
        self._path: Path | None = None
        self._early: list[str] = []

    def write_to(self, folder: Path) -> None:
        self._path = folder / LOG_FILE
        self._append("".join(self._early))

    def emit(self, record: logging.LogRecord) -> None:
        if self._path is None:
            self._early.append(self.format(record) + "\n")
        else:
            self._append(self.format(record) + "\n", hasattr(record, "from_any_process"))

    def _append(self, text: str, from_any_process: bool = False) -> None:
        if (self._is_main or from_any_process) and self._path is not None:
            with contextlib.suppress(OSError), open(self._path, "a", encoding="utf-8", errors="replace") as file:
                file.write(text)

    def note(self, text: str) -> None:
        """For the log file alone."""
        self.handle(logging.makeLogRecord({"msg": text, "levelname": "INFO"}))

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        show_on_console(self._is_main)
        added = self not in log.handlers
        log.addHandler(self)
        try:
            yield
        finally:
            if added:
                log.removeHandler(self)


def show_on_console(is_main: bool = True) -> None:
    console = next((each for each in log.handlers if isinstance(each, _Console)), None) or _Console()
    console.setLevel(logging.INFO if is_main else logging.WARNING)
    log.addHandler(console)
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO if is_main else logging.WARNING)
