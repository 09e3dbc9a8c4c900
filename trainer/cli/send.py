"""`trainer send`: leave a command in a run's folder."""

import argparse

from trainer.cli import text
from trainer.cli.status import status_of
from trainer.core import mailbox, storage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help="The run's folder or its URL.")
    parser.add_argument("what", metavar="command", help="stop, save, evaluate, or a rate such as lr=3e-4.")


def run(options: argparse.Namespace) -> str:
    command, state = mailbox.parse_command(options.what), status_of(options.run)["state"]
    mailbox.post(storage.normalise(options.run), command)
    if state in ("running", "stalled"):
        return text.cell(f"Sent {command}. The job carries it out after its current update.")
    return text.cell(f"Sent {command}, but the run is {state}. It is carried out if the run is continued.")
