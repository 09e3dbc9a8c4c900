"""Time each contestant on each workload in interleaved rounds, as a ratio to the plain loop of the same round."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PEERS = ["ignite", "coqui", "transformers", "lightning"]
WORKLOADS = {
    "mlp": ["steady", "steady_own_parts", *PEERS],
    "convnet": ["steady", "steady_channels_last", *PEERS],
    "transformer": ["steady", *PEERS],
    "gan": ["steady", "ignite", "coqui", "lightning"],  # Transformers' trainer has one optimizer
}


class Contestant:
    """A process that stays, so that its imports are paid once and it cannot slow another contestant."""

    def __init__(self, name, log):
        python = HERE.parent / ".venv-peers/bin/python" if name in PEERS else sys.executable
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True, "bufsize": 1}
        self.name, self.log, self.process = name, log, subprocess.Popen([python, HERE / "contestants.py"], **pipes)

    def seconds(self, workload, device, scale):
        print(self.name, workload, device, scale, file=self.process.stdin)
        if not (answer := self.process.stdout.readline()):
            sys.exit(f"{self.name} failed on {workload}:\n{Path(self.log.name).read_text()[-3000:]}")
        return float(answer)


def summary(ratios):
    """The median, and the range of the middle half."""
    low, median, high = statistics.quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def compare(workload, contestants, options):
    for each in contestants:
        each.seconds(workload, options.device, 0.1)  # warm-up
    rounds = [
        {
            each.name: each.seconds(workload, options.device, options.scale)
            for each in random.sample(contestants, len(contestants))
        }
        for _ in range(options.rounds)
    ]
    print(f"{workload}: the plain loop takes {statistics.median(each['plain'] for each in rounds):.2f} s")
    for name in (each.name for each in contestants[1:]):
        print(f"  {name:<22}{summary([each[name] / each['plain'] for each in rounds])}", flush=True)


def main():
    parts = [*WORKLOADS, "processes", "costs"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--scale", type=float, default=1.0, help="Multiplies the size of each dataset.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()

    started = {}
    with tempfile.NamedTemporaryFile("a") as log:
        for workload in (each for each in options.only if each in WORKLOADS):
            names = [name for name in ["plain", *WORKLOADS[workload]] if not (options.no_peers and name in PEERS)]
            started |= {name: Contestant(name, log) for name in names if name not in started}
            compare(workload, [started[name] for name in names], options)
        for each in started.values():
            each.process.communicate()
    if "processes" in options.only and options.device == "cpu":
        launcher = [sys.executable, "-m", "trainer.distribute", "--nproc=2", f"--script={HERE / 'two_processes.py'}"]
        done = subprocess.run([*launcher, str(options.rounds)], capture_output=True, text=True, check=True)
        print("two processes, against DDP by hand:", summary(json.loads(done.stdout.splitlines()[-1])), flush=True)
    if "costs" in options.only:
        subprocess.run([sys.executable, HERE / "costs.py", options.device], check=True)


if __name__ == "__main__":
    main()
