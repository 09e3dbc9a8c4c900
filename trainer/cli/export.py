"""`trainer export`: Write a checkpoint's weights as safetensors, with its training files."""

import argparse
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoints.format import BEST_FILE
from trainer.cli.runs import Run
from trainer.core import storage
from trainer.core.text import printable
from trainer.core.weights import StoredTensor, whole
from trainer.errors import CheckpointError
from trainer.export import adapter_base, adapters, parts, pretrained
from trainer.export import folder as export_folder
from trainer.logging.files import CSV_FILE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="A run folder, checkpoint, saved model or file of weights.")
    parser.add_argument("output", help="The folder or URL to write.")
    parser.add_argument("--best", action="store_true", help="Take the best model of a run or of a saved model.")
    parser.add_argument("--no-optimizer", action="store_true", help="Leave out the optimizer and the schedule.")


def run(options: argparse.Namespace) -> str:
    source = Run(options.path, prefer_best=options.best)
    is_in_parts = source.leave_shards_on_disk()
    saved, about = source.saved, source.part("about_model")
    best_weights = saved.get("best_weights") if options.best else None
    if options.best and not (best_weights or storage.split(source.file)[1].startswith(BEST_FILE.removesuffix(".pth"))):
        raise CheckpointError(f"{source.path} holds no best model. Give the run's folder, or leave out --best.")
    state = source.part("state") or {"epoch": saved.get("epoch"), "steps_done": saved.get("step")}
    best = source.part("keeper").get("best")
    if best_weights and best:
        history = [entry for entry in state.get("history", ()) if entry["epoch"] <= best["epoch"]]
        state = {"epoch": best["epoch"], "steps_done": best["step"], "history": history}
    has_logs = source.folder is not None and storage.is_file(storage.join(source.folder, CSV_FILE))
    with_optimizer = not (options.no_optimizer or best_weights)  # a saved model's optimizer goes with its last weights
    described = about.get("pretrained", {})
    if left_out := [name for name in source.part("frozen").get("checksums", ()) if "adapter" not in described]:
        raise CheckpointError(
            f"{source.file} leaves out {len(left_out)} frozen tensor(s), such as {left_out[0]} (save_frozen=False). "
            "Build the trainer with continue_path, and call its save."
        )
    adapter_base.check(described, saved.get("training_model") or saved["model"])
    weights = best_weights or _evaluation_weights(source)
    is_replaced = any(each is not saved["model"].get(name) for name, each in weights.items())
    if is_replaced and adapters.has_derived_tensors(described):
        raise CheckpointError(
            f"{source.file} has this adapter only as it was last trained, not as it was evaluated. Give the run's "
            "folder with --best, or build the trainer with continue_path and call its save."
        )
    is_large = is_in_parts and parts.size_of(weights) >= parts.LARGE
    with_optimizer = with_optimizer and not is_large
    is_in_parts = is_in_parts and bool(described or is_large) and "adapter" not in described
    weights = pretrained.only_adapter(described, weights) if "adapter" in described else weights

    def put_weights(folder: Path) -> None:
        if failure := parts.write_parts(folder, weights):
            raise failure

    contents = export_folder.Contents(
        weights={} if is_in_parts else _read(weights),
        put_weights=put_weights if is_in_parts else None,
        model_config=about.get("arguments") or None,
        inference_state=about.get("inference_state"),
        config=source.part("config") or None,
        optimizers=_as_list(_read(saved.get("optimizer"))) if with_optimizer else [],
        schedulers=_as_list(saved.get("scheduler")) if with_optimizer else [],
        state=export_folder.summary_of(state, best) if "step" in saved else {},
        log_file=storage.join(source.folder, CSV_FILE) if source.folder and has_logs and "step" in saved else None,
        described=described,
        run_folder=source.folder,
    )
    export_folder.save(options.output, contents, export_folder.Names())
    return printable(storage.without_credentials(f"Exported {source.file} to {options.output}"))


def _read(state: Any) -> Any:
    """With the values of its stored tensors."""
    if isinstance(state, dict):
        return {key: _read(each) for key, each in state.items()}
    return [_read(each) for each in state] if isinstance(state, list) else whole(state)


def _as_list(states: Any) -> list[Any]:
    return states if isinstance(states, list) else [states] if states else []


def _evaluation_weights(source: Run) -> dict[str, Any]:
    """The weights with an `EMAHook`'s or an optimizer's averages in place, as a best model's file has them."""
    weights = dict(source.saved["model"])
    averages = source.part("evaluation_weights" if "evaluation_weights" in source.saved else "hooks")
    if "evaluation_weights" not in source.saved:  # an older file: only the hook's name tells
        averages = next(
            (each["averages"] for name, each in averages.items() if "EMA" in name.upper() and "averages" in each), {}
        )
    if "training_model" in source.saved:
        return weights
    raw = {name: weights[name] for name in averages if name in weights}
    for name, value in weights.items():
        # The averages hold a tied weight under one name. Without the model, only equal values show the others.
        own = name if name in raw else next((other for other in raw if _equal(raw[other], value)), None)
        if own is not None:
            weights[name] = _as_type(averages[own], value.dtype)
    return weights


def _as_type(average: Any, dtype: torch.dtype) -> Any:
    if isinstance(average, StoredTensor):
        return StoredTensor(average.shape, dtype, lambda rows: average[rows].to(dtype))
    return average.to(dtype)


def _equal(weight: Any, other: Any) -> bool:
    alike = isinstance(other, torch.Tensor | StoredTensor) and (other.shape, other.dtype) == (
        weight.shape,
        weight.dtype,
    )
    return alike and torch.equal(whole(weight), whole(other))
