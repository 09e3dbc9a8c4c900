"""What can be told of a run from its checkpoint alone."""

import json
import re
from collections.abc import Mapping
from typing import Any

import torch

from trainer.checkpoints.run_folder import recorded_in
from trainer.cli.runs import Run
from trainer.core import storage
from trainer.core.duration import Unit, parse_duration
from trainer.core.state import Phase
from trainer.export import adapters
from trainer.export import weights as export_weights
from trainer.export.curves import is_result

_MATRIX = re.compile(r"(.*\.)?(weight(_v|_orig|\.original1?)?|weight_[ih]h(_l\d+)?(_reverse)?|in_proj_weight)")
_EMBEDDING = re.compile(r"(.*\.)?(\w*emb\w*|wte|shared)\.weight")

_OTHER_LIMITS = ("max_updates", "train_for")


def describe(run: Run) -> dict[str, Any]:
    """A fact that the file does not hold is None."""
    run.read_logs_if_that_is_all()
    saved, about, state = run.saved, run.part("about_model"), run.part("state")
    tensors = {name: value for name, value in saved["model"].items() if isinstance(value, torch.Tensor)}
    best, adapter = run.part("keeper").get("best"), _adapter(run)
    return {
        "file": run.file,
        "kind": _kind(run),
        "size_bytes": _size(run),
        "date": saved.get("date"),
        "class": about.get("class"),
        "parameters": about.get("parameters"),
        "trainable_parameters": about.get("trainable_parameters"),
        "tensors": len(tensors),
        "stored_values": sum({export_weights.identity(each): each.numel() for each in tensors.values()}.values()),
        "adapter": adapter,
        **inferred_sizes({} if adapter else tensors),
        "epochs": sum(not entry.get("partial") for entry in run.history) if state else saved.get("epoch"),
        "earlier_epochs": sum(not entry.get("partial") for entry in about.get("earlier_history", ())),
        "steps": saved.get("step"),
        "updates": state.get("updates_done"),
        "best": best and {name: value for name, value in best.items() if name != "file"},
        "metrics": _metrics(run, best),
        "resume": _resume(run),
        "events": run.events,
        "provenance": saved.get("provenance") or [],
    }


def _adapter(run: Run) -> dict[str, Any] | None:
    """By PEFT's config, in a checkpoint or beside exported weights."""
    folder, name = storage.split(run.file)
    if text := run.part("about_model").get("pretrained", {}).get("files", {}).get(adapters.CONFIG_FILE):
        config = json.loads(text)
    elif name != adapters.WEIGHTS_FILE or not (config := recorded_in(folder, adapters.CONFIG_FILE)):
        return None
    return {"kind": config.get("peft_type"), "base": config.get("base_model_name_or_path"), "rank": config.get("r")}


def _kind(run: Run) -> str:
    if run.has_only_logs:
        return "run without a checkpoint"
    if "format_version" not in run.saved:
        return "Coqui checkpoint" if "step" in run.saved and "config" in run.saved else "weights"
    if "step" in run.saved and not run.part("state"):  # from `trainer.io`
        return "Coqui checkpoint"
    if "best_weights" in run.saved or not run.part("state"):
        return "saved model"
    return "sharded checkpoint" if "shards" in run.saved else "checkpoint"


def _size(run: Run) -> int:
    if run.has_only_logs:
        return 0
    folder, name = storage.split(run.file)
    files = [run.file]
    if shards := run.part("keeper").get("files", {}).get(name if name != "best_model.pth" else _best_file(run)):
        inner = storage.join(folder, shards)
        files += [storage.join(inner, each) for each in storage.names(inner)]
    return sum(map(storage.size, files))


def _best_file(run: Run) -> str | None:
    return (run.part("keeper").get("best") or {}).get("file")


