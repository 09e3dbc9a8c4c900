"""`trainer check`: four short launches of the user's script, compared update by update."""

import argparse
import dataclasses
import shutil
import sys
import tempfile
import textwrap
from collections.abc import Iterator

from trainer.cli import findings, text
from trainer.cli.findings import Check
from trainer.cli.script import Launched, add_script_arguments, launch, require_training
from trainer.cli.text import CannotStartError, Outcome
from trainer.core.probe_request import ProbeRequest

_NAMES = ("runs", "learns", "repeats", "resume", "evaluation", "split")
_WORDS = {True: "ok", False: "FAILS", None: "-"}
_FIELDS = ("name", "holds", "update", "part", "detail")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--updates", type=int, default=6, metavar="N", help="Updates in each launch (default: 6).")
    parser.add_argument("--nproc", type=int, default=1, metavar="N", help="Processes in each launch (default: 1).")
    add_script_arguments(parser)


def run(options: argparse.Namespace) -> Outcome:
    if options.updates < 2 or options.nproc < 1:
        raise CannotStartError("--updates must be at least 2, and --nproc at least 1.")
    with tempfile.TemporaryDirectory(prefix="trainer-check-", ignore_cleanup_errors=True) as folder:
        order = ProbeRequest("first", folder, updates=options.updates)
        first = launch(options, order, options.nproc)
        require_training(first, options.script)
        found = {each.name: each for each in _checks(options, order, first)}
    checks = [found.get(name, Check(name, None, "The job must run first.")) for name in _NAMES]
    shown = first.output.splitlines()[-30:] if not first.is_complete else _warnings_in(first)
    for line in shown:
        print(text.cell(line), file=sys.stderr)
    status = int(any(each.holds is False for each in checks))
    if options.json:
        return Outcome(
            text.as_json({"checks": [{key: getattr(each, key) for key in _FIELDS} for each in checks]}), status
        )
    return Outcome("\n".join(map(_line, checks)), status)


def _checks(options: argparse.Namespace, order: ProbeRequest, first: Launched) -> Iterator[Check]:
    yield (runs := findings.runs(first))
    if not runs.holds:
        return
    yield findings.learns(first)
    yield findings.split(first)
    report = first.reports[0]
    half = 0 if report.get("has_own_inner_loop") else len(report["records"]) // 2

    def again(role: str, start: str = "") -> Launched:
        return launch(options, dataclasses.replace(order, role=role, half=half, start=start), options.nproc)

    repeat = again("repeat")
    yield (repeats := findings.compared("repeats", first, repeat, "A second launch gives the same bits."))
    if not (repeats.holds and half):
        reason = (
            "It needs two updates of the trainer's own inner loop." if repeats.holds else "The job must repeat first."
        )
        yield from (Check(name, None, reason) for name in ("resume", "evaluation"))
        return
    middle = report["records"][half]["update"] - 1
    resumed = again("resume", repeat.reports[0]["checkpoint"])
    resume = findings.compared("resume", first, resumed, f"A new process goes on exactly after update {middle}.")
    yield findings.with_forgotten(resume, first, repeat, resumed)
    if report["evaluates"]:
        agreement = f"An evaluation after update {middle} changes nothing."
        yield findings.compared("evaluation", first, again("evaluation"), agreement)
    else:
        yield Check("evaluation", None, "The job has no evaluation.")


def _warnings_in(first: Launched) -> list[str]:
    return list(dict.fromkeys(line for line in first.output.splitlines() if line.startswith("Warning: ")))


def _line(check: Check) -> str:
    start = f"{check.name:<12}{_WORDS[check.holds]:<7}"
    width = max(60, shutil.get_terminal_size().columns) if sys.stdout.isatty() else sys.maxsize
    return textwrap.fill(text.cell(check.detail), width, initial_indent=start, subsequent_indent=" " * len(start))
