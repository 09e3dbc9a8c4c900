"""The `trainer` command. Only the chosen subcommand is imported, so that those that need no torch start at once."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from trainer.cli.text import CannotStartError, Outcome
from trainer.core.storage import without_credentials
from trainer.core.text import printable
from trainer.version import __version__

__all__ = ["main"]

_COMMANDS = {
    "check": "Test whether a script runs, learns, repeats and resumes exactly.",
    "status": "Tell from their folders whether runs are alive, and how far they are.",
    "send": "Stop, save, evaluate or change the rate of a running job.",
    "replay": "Rebuild a past step, and rank its samples.",
    "report": "Describe a checkpoint, or a run folder's newest.",
    "plot": "Draw the curves of one or more runs as PNG or SVG.",
    "compare": "Set runs side by side.",
    "export": "Write a checkpoint's weights as safetensors, with its training files.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="trainer", description="Check, follow, steer and export training runs.")
    parser.add_argument("--version", action="version", version=f"steady-trainer {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            module = importlib.import_module(f"trainer.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(command=module.run)
    options = parser.parse_args(argv)
    try:
        outcome = options.command(options)
    except (OSError, ValueError, ImportError) as error:
        lines = without_credentials(str(error)).split("\n") if isinstance(error, CannotStartError) else [str(error)]
        print("trainer:", without_credentials("\n".join(map(printable, lines))), file=sys.stderr)
        return 2 if isinstance(error, CannotStartError) else 1
    text, status = outcome if isinstance(outcome, Outcome) else (outcome, 0)
    try:
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # `| head` has seen enough; Python would complain again when it closes the stream
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return status
