"""ClearML."""

import math
import os
import random
import tempfile
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from trainer.core import storage
from trainer.logging import media
from trainer.logging.base_dash_logger import DEFAULT_PROJECT, VendorLogger, split_tags

# Whatever is not named here gets patched. Without `detect_repository`, ClearML does not ask its vendor for updates.
BINDINGS = (
    *("catboost", "detect_repository", "fastai", "gradio", "hydra", "joblib", "lightgbm", "matplotlib"),
    *("megengine", "pytorch", "scikit", "tensorboard", "tensorflow", "tfdefines", "xgboost"),
)


def _plot_and_series(title: str) -> tuple[str, str]:
    """ClearML draws all series of a plot on one axis, where a loss would hide a learning rate. So each has its own."""
    return title, title.rpartition("/")[2] or title


def _release_children() -> None:
    """With these variables, a trainer in a child process would join our task, or get a stub once that is closed."""
    for name in ("CLEARML_PROC_MASTER_ID", "TRAINS_PROC_MASTER_ID"):
        if os.environ.get(name, "").partition(":")[0] == str(os.getpid()):
            del os.environ[name]


class ClearMLLogger(VendorLogger):
    """Logs to a task of its own, or to the one that the script has started with `Task.init`.

    Args:
        output_uri: Where ClearML stores artifacts.
        local_path: The run folder.
        project_name: The ClearML project.
        task_name: The task's name in it.
        tags: Joined by commas.
    """

    package = "clearml"
    _owner: ClassVar["ClearMLLogger | None"] = None  # ClearML allows a process one task at a time

    def __init__(
        self,
        output_uri: str | os.PathLike[str] | None = None,
        local_path: str | os.PathLike[str] | None = None,
        project_name: str | None = None,
        task_name: str | None = None,
        tags: str | None = None,
    ) -> None:
        super().__init__()
        self.output_uri = os.fspath(output_uri) if output_uri else None
        self.local_path = local_path
        self.project_name = project_name or DEFAULT_PROJECT
        self.task_name = task_name or "run"
        self.tags = split_tags(tags)

    def _open(self) -> Any:
        from clearml import Logger, Task

        if ClearMLLogger._owner not in (None, self):
            ClearMLLogger._owner.finish()
        task = Task.current_task() or self._start()
        Logger.set_reporting_nan_value(math.nan)  # both would be shown as 0
        Logger.set_reporting_inf_value(math.inf)
        if self.local_path:
            task.set_user_properties(run_folder=storage.without_credentials(os.fspath(self.local_path)))
        self._remember(task.id)
        return task

    def _start(self) -> Any:
        from clearml import Task
        from clearml.binding import frameworks
        from clearml.binding.environ_bind import PatchOsFork

        Task.set_random_seed(None)  # or it seeds torch, NumPy and `random`
        frameworks.randint = random.Random().randint  # or it draws a callback's handle from the global generator
        Task._report_subprocess_enabled = False  # or it forks the training process, and every flush takes seconds
        task = Task.init(
            project_name=self.project_name,
            task_name=self.task_name,
            tags=self.tags or None,
            output_uri=self.output_uri,
            reuse_last_task_id=self.run_id or False,
            continue_last_task=0 if self.run_id else False,  # 0 is an offset; True would shift every step
            auto_connect_arg_parser=False,
            auto_connect_frameworks=dict.fromkeys(BINDINGS, False),
            auto_connect_streams=False,
            auto_resource_monitoring=False,
        )
        PatchOsFork.patch_fork(None)  # or each loader worker gets ClearML's threads and signal handlers
        _release_children()
        ClearMLLogger._owner = self
        return task

    def _close(self, run: Any) -> None:
        if ClearMLLogger._owner is self:
            ClearMLLogger._owner = None
            run.close()
            _release_children()
        else:
            run.flush(wait_for_uploads=True)

    def _add_numbers(self, numbers: Mapping[str, float], step: int) -> None:
        logger = self.run.get_logger()
        for title, value in numbers.items():
            logger.report_scalar(*_plot_and_series(title), value, step)

    def add_text(self, title: str, text: str, step: int) -> None:
        self.run.get_logger().report_text(f"{title} (step {step}): {text}", print_console=False)

    def add_figure(self, title: str, figure: Any, step: int) -> None:
        pixels = np.array(media.draw(figure).image())
        self.run.get_logger().report_image(*_plot_and_series(title), step, image=pixels, max_image_history=-1)

    def add_audio(self, title: str, audio: Any, step: int, sample_rate: int) -> None:
        logger, data = self.run.get_logger(), media.wav(audio, sample_rate)
        with tempfile.NamedTemporaryFile(prefix="trainer-", suffix=".wav", delete=False) as file:
            file.write(data)
        logger.report_media(*_plot_and_series(title), step, file.name, max_history=-1, delete_after_upload=True)

    def add_config(self, config: Any) -> None:
        values = media.flatten(media.config_data(config))
        self.run.update_parameters({f"config/{name}": value for name, value in values.items()})

    def add_artifact(
        self, file_or_dir: str | os.PathLike[str], name: str, artifact_type: str, aliases: list[str] | None = None
    ) -> None:
        details = {"type": artifact_type, "aliases": ", ".join(aliases or ())}
        with media.on_disk(file_or_dir) as path:
            if not self.run.upload_artifact(name, path, metadata=details, wait_on_upload=True):
                raise ConnectionError(f"ClearML did not store the artifact {name!r}.")

    def flush(self) -> None:
        if self.is_open:
            self.run.flush(wait_for_uploads=True)
