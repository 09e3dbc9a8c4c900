"""The trainer's methods for exporting a model and sharing it."""

import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import TypeVar

import torch

from trainer.assembly import Assembly
from trainer.core import storage
from trainer.export import curves as export_curves
from trainer.export import folder as export_folder
from trainer.export import hub, install, model_card
from trainer.export.folder import Contents, Names
from trainer.export.privacy import Redactor
from trainer.export.weights import gathered
from trainer.logging.files import JSONL_FILE, read_rows
from trainer.model import record_of
from trainer.settings.values import as_data
from trainer.version import __version__

log = logging.getLogger("trainer")

T = TypeVar("T")
_UNSENT_FOLDER = "unsent_export"


class Exporting(Assembly):
    trainer_subfolder = Names.subfolder
    trainer_config_file = Names.config
    dataset_config_file = Names.dataset_config
    optimizer_file = Names.optimizer
    lr_scheduler_file = Names.lr_scheduler
    trainer_state_file = Names.state

    def save(
        self,
        path: str | os.PathLike[str],
        config_filename: str | None = None,
        model_filename: str | None = None,
        model_config_filename: str | None = None,
        subfolder: str | None = None,
        dataset_config_file: str | None = None,
        optimizer_file: str | None = None,
        lr_scheduler_file: str | None = None,
    ) -> None:
        """Export the model, its config, the preprocessor and the training files to a folder or URL.

        The main process writes. With sharding, every process must call it.
        """
        names = self._export_names(
            config=config_filename,
            model=model_filename,
            model_config=model_config_filename,
            subfolder=subfolder,
            dataset_config=dataset_config_file,
            optimizer=optimizer_file,
            lr_scheduler=lr_scheduler_file,
        )

        def write(contents: Contents) -> None:
            export_folder.save(path, contents, names)
            log.info("Exported to %s.", storage.without_credentials(os.fspath(path)))

        self._export(write)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        push_model: bool = True,
        push_optimizer: bool = True,
        push_logs: bool = True,
        commit_message: str | None = None,
        private: bool = False,
        token: str | None = None,
        subfolder: str | None = None,
        config_filename: str | None = None,
        model_filename: str | None = None,
        model_config_filename: str | None = None,
        optimizer_filename: str | None = None,
        dataset_config_filename: str | None = None,
    ) -> str | None:
        """Send an export and a model card to the Hugging Face Hub in one commit, and return the commit's URL.

        The main process sends, and the others get None. With sharding, every process must call it and gets the URL.
        """
        names = self._export_names(
            config=config_filename,
            model=model_filename,
            model_config=model_config_filename,
            subfolder=subfolder,
            dataset_config=dataset_config_filename,
            optimizer=optimizer_filename,
        )
        message = commit_message or f"Upload the model at step {self.state.steps_done}"

        def push(contents: Contents) -> str:
            redact = Redactor(self._saver.provenance.records)
            with tempfile.TemporaryDirectory(prefix="trainer-") as scratch:
                export_folder.write(Path(scratch), contents, names, redact)
                self._write_card(Path(scratch), contents, names, redact)
                try:
                    url = hub.push(Path(scratch), repo_id, message, private, token)
                except hub.HubError as error:
                    raise hub.HubError(f"{error} {self._keep_unsent(Path(scratch))}") from error.__cause__
            log.info("Pushed %s", url)
            return url

        return self._export(push, push_model, push_optimizer, push_logs)

    def _export_names(self, **given: str | None) -> Names:
        own = {
            "subfolder": self.trainer_subfolder,
            "config": self.trainer_config_file,
            "dataset_config": self.dataset_config_file,
            "optimizer": self.optimizer_file,
            "lr_scheduler": self.lr_scheduler_file,
            "state": self.trainer_state_file,
            "logs": self.trainer_csv_log_file,
        }
        return Names(**own | {part: name for part, name in given.items() if name is not None})

    def _export(
        self, use: Callable[[Contents], T], model: bool = True, optimizer: bool = True, logs: bool = True
    ) -> T | None:
        sharded = self._mesh is not None
        if not (sharded or self.is_main):
            return None
        record, model_config = record_of(self.model), getattr(self.model, "config", None)
        if model_config is None and record and record.arguments:
            model_config = record.arguments
        learning = self._saver.optimizer_state.state_dict() if optimizer else {}
        dataset = self.train_dataset if self.train_dataset is not None else getattr(self.train_loader, "dataset", None)
        while isinstance(dataset, torch.utils.data.Subset):
            dataset = dataset.dataset
        contents = Contents(
            weights=gathered(self._saver.evaluation_weights(), keep=self.is_main) if model else None,
            model=self.model,
            model_config=model_config,
            inference_state=record and self.model.inference_state,
            preprocessor=self.preprocessor,
            config=self.config,
            dataset_config=getattr(dataset, "config", None),
            optimizers=gathered(learning.get("optimizer", []), keep=self.is_main),
            schedulers=learning.get("scheduler", []),
            state=export_folder.summary_of(self.state.state_dict(), self.best),
            log_file=storage.join(self._folder.local, self.trainer_csv_log_file) if logs else None,
        )
        with self._messages.attached():
            # Only sharding makes all processes come here. Otherwise `if trainer.is_main:` must not wait for them.
            return self._processes.on_main(lambda: use(contents)) if sharded else use(contents)

    def _write_card(self, folder: Path, contents: Contents, names: Names, redact: Redactor) -> None:
        rows = [row for row in read_rows(self._folder.local / JSONL_FILE) if row["step"] <= self.state.steps_done]
        curves = export_curves.from_rows(rows) if rows else export_curves.from_history(self.history)
        shown = [name for name in dict.fromkeys(["loss", self.target.name]) if name in curves]
        curve = str(PurePosixPath(names.subfolder, model_card.CURVE_FILE)) if shown else None
        if curve:
            drawing = export_curves.as_svg({redact(name): curves[name] for name in shown}, "step" if rows else "epoch")
            storage.write_bytes(folder / curve, drawing.encode())
        optimizers = [
            f"{type(each).__name__} at lr {float(each.param_groups[0].get('initial_lr', rate)):.3g}"
            for each, rate in zip(self.optimizer, self.learning_rates, strict=True)
        ]
        facts = {
            "Class": type(self.model).__name__,
            "Parameters": f"{sum(each.numel() for each in self.model.parameters()):,}",
            "Weights": "a moving average" if self._hooks.averaged_weights() else "as trained",
            "Optimizer": ", ".join(optimizers),
            "Batches per update": f"{self.grad_accum_steps} on each of {self._processes.world_size} process(es)",
            "Software": f"steady-trainer {__version__}, torch {torch.__version__}",
        }
        from_transformers = any(base.__module__.startswith("transformers.") for base in type(self.model).__mro__)
        library = "transformers" if from_transformers else "pytorch"
        card = model_card.render(redact(as_data(self.config)), redact(as_data(contents.state)), facts, curve, library)
        storage.write_bytes(folder / model_card.CARD_FILE, card.encode())

    def _keep_unsent(self, folder: Path) -> str:
        """A script often ends with the push, and its weights would end with it."""
        target = self._folder.file(_UNSENT_FOLDER)
        try:
            with install.staged(target) as staged:
                for name in install.files_in(folder):
                    storage.copy(folder / name, staged / name)
        except OSError:
            return "The run is unchanged: push again, or call save."
        return f"The run is unchanged, and the files are kept in {storage.without_credentials(target)}"
