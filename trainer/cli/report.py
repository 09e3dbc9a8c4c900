"""`trainer report`: Describe a checkpoint, or a run folder's newest."""

import argparse
import shlex
from collections.abc import Mapping
from typing import Any

from trainer.cli import text
from trainer.cli.facts import describe
from trainer.cli.runs import Run
from trainer.core.state import Phase
from trainer.core.text import file_size

_EVENTS_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="A run folder, checkpoint, saved model, export or file of weights.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def run(options: argparse.Namespace) -> str:
    facts = describe(Run(options.path))
    if options.json:
        return text.as_json(facts)
    parts = [text.table([(f"{name}:", value) for name, value in _overview(facts).items() if value])]
    if names := dict.fromkeys(name for values in facts["metrics"].values() for name in values):
        rows = [(name, *(values.get(name) for values in facts["metrics"].values())) for name in names]
        parts.append(text.table([("Metric", "First", "At best", "Last"), *rows]))
    if events := facts["events"]:
        earlier = f"\nand {len(events) - _EVENTS_SHOWN} earlier ones, which --json lists." * (
            len(events) > _EVENTS_SHOWN
        )
        parts.append(text.events_table(events[-_EVENTS_SHOWN:]) + earlier)
    parts += [text.table(_provenance(record)) for record in facts["provenance"]]
    return "\n\n".join(parts)


def _overview(facts: Mapping[str, Any]) -> dict[str, str | None]:
    best, counts = facts["best"], [f"{facts[u]} {u}" for u in ("epochs", "steps", "updates") if facts[u] is not None]
    if counts and facts["earlier_epochs"]:
        counts[0] += f" ({facts['earlier_epochs']} of them in earlier runs, which the other counts leave out)"
    if not facts["tensors"]:
        parameters = None
    elif facts["parameters"] is None:
        parameters = f"{facts['stored_values']:,} values in {facts['tensors']} tensors, buffers included"
    else:
        parameters = f"{facts['parameters']:,} ({facts['trainable_parameters']:,} trainable)"
    if best:
        where = "from best_path" if best["step"] is None else f"at step {best['step']}, in epoch {best['epoch'] + 1}"
        best = f"{best['name']} {best['value']:.5g} ({best['mode']}) {where}"
    sizes = {side: facts[side.lower()] for side in ("Input", "Output")}
    return {
        "File": facts["file"],
        "Kind": f"{facts['kind']}, {file_size(facts['size_bytes'])}",
        "Written": facts["date"],
        "Class": facts["class"],
        "Adapter": facts["adapter"] and _adapter(**facts["adapter"]),
        "Parameters": parameters,
        **{side: size and "{size} {unit} (inferred from {from})".format(**size) for side, size in sizes.items()},
        "Trained": ", ".join(counts),
        "Best": best,
        "Resumes": _resume(facts["resume"]),
    }


def _adapter(kind: str, base: str | None, rank: int | None) -> str:
    return f"{kind}{f' of rank {rank}' if rank else ''}, for {base or 'a base without a name'}"


def _resume(resume: Mapping[str, Any] | None) -> str:
    if resume is None:
        return "no: it holds no training state. Start a new run from it with restore_path"
    epoch = f"epoch {resume['epoch'] + 1}"
    places = {Phase.NEW: f"at the start of {epoch}", Phase.TRAINING: f"in {epoch}, after batch {resume['batch']}"}
    place = places.get(resume["phase"], f"after the last batch of {epoch}")
    limit = resume["limit_reached"]
    return f"{place} (step {resume['step']})" + (f", once {limit} is raised" if limit else "")


def _provenance(record: Mapping[str, Any]) -> list[tuple[str, str]]:
    commit = record["git_commit"] and record["git_commit"][:12] + ", with uncommitted changes" * bool(
        record["git_dirty"]
    )
    return [
        (f"From epoch {record['epoch'] + 1}:", f"{record['user']}@{record['host']}"),
        ("  Command:", shlex.join(record["command_line"])),
        ("  Commit:", commit or "none"),
        ("  Versions:", ", ".join(f"{name} {version}" for name, version in record["versions"].items())),
    ]
