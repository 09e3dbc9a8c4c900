"""Exporting a live run: to a folder, or to the Hub with a model card."""

import contextlib
import logging
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from trainer.checkpoints.provenance import Provenance
from trainer.checkpoints.run_folder import RunFolder, recorded_in
from trainer.checkpoints.store import CheckpointStore
from trainer.config import TrainerArgs, TrainerConfig
from trainer.core import storage
from trainer.core.model_record import record_of
from trainer.core.state import RunState
from trainer.core.weights import plain_state
from trainer.export import adapter_base, adapters, hub, install, model_card, parts, pretrained
from trainer.export import curves as export_curves
from trainer.export import folder as export_folder
from trainer.export.folder import Contents, Names
from trainer.export.privacy import Redactor
from trainer.export.weights import gathered
from trainer.hooks.evaluation_weights import EvaluationWeights
from trainer.logging.files import JSONL_FILE, read_rows
from trainer.optim.optimization import Optimization
from trainer.optim.optimizer_state import OptimizerState
from trainer.parallel.strategy import Strategy
from trainer.scoring.target import Target
from trainer.settings.privacy import without_secrets
from trainer.settings.values import as_data
from trainer.version import __version__

log = logging.getLogger("trainer")

T = TypeVar("T")
_UNSENT_FOLDER = "unsent_export"


class ExportRequest(NamedTuple):
    """What the caller adds to an export, and what it leaves out."""

    names: Names
    preprocessor: Any
    dataset: Any
    with_model: bool = True
    with_optimizer: bool = True
    with_logs: bool = True


