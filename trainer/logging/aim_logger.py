"""Aim, in a local repository or on an `aim://` server."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.logging import media
from trainer.logging.base_dash_logger import DEFAULT_PROJECT, VendorLogger, safe_name, split_tags


class AimLogger(VendorLogger):
    """Logs to Aim.

    Args:
        repo: A folder or an `aim://` address. Without one, Aim looks for `.aim` from the working directory upward.
        model_name: The experiment.
        tags: Joined by commas.
        run_name: The run's name in it.
    """

    package = "aim"

    def __init__(
        self,
        repo: str | os.PathLike[str] | None = None,
        model_name: str | None = None,
        tags: str | None = None,
        *,
        run_name: str | None = None,
    ) -> None:
        super().__init__()
        self.repo = os.fspath(repo) if repo else None
        if self.repo and "://" not in self.repo:
            self.repo = os.path.abspath(os.path.expanduser(self.repo))
        self.model_name = model_name or DEFAULT_PROJECT
        self.run_name = run_name
        self.tags = split_tags(tags)

    def _open(self) -> Any:
        import aim
        from aim.sdk.lock_manager import LockManager
        from aim.sdk.repo_utils import get_repo

        repo = get_repo(self.repo)
        earlier = self.run_id if self.run_id and repo.run_exists(self.run_id) else None
        # A killed run leaves its lock behind. Forcing when there is none prints a false alarm about corruption.
        locked = bool(earlier) and (repo.is_remote_repo or LockManager(repo.path).get_run_lock_info(earlier).locked)
        run = aim.Run(
            earlier,
            repo=repo,
            experiment=self.model_name,
            force_resume=locked,
            system_tracking_interval=None,
            capture_terminal_logs=False,
        )
        self._remember(run.hash)
        if self.run_name:
            run.name = self.run_name
        for tag in set(self.tags) - set(run.tags):
            run.add_tag(tag)
        return run

    def _close(self, run: Any) -> None:
        run.close()

    def _add_numbers(self, numbers: Mapping[str, float], step: int) -> None:
        for name, value in numbers.items():
            self.run.track(value, name=name, step=step)

    def add_text(self, title: str, text: str, step: int) -> None:
        import aim

        self.run.track(aim.Text(text), name=title, step=step)

    def add_figure(self, title: str, figure: Any, step: int) -> None:
        import aim

        self.run.track(aim.Image(media.draw(figure).image(), format="png"), name=title, step=step)

    def add_audio(self, title: str, audio: Any, step: int, sample_rate: int) -> None:
        import aim

        self.run.track(aim.Audio(media.wav(audio, sample_rate), format="wav"), name=title, step=step)

    def add_config(self, config: Any) -> None:
        self.run["hparams"] = data = media.config_data(config)
        if data.get("run_description"):
            self.run.description = data["run_description"]

    def add_artifact(
        self, file_or_dir: str | os.PathLike[str], name: str, artifact_type: str, aliases: list[str] | None = None
    ) -> None:
        run = self.run
        if run.artifacts_uri is None:
            if run.repo.is_remote_repo:
                raise ValueError("An Aim server stores no files. Call `logger.run.set_artifacts_uri(...)` first.")
            run.set_artifacts_uri(f"file://{Path(run.repo.path).absolute() / 'artifacts'}")
        with media.on_disk(file_or_dir) as path:
            if path.is_dir():
                run.log_artifacts(str(path), name=safe_name(name), block=True)
            else:
                run.log_artifact(str(path), name=f"{safe_name(name)}/{path.name}", block=True)
