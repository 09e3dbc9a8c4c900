"""Trackio."""

import os
import uuid
from collections.abc import Mapping
from typing import Any

from trainer.logging import media
from trainer.logging.base_dash_logger import DEFAULT_PROJECT, VendorLogger, safe_name


class TrackioLogger(VendorLogger):
    """Logs to Trackio.

    Args:
        project: The Trackio project.
        name: The run's name in it.
        **kwargs: For `trackio.init`, such as `space_id`.
    """

    package = "trackio"

    def __init__(self, project: str | None = None, name: str | None = None, **kwargs: Any) -> None:
        super().__init__()
        self.project = project or DEFAULT_PROJECT
        self.name = name or "run"
        self.options = kwargs
        self._replayed: set[tuple[str, int, float]] = set()

    def _open(self) -> Any:
        import trackio

        if self.run_id:
            self._replayed = self._stored(self.run_id)
        else:  # Trackio continues a run by its name, which also becomes a folder
            self._remember(safe_name(self.name, r"[^\w. -]") + f"-{uuid.uuid4().hex[:6]}")
        defaults = {"embed": False, "auto_log_cpu": False, "auto_log_gpu": False, "capture_console": False}
        run = trackio.init(self.project, self.run_id, **{**defaults, "resume": "allow", **self.options})
        run.config.pop("_Command", None)  # it may hold a token
        return run

    def _stored(self, name: str) -> set[tuple[str, int, float]]:
        """Points cannot be deleted, so a replayed one is left out if the local store has it already."""
        from trackio.sqlite_storage import SQLiteStorage

        rows = (row for row in SQLiteStorage.get_logs(self.project, name) if row["step"] >= self._start_step)
        return {(key, row["step"], value) for row in rows for key, value in row.items() if isinstance(value, float)}

    def _close(self, run: Any) -> None:
        run.finish()

    def _add_numbers(self, numbers: Mapping[str, float], step: int) -> None:
        run = self.run
        if new := {name: value for name, value in numbers.items() if (name, step, value) not in self._replayed}:
            run.log(new, step=step)

    def add_text(self, title: str, text: str, step: int) -> None:
        import trackio

        self.run.log({title: trackio.Markdown(text)}, step=step)

    def add_figure(self, title: str, figure: Any, step: int) -> None:
        import trackio

        self.run.log({title: trackio.Image(media.draw(figure).image())}, step=step)

    def add_audio(self, title: str, audio: Any, step: int, sample_rate: int) -> None:
        import trackio

        with media.as_file("audio.wav", media.wav(audio, sample_rate)) as path:  # an array would be normalised
            self.run.log({title: trackio.Audio(str(path))}, step=step)

    def add_config(self, config: Any) -> None:
        run = self.run
        run.config.update({name.lstrip("_"): value for name, value in media.config_data(config).items()})
        run._config_logged = False  # it travels with a record, and otherwise only with the first
        run.log({}, step=self._start_step)

    def add_artifact(
        self, file_or_dir: str | os.PathLike[str], name: str, artifact_type: str, aliases: list[str] | None = None
    ) -> None:
        with media.on_disk(file_or_dir) as path:
            run = self.run
            own = [alias for alias in aliases or () if alias != "latest"]  # Trackio moves that one itself
            run.log_artifact(path, name=safe_name(f"{name}-{self.run_id}"), type=artifact_type, aliases=own)

    def flush(self) -> None:
        # Trackio has no public flush, and a kill would lose the half second that it holds back.
        if self.is_open and self.run._is_local:
            with self.run._client_lock:
                self.run._flush_queues_inline()
