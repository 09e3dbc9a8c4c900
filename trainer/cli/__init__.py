"""The `trainer` command. It reads checkpoints and run folders without the model's code."""

import argparse
import os
import sys
from collections.abc import Sequence

from trainer.cli import compare, export, plot, report
from trainer.core.storage import without_credentials
from trainer.core.text import printable
from trainer.version import __version__

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="trainer", description="Look at, compare and export training runs.")
    parser.add_argument("--version", action="version", version=f"steady-trainer {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, module in {"report": report, "plot": plot, "compare": compare, "export": export}.items():
        summary = (module.__doc__ or "").partition(": ")[2]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(argv)
    try:
        text = options.run(options)
    except (OSError, ValueError, ImportError) as error:
        print(f"trainer: {printable(without_credentials(str(error)))}", file=sys.stderr)
        return 1
    try:
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # `| head` has seen enough; Python would complain again when it closes the stream
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
