"""What saving, continuing, importing and growing cost."""

import compileall
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import growth
import psutil
import torch
from contestants import steady_trainer
from torch.utils.data import TensorDataset
from workloads import make_job

from trainer import Trainer, TrainerArgs, TrainerConfig
from trainer.hooks import LambdaHook


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def resident_mb():
    return psutil.Process().memory_info().rss / 2**20


def checkpoint_pause(folder, device):
    model = torch.nn.ParameterList(torch.randn(5_000_000) for _ in range(25))  # 500 MB
    pauses, ended, memory = [], [], []

    def before_step(trainer):
        pauses.extend(time.perf_counter() - each for each in ended[-1:])
        while ended and not (trainer.output_path / f"checkpoint_{trainer.total_steps_done}.pth").exists():
            time.sleep(0.05)  # stands in for the training between two saves
        time.sleep(1)
        memory.append(resident_mb())

    hook = LambdaHook(before_step=before_step, after_step=lambda _: ended.append(time.perf_counter()))
    config = TrainerConfig(
        epochs=1, save_step=1, save_n_checkpoints=1, optimizer="sgd", save_best_after=99, device=device
    )
    step = {"train_step": lambda batch, trainer: {"loss": model[0][0] * 1}, "train_loader": [torch.ones(1)] * 7}
    Trainer(None, config, folder, model=model, hooks=[hook], parse_command_line_args=False, **step).fit()
    plain = statistics.median(seconds(lambda n=n: torch.save(model.state_dict(), f"{folder}/{n}.pt")) for n in range(5))
    pause = statistics.median(pauses[1:])
    extra = max(memory) - memory[0]
    return f"{pause:.3f} s against {plain:.3f} s for torch.save ({pause / plain:.2f}), holding {extra:.0f} MB more"


def continuing(folder):
    data = TensorDataset(torch.randn(1_000_000, 1), torch.randn(1_000_000, 1))

    def train(updates, path=""):
        config = TrainerConfig(batch_size=1000, max_updates=updates)
        job = {"train_dataset": data, "criterion": torch.nn.MSELoss(), "parse_command_line_args": False}
        trainer = Trainer(TrainerArgs(continue_path=path), config, folder, model=torch.nn.Linear(1, 1), **job)
        trainer.fit()
        return trainer.output_path

    def cost(at):
        path = train(at)
        return statistics.median(seconds(lambda n=n: train(at + n, path)) for n in range(1, 6))

    return f"{cost(990):.2f} s near its end, {cost(1):.2f} s at its start"


def importing():
    code = "from time import perf_counter as now; a = now(); import torch; b = now(); from trainer import Trainer; "
    command = [sys.executable, "-c", code + "print((now() - a) / (b - a))"]
    compileall.compile_dir(Path(sys.modules["trainer"].__file__).parent, quiet=1)  # as pip does, and did for torch
    return f"{statistics.median(float(subprocess.check_output(command)) for _ in range(15)):.2f} of import torch"


def growing(folder):
    def measure(scale, epochs):
        job = make_job("mlp", scale=scale)
        job.epochs, memory = epochs, []
        trainer = steady_trainer(job, folder, hooks=[LambdaHook(after_epoch=lambda _: memory.append(resident_mb()))])
        before = resident_mb()
        trainer.fit()
        return f"{max(memory) - before:+.0f} MB"

    measure(1, 1)
    return f"2,500 steps {measure(1, 1)}; ten times the steps {measure(1, 10)}; ten times the data {measure(10, 1)}"


def report(device):
    torch.set_num_threads(1)
    logging.getLogger("trainer").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        print("Memory while training:", growing(folder), flush=True)
        for title, measure in growth.MEASURES.items():
            print(f"{title}:", measure(folder), flush=True)
        print("Continuing an epoch of 1,000,000 samples:", continuing(folder), flush=True)
        print("import trainer:", importing(), flush=True)
        print("Pause for a 500 MB checkpoint:", checkpoint_pause(folder, device), flush=True)


if __name__ == "__main__":
    report(sys.argv[1] if len(sys.argv) > 1 else "cpu")
