"""TensorBoard event files."""

import contextlib
import json
import logging
import os
import textwrap
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer.core import storage
from trainer.logging import media
from trainer.logging.base_dash_logger import VendorLogger, in_background

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

EVENTS = "events.out.tfevents."


class TensorboardLogger(VendorLogger):
    """Writes event files. Several threads may use it at once.

    Args:
        log_dir: The folder or URL for them.
        model_name: Kept as an attribute, for subclasses written for Coqui's trainer.
    """

    package = "tensorboard"

    def __init__(self, log_dir: str | os.PathLike[str], model_name: str = "") -> None:
        super().__init__()
        self.log_dir = storage.normalise(log_dir)
        self.model_name = model_name
        self._purge_from: int | None = None
        self._warned = False

    @property
    def writer(self) -> "SummaryWriter":
        """Torch's own `SummaryWriter`, for what the methods here do not cover."""
        with self._lock:
            writer: SummaryWriter = self.run
            if self._purge_from is not None:
                from tensorboard.compat.proto.event_pb2 import Event, SessionLog

                for _ in range(2):  # the server's Python reader ignores the first marker of a folder
                    marker = Event(session_log=SessionLog(status=SessionLog.START))
                    writer._get_file_writer().add_event(marker, self._purge_from)
                self._purge_from = None
            return writer

    def load(self) -> None:
        """Left to the background, so that the first step does not wait: loader workers have no use for it."""

    def _open(self) -> "SummaryWriter":
        from torch.utils.tensorboard import SummaryWriter

        earlier = self._event_files()
        writer = SummaryWriter(self.log_dir, flush_secs=10)
        for name in self._event_files() - earlier:
            # Files are read in the order of their names, and within one second that need not be their age.
            if any(other > name and other.split(".")[3] == name.split(".")[3] for other in earlier):
                writer.close()
                storage.remove(storage.join(self.log_dir, name))
                time.sleep(1 - time.time() % 1)
                return SummaryWriter(self.log_dir, flush_secs=10)
        return writer

    def _event_files(self) -> set[str]:
        return {name for name in storage.names(self.log_dir) if name.startswith(EVENTS)}

    def _close(self, run: "SummaryWriter") -> None:
        run.close()

    @contextlib.contextmanager
    def _surviving_the_disk(self) -> Iterator[None]:
        """A writer that has failed once fails for good, so the next record gets a new one."""
        try:
            with self._lock:
                yield
        except OSError as error:
            self._run = None
            if in_background():
                raise
            if not self._warned:  # models call this logger from the training thread, which has to go on
                logging.getLogger("trainer").warning("TensorBoard could not write a record: %s", error)
            self._warned = True

    def rewind(self, step: int) -> None:
        super().rewind(step)
        self._purge_from = step + 1

    def _add_numbers(self, numbers: Mapping[str, float], step: int) -> None:
        with self._surviving_the_disk():
            for title, value in numbers.items():
                self.writer.add_scalar(title, value, step)

    def add_text(self, title: str, text: str, step: int) -> None:
        with self._surviving_the_disk():
            self.writer.add_text(title, text, step)

    def add_config(self, config: Any) -> None:
        text = json.dumps(media.config_data(config), indent=2, ensure_ascii=False)
        self.add_text("config", textwrap.indent(text, "    "), self._start_step)  # a code block: no markup applies

    def add_figure(self, title: str, figure: Any, step: int) -> None:
        pixels = np.array(media.draw(figure).image())
        with self._surviving_the_disk():
            self.writer.add_image(title, pixels, step, dataformats="HWC")

    def add_audio(self, title: str, audio: Any, step: int, sample_rate: int) -> None:
        mono = media.samples(audio).mean(axis=1)
        with self._surviving_the_disk():
            self.writer.add_audio(title, mono, step, sample_rate=int(sample_rate))

    def add_spreads(self, spreads: Mapping[str, media.Spread], step: int) -> None:
        super().add_spreads(spreads, step)
        for name, each in spreads.items():
            if count := sum(each.counts):
                limits = np.linspace(each.low, each.high, len(each.counts) + 1)[1:].tolist()
                total, squares = count * each.mean, count * (each.std**2 + each.mean**2)
                with self._surviving_the_disk():
                    self.writer.add_histogram_raw(
                        f"weights/{name}", each.low, each.high, count, total, squares, limits, each.counts, step
                    )

    def flush(self) -> None:
        with self._surviving_the_disk():
            if self.is_open:
                self._run.flush()

    def finish(self) -> None:
        with self._surviving_the_disk():
            super().finish()