class Exporter:
    """Reads the run and changes nothing of it. The main process writes; the others matter only if weights are split."""

    def __init__(
        self,
        args: TrainerArgs,
        config: TrainerConfig,
        model: nn.Module,
        state: RunState,
        target: Target,
        optimization: Optimization,
        optimizer_state: OptimizerState,
        weights: EvaluationWeights,
        strategy: Strategy,
        folder: RunFolder,
        store: CheckpointStore,
        provenance: Provenance,
    ) -> None:
        self._args = args
        self._config = config
        self._model = model
        self._state = state
        self._target = target
        self._optimization = optimization
        self._optimizer_state = optimizer_state
        self._weights = weights
        self._strategy = strategy
        self._processes = strategy.processes
        self._folder = folder
        self._store = store
        self._provenance = provenance

    def save(self, path: storage.Location, request: ExportRequest) -> None:
        def write(contents: Contents) -> None:
            export_folder.save(path, contents, request.names)
            log.info("Exported to %s.", storage.without_credentials(os.fspath(path)))

        self._export(request, write)

    def push(
        self, repo_id: str, request: ExportRequest, message: str | None, private: bool | None, token: str | None
    ) -> str | None:
        def send(contents: Contents) -> str:
            redact = Redactor(self._provenance.records, token)
            default_message = f"Upload the model at step {self._state.steps_done}"
            with install.scratch_in(self._folder.local) as scratch:
                export_folder.write(scratch, contents, request.names, redact)
                self._write_card(scratch, contents, request.names, redact)
                try:
                    url = hub.push(scratch, repo_id, message or default_message, private, token, request.with_model)
                except hub.HubError as error:
                    raise hub.HubError(f"{error} {self._keep_unsent(scratch)}") from error.__cause__
            log.info("Pushed %s", url)
            return url

        return self._export(request, send)

    def _export(self, request: ExportRequest, use: Callable[[Contents], T]) -> T | None:
        if self._strategy.splits_weights:
            self._processes.meet("save or push_to_hub")
            with contextlib.ExitStack() as stack:
                contents = self._sharded_contents(request, stack)
                return self._processes.on_main(lambda: use(contents))
        # No message here: a call behind `if trainer.is_main:` must not wait for the others.
        return use(self._whole_contents(request)) if self._processes.is_main else None

    def _whole_contents(self, request: ExportRequest) -> Contents:
        model, contents = self._model, self._contents(request)
        if contents.weights is None or adapters.active_adapter(model) is None:
            return contents
        about = pretrained.describe(model)
        is_merged = any(getattr(each, "merged", False) is True for each in model.modules())  # into its base, for now
        adapter_base.check(about["pretrained"], {} if is_merged else plain_state(model))
        if adapters.has_tensors_of_the_base(about["pretrained"]):  # which PEFT's own saving would leave out
            contents.described = pretrained.derived_anew(about, model, contents.weights)["pretrained"]
        return contents

    def _sharded_contents(self, request: ExportRequest, stack: contextlib.ExitStack) -> Contents:
        """Only a small model of the user's own is gathered whole."""
        weights, described = self._weights.model_state(), pretrained.describe(self._model).get("pretrained", {})
        if request.with_model:
            adapter_base.check(described, {})
        is_large = parts.size_of(weights) >= parts.LARGE
        if is_large and request.with_optimizer:
            log.info("The export leaves out the optimizer, which no one process may be able to hold.")
            request = request._replace(with_optimizer=False)
        if not (request.with_model and (described or is_large) and request.names.model == Names.model):
            return self._contents(request)
        contents = self._contents(request._replace(with_model=False))
        contents.described = gathered(described)
        if "adapter" in described:
            contents.weights = gathered(pretrained.only_adapter(described, weights), keep=self._processes.is_main)
            return contents
        scratch = None
        if self._processes.is_main:  # beside the run, since a temporary folder may be small or in memory
            scratch = stack.enter_context(install.scratch_in(self._folder.local))
        failure = parts.write_parts(scratch, weights)

        def put_weights(folder: Path) -> None:
            if failure is not None or scratch is None:
                raise failure or AssertionError("only the main process writes")
            for path in scratch.iterdir():
                shutil.move(path, folder)

        contents.weights = {}
        contents.put_weights = put_weights
        return contents

    def _contents(self, request: ExportRequest) -> Contents:
        model, is_main = self._model, self._processes.is_main
        record, model_config = record_of(model), getattr(model, "config", None)
        if model_config is None and record and record.arguments:
            model_config = record.arguments
        weights = self._weights.model_state() if request.with_model else None
        learning = self._optimizer_state.state_dict() if request.with_optimizer else {}
        dataset = request.dataset
        while isinstance(dataset, torch.utils.data.Subset):
            dataset = dataset.dataset
        return Contents(
            weights=gathered(weights, keep=is_main),
            model=model,
            model_config=model_config,
            inference_state=record and model.inference_state,
            preprocessor=request.preprocessor,
            config=self._config,
            dataset_config=getattr(dataset, "config", None),
            optimizers=gathered(learning.get("optimizer", []), keep=is_main),
            schedulers=learning.get("scheduler", []),
            state=export_folder.summary_of(self._state.state_dict(), self._store.best),
            log_file=storage.join(self._folder.local, request.names.logs) if request.with_logs else None,
        )

    def _write_card(self, folder: Path, contents: Contents, names: Names, redact: Redactor) -> None:
        rows = [row for row in read_rows(self._folder.local / JSONL_FILE) if row["step"] <= self._state.steps_done]
        curves = export_curves.from_rows(rows) if rows else export_curves.from_history(self._state.history)
        shown = [name for name in dict.fromkeys(["loss", self._target.name]) if name in curves]
        curve = str(PurePosixPath(names.subfolder, model_card.CURVE_FILE)) if shown else None
        if curve:
            drawing = export_curves.as_svg({redact(name): curves[name] for name in shown}, "step" if rows else "epoch")
            storage.write_bytes(folder / curve, drawing.encode())
        optimizers = [
            f"{type(each).__name__} at lr {float(each.param_groups[0].get('initial_lr', rate)):.3g}"
            for each, rate in zip(self._optimization.optimizers, self._optimization.rates(), strict=True)
        ]
        facts = {
            "Class": type(self._model).__name__,
            "Parameters": f"{sum(each.numel() for each in self._model.parameters()):,}",
            "Weights": self._describe_weights(),
            "Optimizer": ", ".join(optimizers),
            "Batches per update": f"{self._args.grad_accum_steps} on each of {self._processes.world_size} process(es)",
            "Software": f"steady-trainer {__version__}, torch {torch.__version__}",
        }
        from_transformers = any(base.__module__.startswith("transformers.") for base in type(self._model).__mro__)
        tags = {"library_name": "transformers" if from_transformers else "pytorch"} | _tags_of_adapter(folder)
        config = redact(export_folder.shareable_config(contents))
        card = model_card.render(config, redact(without_secrets(as_data(contents.state))), facts, curve, tags)
        storage.write_bytes(folder / model_card.CARD_FILE, card.encode())

    def _describe_weights(self) -> str:
        is_averaged, best = bool(self._weights.overrides()), self._store.best
        if best and self._weights.best_restored_at == self._state.steps_done:
            return f"{'a moving average, ' * is_averaged}the best model, from step {best['step']}"
        return "a moving average" if is_averaged else "as trained"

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


def _tags_of_adapter(folder: Path) -> dict[str, str]:
    """The Hub takes only a repository's id for the base."""
    if not (config := recorded_in(folder, adapters.CONFIG_FILE)):
        return {}
    base = config.get("base_model_name_or_path") or ""
    is_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", base) and not os.path.exists(base)
    return {"library_name": "peft"} | ({"base_model": base} if is_id else {})
