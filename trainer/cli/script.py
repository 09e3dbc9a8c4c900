"""Running the user's own script under an order."""

import argparse
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from trainer.cli.text import CannotStartError
from trainer.core.probe_request import ProbeRequest

_LINES_OF_OUTPUT = 25
_LAUNCHERS_WORDS = re.compile(
    r"^.*torch/distributed/elastic/multiprocessing/api\.py.*$", re.MULTILINE
)  # after a failure


class Launched(NamedTuple):
    """Each process's report, and all that was printed."""

    reports: list[dict[str, Any]]
    output: str

    @property
    def is_complete(self) -> bool:
        return all(each.get("is_complete") for each in self.reports)

    @property
    def error(self) -> str:
        """The first that is no echo of another process's."""
        errors = sorted(filter(None, (each.get("error") for each in self.reports)), key=lambda text: "gloo" in text)
        raised = [line for line in self.output.splitlines() if "Error: " in line]
        return str(errors[0] if errors else raised[-1] if raised else "The process ended without a word.")


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.add_argument("script", help="The training script, unchanged.")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="Its own flags.")


def launch(options: argparse.Namespace, order: ProbeRequest, processes: int) -> Launched:
    if not os.path.isfile(options.script):
        raise CannotStartError(f"The script {options.script} does not exist.")
    command = [sys.executable, *(_launcher(processes) if processes > 1 else ()), options.script, *options.flags]
    log = Path(order.folder, f"{order.role}.log")
    with log.open("wb") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": subprocess.STDOUT}
        subprocess.run(command, env=os.environ | order.as_environment(), check=False, **streams)  # type: ignore[call-overload]
    output = _LAUNCHERS_WORDS.split(log.read_text("utf-8", "replace"))[0]
    return Launched([order.read_report(rank) for rank in range(processes)], output)


def _launcher(processes: int) -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master_addr=127.0.0.1", f"--master_port={free.getsockname()[1]}"]
    return ["-m", "torch.distributed.run", f"--nproc_per_node={processes}", *address]


def require_training(launched: Launched, script: str) -> None:
    if not any(each.get("has_begun") for each in launched.reports):
        tail = "\n".join(launched.output.splitlines()[-_LINES_OF_OUTPUT:]) or "(nothing)"
        raise CannotStartError(f"{script} ended before a Trainer began to train. Its last output:\n{tail}")