def inferred_sizes(tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """A guess from the first and last matrix, which is right if the layers were defined in the order of their use."""
    layers = [(name, each.shape) for name, each in tensors.items() if each.ndim > 1 and _MATRIX.fullmatch(str(name))]
    if not layers:
        return {"input": None, "output": None}
    (first, inner), (last, outer) = layers[0], layers[-1]
    is_embedding = len(inner) == 2 and _EMBEDDING.fullmatch(first)
    unit = "tokens" if is_embedding else "channels" if len(inner) > 2 else "features"
    bias = tensors.get(last.rpartition("weight")[0] + "bias")
    if "weight_hh" in last:
        size = outer[1] * (2 if last.endswith("_reverse") else 1)
    else:  # the bias also tells for a transposed convolution, whose weight has the outputs second
        size = bias.numel() if bias is not None else outer[0]
    return {
        "input": {"size": inner[0 if is_embedding else 1], "unit": unit, "from": first},
        "output": {"size": size, "unit": "channels" if len(outer) > 2 else "features", "from": last},
    }


def _metrics(run: Run, best: Mapping[str, Any] | None) -> dict[str, Any]:
    """The values of the first epoch, of the best model's epoch and of the last one."""

    def flat(entry: Mapping[str, Any]) -> dict[str, Any]:
        pairs = ((scope, name, value) for scope in ("train", "eval") for name, value in entry[scope].items())
        return {f"{scope}/{n}": v for scope, n, v in pairs if is_result(n) and isinstance(v, int | float)}

    if run.has_only_logs:
        pairs = (
            (name, value) for row in run.rows for name, value in row.items() if name.startswith(("train/", "eval/"))
        )
        return {
            "first": {},
            "best": {},
            "last": {name: value for name, value in pairs if is_result(name.partition("/")[2])},
        }
    if not run.history:
        losses = run.part("model_loss") or {"train_loss": run.saved.get("model_loss")}
        last = {name.replace("_", "/"): value for name, value in losses.items() if isinstance(value, float)}
        return {"first": {}, "best": {}, "last": last}
    at_best = {}
    if best:
        entry = next((each for each in run.part("state").get("history", ()) if each["epoch"] == best["epoch"]), None)
        target = f"{'eval' if run.history[-1]['eval'] else 'train'}/{best['name']}"
        # A best model from the middle of an epoch has only its own value, not those of the epoch's end.
        at_best = flat(entry) if entry and flat(entry).get(target) == best["value"] else {target: best["value"]}
    return {"first": flat(run.history[0]), "best": at_best, "last": flat(run.history[-1])}


def _resume(run: Run) -> dict[str, Any] | None:
    """`epoch` and `batch` count those that are done."""
    state, config = run.part("state"), run.part("config")
    if not state:
        if _kind(run) != "Coqui checkpoint" or not run.saved.get("optimizer"):
            return None
        at_end = storage.split(run.file)[1].startswith("best_model") and not config.get("run_eval_steps")
        state = {"epoch": run.saved.get("epoch", 0) + at_end, "batch_idx": 0, "phase": Phase.NEW}
    epoch, batch, phase = state["epoch"], state["batch_idx"], state["phase"]
    if phase == Phase.DONE:
        epoch, batch, phase = epoch + 1, 0, Phase.NEW
    limit = None
    counts_epochs = run.part("launch").get("has_epochs", True) or not any(map(config.get, _OTHER_LIMITS))
    if phase == Phase.NEW and counts_epochs and config.get("epochs") is not None and epoch >= config["epochs"]:
        limit = "epochs"
    elif config.get("max_updates") and state.get("updates_done", 0) >= config["max_updates"]:
        limit = "max_updates"
    elif config.get("train_for"):
        duration = parse_duration(config["train_for"])
        counts = {Unit.TOKENS: "tokens_seen", Unit.SAMPLES: "samples_seen", Unit.UPDATES: "updates_done"}
        done = {Unit.EPOCHS: epoch, Unit.SECONDS: run.saved.get("training_seconds", 0)}.get(duration.unit)
        limit = (
            "train_for" if (state.get(counts[duration.unit], 0) if done is None else done) >= duration.amount else None
        )
    return {"epoch": epoch, "batch": batch, "step": run.saved.get("step"), "phase": str(phase), "limit_reached": limit}
