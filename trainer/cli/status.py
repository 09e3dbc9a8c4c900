"""`trainer status`: what the folders of runs tell. It must not import torch, which alone takes over a second."""

import argparse
import re
import time
from typing import Any

from trainer.cli import text
from trainer.core import storage
from trainer.core.events import read_events
from trainer.core.status import STATUS_FILE, read_note, state_of
from trainer.core.text import time_span
from trainer.errors import CheckpointError

_CHECKPOINT = re.compile(r"checkpoint_(\d+)\.pth")
_EVENTS_SHOWN = 5
_TOLD = ("epoch", "updates", "tokens", "steps_per_second", "seconds_left", "latest", "best", "host", "pid", "error")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="run", help="Run folders or their URLs.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def run(options: argparse.Namespace) -> str:
    runs = [status_of(each) for each in options.runs]
    if options.json:
        return text.as_json(runs)
    return _details(runs[0]) if len(runs) == 1 else _overview(runs)


def status_of(given: str) -> dict[str, Any]:
    folder = storage.normalise(given)
    names = storage.names(folder)
    if "config.json" not in names:
        raise CheckpointError(f"{given} is no run folder: it has no config.json.")
    note = read_note(storage.join(folder, STATUS_FILE)) if STATUS_FILE in names else {}
    saved = max((int(match[1]) for name in names if (match := _CHECKPOINT.fullmatch(name))), default=None)
    facts = {"run": storage.without_credentials(given), "state": state_of(note), "step": note.get("step", saved or 0)}
    facts |= {key: note.get(key) for key in _TOLD}
    if facts["state"] != "running":
        facts["seconds_left"] = None
    facts["last_checkpoint"] = None if saved is None else f"checkpoint_{saved}.pth"
    facts["seconds_since_heard"] = time.time() - note["time"] if note else None
    return facts | {"events": read_events(folder)[-_EVENTS_SHOWN:]}


def _speed(facts: dict[str, Any]) -> str | None:
    speed = facts["steps_per_second"]
    return None if not speed else f"{speed:,.1f} steps/s" if speed >= 1 else f"{time_span(1 / speed)} per step"


def _left(facts: dict[str, Any]) -> str | None:
    return None if facts["seconds_left"] is None else time_span(facts["seconds_left"])


def _best(facts: dict[str, Any]) -> str | None:
    best = facts["best"]
    return f"{best['name']} {best['value']:.5g} at step {best['step']}" if best else None


def _details(facts: dict[str, Any]) -> str:
    latest = {name: value for name, value in (facts["latest"] or {}).items() if name.startswith(("train/", "eval/"))}
    heard = facts["seconds_since_heard"]
    source = (
        "" if heard is None else f" (process {facts['pid']} on {facts['host']}, heard {time_span(max(heard, 0))} ago)"
    )
    rows = {
        "Run": facts["run"],
        "State": facts["state"] + source,
        "Error": facts["error"],
        "Step": f"{facts['step']}" + (f", {facts['tokens']:,} tokens" if facts["tokens"] else ""),
        "Speed": _speed(facts),
        "Time left": _left(facts),
        "Latest": ", ".join(f"{name} {value:.5g}" for name, value in latest.items() if "per_second" not in name),
        "Best": _best(facts),
        "Checkpoint": facts["last_checkpoint"],
    }
    parts = [text.table([(f"{name}:", value) for name, value in rows.items() if value])]
    return "\n\n".join([*parts, text.events_table(facts["events"])] if facts["events"] else parts)


def _overview(runs: list[dict[str, Any]]) -> str:
    rows: list[tuple[Any, ...]] = [
        ("Run", "State", "Step", "Speed", "Time left", "Loss", "Best", "Checkpoint", "Last event")
    ]
    for each in runs:
        latest = each["latest"] or {}
        loss = latest.get("train/loss", latest.get("epoch/loss"))
        event = next((f"{event['kind']} at step {event['step']}" for event in each["events"][-1:]), None)
        name, progress = storage.split(each["run"])[1], (each["step"], _speed(each), _left(each))
        rows.append((name, each["state"], *progress, loss, _best(each), each["last_checkpoint"], event))
    return text.table(rows)
