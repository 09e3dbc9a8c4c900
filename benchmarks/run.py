"""Time each contestant on each workload, as a ratio to the first contestant of the same round."""

import argparse
import contextlib
import os
import select
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
TURN_SECONDS = 0.05
PEERS = ["ignite", "coqui", "transformers", "lightning"]
ON_PADDED_TEXT = ["plain_padded", "steady_padded", "transformers_padded"]
RACES = {  # the workload, the number of processes, and the contestants
    "chat": ("chat", 1, [*ON_PADDED_TEXT, "transformers_rebalanced"]),  # it deals among an update's several batches
    "classes": ("classes", 1, ON_PADDED_TEXT),
    "seq2seq": ("seq2seq", 1, ON_PADDED_TEXT),
    "mlp": ("mlp", 1, ["plain", "plain_again", "steady", "steady_own_parts", "steady_with_accuracy", *PEERS]),
    "convnet": ("convnet", 1, ["plain", "steady", "steady_channels_last", *PEERS]),
    "transformer": ("transformer", 1, ["plain", "steady", *PEERS]),
    "resnet": ("resnet", 1, ["plain", "steady", "steady_channels_last"]),  # for a GPU
    "gan": ("gan", 1, ["plain", "steady", "ignite", "coqui", "lightning"]),  # Transformers' trainer has one optimizer
    "processes": ("transformer", 2, ["plain_ddp", "steady"]),
    "lora": ("lora", 1, ["transformers_lora", "steady_lora"]),
    "growth": ("mlp", 1, ["steady", "steady_ten_times_the_epochs", "steady_ten_times_the_data"]),
}


def is_peer(name):
    return name.partition("_")[0] in PEERS


class Contestant:
    """Processes that stay for the whole race, so that their imports are not timed, and run only in their turns."""

    def __init__(self, name, count, device, folder):
        self.name, self.seconds, self.log = name, 1.0, Path(folder, f"{name}.log")
        python = HERE.parent / ".venv-peers/bin/python" if is_peer(name) else sys.executable
        command = [python, HERE / "contestants.py", name, device, folder]
        with self.log.open("a") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True, "bufsize": 1}
            places = places_in_a_job(count) if count > 1 else [{}]
            self.processes = [subprocess.Popen(command, env=os.environ | place, **pipes) for place in places]
        if count == 1 and device == "cpu" and hasattr(os, "sched_setaffinity"):  # cores can differ in speed
            os.sched_setaffinity(self.processes[0].pid, {max(os.sched_getaffinity(0))})

    def prepare(self, workload, scale):
        self.tell(f"{workload} {scale}")
        self.hear()
        self.signal(signal.SIGSTOP)
        self.tell("go")
        self.seconds = 0.0

    def take_turn(self, seconds):
        """Returns whether the job has ended."""
        began = time.perf_counter()
        self.signal(signal.SIGCONT)
        ended = select.select([self.processes[0].stdout], [], [], seconds)[0]
        self.seconds += time.perf_counter() - began
        if ended:
            self.hear()
        else:
            self.signal(signal.SIGSTOP)
        return bool(ended)

    def tell(self, line):
        for each in self.processes:
            print(line, file=each.stdin)

    def hear(self):
        if not all(each.stdout.readline() for each in self.processes):
            sys.exit(f"{self.name} failed:\n{self.log.read_text()[-3000:]}")

    def signal(self, number):
        for each in self.processes:
            each.send_signal(number)

    def close(self):
        self.signal(signal.SIGKILL)
        for each in self.processes:
            each.wait()


def places_in_a_job(count):
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(count)}
    return [job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def run_round(contestants, workload, scale, device):
    """A shared machine changes its speed from second to second, so the contestants take short turns.

    A turn is as much longer as the contestant's last job was, so that all meet the same changes from start to end.
    A GPU would go on working between turns, so there each job runs in one piece.
    """
    shortest = min(each.seconds for each in contestants)
    turns = {each: TURN_SECONDS * each.seconds / shortest if device == "cpu" else None for each in contestants}
    for each in contestants:
        each.prepare(workload, scale)
    while turns:
        turns = {each: seconds for each, seconds in turns.items() if not each.take_turn(seconds)}
    return [each.seconds for each in contestants]


def race(title, options):
    workload, count, names = RACES[title]
    names = [name for name in names if not (options.no_peers and is_peer(name))]
    scale = options.scale * count**2
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        started = (Contestant(name, count, options.device, folder) for name in names)
        contestants = [stack.enter_context(contextlib.closing(each)) for each in started]
        for share in (0.1, 0.3):  # to warm up, and to size the turns
            run_round(contestants, workload, scale * share, options.device)
        rounds = [run_round(contestants, workload, scale, options.device) for _ in range(options.rounds)]
    seconds = statistics.median(each[0] for each in rounds)
    for place, name in enumerate(names[1:], 1):
        ratios = [each[place] / each[0] for each in rounds]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {title} | {name} | {ratio} | {names[0]} | {seconds:.1f} s |", flush=True)


def main():
    parts = [*RACES, "costs"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=[each for each in parts if each != "resnet"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1.0, help="Multiplies the size of each dataset.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()

    print("| Job | Contestant | Time | Relative to | Which takes |\n|---|---|---|---|---|", flush=True)
    for title in options.only:
        if title == "costs":
            subprocess.run([sys.executable, HERE / "costs.py", options.device], check=True)
        elif options.device == "cpu" or RACES[title][1] == 1:
            race(title, options)


if __name__ == "__main__":
    main()
