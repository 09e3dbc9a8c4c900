"""Weights & Biases."""

import html
import os
import uuid
from collections.abc import Mapping
from typing import Any

from trainer.logging import media
from trainer.logging.base_dash_logger import VendorLogger, safe_name

STEP = "global_step"


def _media_key(title: str) -> str:
    """The key of a figure, clip or text becomes a path."""
    return safe_name(title, r'[<>:"\\|?*\x00-\x1f]|^/|(?<=\.)\.', longest=150)


class WandbLogger(VendorLogger):
    """Passes its `kwargs` to `wandb.init`. If the script has called that itself, logs to the script's run."""

    package = "wandb"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__()
        self.options = {name: value for name, value in kwargs.items() if value is not None}
        self.run_id = self.options.pop("id", None)
        self._borrowed = False

    def _open(self) -> Any:
        import wandb

        run = wandb.run
        self._borrowed = run is not None
        if run is None:
            # Chosen here, so that a start that times out and is tried again makes no second run.
            self._remember(self.run_id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
            options = {"resume": "allow", "reinit": "create_new", **self.options}
            if isinstance(given := options.get("settings", {}), dict):
                options["settings"] = {"console": "off", "x_disable_meta": True, **given}  # metadata has the command
            run = wandb.init(**options, id=self.run_id)
        self._remember(run.id)
        # W&B drops a record whose own step is not the highest so far, as after continuing. So ours is a metric.
        run.define_metric(STEP, hidden=True)
        for pattern in ("train/*", "epoch/*", "eval/*", "test/*", "weights/*") if self._borrowed else ("*",):
            run.define_metric(pattern, step_metric=STEP)
        return run

    def _close(self, run: Any) -> None:
        if not self._borrowed:
            run.finish()

    def _add_numbers(self, numbers: Mapping[str, float], step: int) -> None:
        # W&B keeps names such as `_step` for itself.
        row = {f"metric/{name}" if name[:1] == "_" or name == STEP else name: value for name, value in numbers.items()}
        self.run.log({**row, STEP: step})

    def add_text(self, title: str, text: str, step: int) -> None:
        import wandb

        self.run.log({_media_key(title): wandb.Html(f"<pre>{html.escape(text)}</pre>"), STEP: step})

    def add_figure(self, title: str, figure: Any, step: int) -> None:
        import wandb

        self.run.log({_media_key(title): wandb.Image(media.draw(figure).image()), STEP: step})

    def add_audio(self, title: str, audio: Any, step: int, sample_rate: int) -> None:
        import wandb

        self.run.log({_media_key(title): wandb.Audio(media.samples(audio), sample_rate=int(sample_rate)), STEP: step})

    def add_config(self, config: Any) -> None:
        data = media.config_data(config)
        self.run.config.update(data, allow_val_change=True)
        if data.get("run_description"):
            self.run.notes = data["run_description"]

    def add_artifact(
        self, file_or_dir: str | os.PathLike[str], name: str, artifact_type: str, aliases: list[str] | None = None
    ) -> None:
        with media.on_disk(file_or_dir) as path:
            run = self.run
            # Names are shared by a whole project, where two runs' checkpoints would be versions of one artifact.
            run.log_artifact(str(path), name=f"{safe_name(name)}-{run.id}", type=artifact_type, aliases=aliases)
