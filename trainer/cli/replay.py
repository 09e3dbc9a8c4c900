"""`trainer replay`: rebuild a past step in a launch of the user's script, and look into it."""

import argparse
import math
import tempfile
from typing import Any

from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints.run_folder import CONFIG_FILE
from trainer.cli import text
from trainer.cli.script import add_script_arguments, launch, require_training
from trainer.core import storage
from trainer.core.events import read_events, start_before
from trainer.core.probe_request import ProbeRequest
from trainer.core.text import printable
from trainer.errors import CheckpointError

_SAMPLES_SHOWN = 10
_TEXTS_SHOWN = 3
_MATCHES = {
    True: "It came out as recorded.",
    False: "It did NOT come out as recorded. Give the script its original flags and data, or run `trainer check`.",
    None: "The run recorded nothing of it to compare with.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--run", required=True, help="The run's folder. Its job may be alive.")
    parser.add_argument("--step", required=True, type=int, help="The number of steps before the update.")
    parser.add_argument("--save", metavar="FILE", help="Write the checkpoint of that step.")
    add_script_arguments(parser)


def run(options: argparse.Namespace) -> str:
    folder, step = storage.normalise(options.run), options.step
    if not storage.is_file(storage.join(folder, CONFIG_FILE)):
        raise CheckpointError(f"{folder} is no run folder.")
    if options.save and (storage.is_file(options.save) or storage.is_folder(options.save)):
        raise CheckpointError(f"{options.save} exists. Give --save a new file.")
    start, start_step = _nearest_checkpoint(folder, step)
    with tempfile.TemporaryDirectory(prefix="trainer-replay-", ignore_cleanup_errors=True) as scratch:
        save = storage.normalise(options.save) if options.save else ""
        order = ProbeRequest("replay", scratch, start, run=folder, step=step, save=save)
        launched = launch(options, order, _processes(folder, step, start))
    require_training(launched, options.script)
    reports = launched.reports
    if reason := reports[0].get("refusal") or (None if launched.is_complete else launched.error):
        raise CheckpointError(f"Step {step} cannot be rebuilt. {reason}")
    facts = {
        "step": reports[0]["step"],
        "matches_record": reports[0]["matches"],
        "first_nonfinite_module": next(filter(None, (each.get("module") for each in reports)), None),
        "samples": sorted(_samples(reports), key=_badness, reverse=True),
        "from_step": start_step,
        "note": next(filter(None, (each.get("note") for each in reports)), None),
    }
    return text.as_json(facts) if options.json else _as_text(facts, options.save)


def _nearest_checkpoint(folder: str, step: int) -> tuple[str, int]:
    if step < 0:
        raise CheckpointError("--step must not be negative.")
    number, name = next((each for each in checkpoint_format.numbered_files(folder) if each[0] <= step), (0, ""))
    for event in read_events(folder):
        if event["kind"] == "rollback" and event.get("to_step", 0) <= step and (not name or number < event["to_step"]):
            raise CheckpointError(
                f"Step {step} cannot be rebuilt. A rollback went on from step {event['to_step']}, and no checkpoint "
                "between that step and this one is left."
            )
    return name and storage.join(folder, name), number


def _processes(folder: str, step: int, checkpoint: str) -> int:
    if start := start_before(folder, step):
        return int(start["processes"])
    return (
        len(checkpoint_format.read(checkpoint, with_shards=False, mapped=True).get("processes", [0]))
        if checkpoint
        else 1
    )


def _samples(reports: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """`place` counts through the update's batches, process by process. It is all that a stream's sample has."""
    samples = (each for report in reports for each in report["samples"])
    return [each | {"place": place} for place, each in enumerate(samples)]


def _badness(sample: dict[str, Any]) -> tuple[float, float]:
    norm, loss = sample["grad_norm"], sample["loss"]
    if not norm:  # it has no item to learn from, and so no mean
        return 0.0, 0.0
    return (norm, loss) if math.isfinite(norm) and math.isfinite(loss) else (math.inf, math.inf)


def _as_text(facts: dict[str, Any], saved: str | None) -> str:
    lines = [f"Step {facts['step']}, rebuilt from step {facts['from_step']}. {_MATCHES[facts['matches_record']]}"]
    if facts["first_nonfinite_module"]:
        lines.append(f"The first output that is not finite is that of the module {facts['first_nonfinite_module']}.")
    lines = [text.cell(each) for each in (*lines, facts["note"], saved and f"Saved {saved}.") if each]
    if samples := facts["samples"]:
        names = [f"place {each['place']}" if each["index"] is None else each["index"] for each in samples]
        rows = [(name, each["loss"], each["grad_norm"]) for name, each in zip(names, samples, strict=True)]
        lines += ["", text.table([("Sample", "Loss", "Gradient norm"), *rows[:_SAMPLES_SHOWN]])]
        lines += [f"and {len(rows) - _SAMPLES_SHOWN} more, which --json lists."] * (len(rows) > _SAMPLES_SHOWN)
        worst = zip(names[:_TEXTS_SHOWN], samples, strict=False)
        lines += [printable(f"{name}: {each['text']}") for name, each in worst if "text" in each]
    return "\n".join(lines)
