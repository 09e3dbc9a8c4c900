"""Kill a real Fashion-MNIST run at random moments, start it again each time, and compare it with an unbroken run.

Both runs meet unreadable and poisoned samples, and are sent a new rate. The killed one also has a worker freeze.
"""

import argparse
import collections
import contextlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import numpy as np
import torch
import torch._dynamo  # loaded once here, and not by each forked launch
import torch.utils.tensorboard
from idx_images import load
from torch.nn import functional as F
from train_mnist import ConvNet

from trainer import Trainer, TrainerArgs, TrainerConfig, cli
from trainer.core.events import read_events
from trainer.core.signals import STALL_STATUS
from trainer.hooks import EMAHook, LambdaHook
from trainer.logging.files import read_rows

UNREADABLE = range(7, 60_000, 6_000)
NOT_FINITE = (11, 30_011)
OVERWEIGHT = (13, 30_013)
NEW_RATE = "lr=5e-4"


class Augmented(torch.utils.data.Dataset):
    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        if index in UNREADABLE:
            raise OSError(f"Image {index} is damaged.")
        image, label = self.images[index]
        image = image.flip(-1) if random.random() < 0.5 else image
        image = image.roll(np.random.randint(-2, 3), -1) + 0.05 * torch.randn_like(image)
        if index in OVERWEIGHT:
            return image, (label + 5) % 10, 1e5
        return image * torch.nan if index in NOT_FINITE else image, label, 1.0


def step(batch, trainer):
    logits = trainer.model(batch[0])
    weights = batch[2].float() if trainer.training else 1.0
    return {"loss": (F.cross_entropy(logits, batch[1], reduction="none") * weights).mean(), "logits": logits}


def train(folder, name, train_set, test_set, epochs, hooks=()):
    os.setpgid(0, 0)  # so that a kill takes the loader's workers too
    sys.stdout = sys.stderr = open(Path(folder, "output.txt"), "a")  # noqa: SIM115
    settings = {"lr_scheduler": "WarmupCosine", "num_loader_workers": 2, "save_step": 10, "plot_step": 10}
    settings |= {"on_bad_sample": "skip", "on_spike": "skip", "stall_minutes": 0.1, "on_stall": "exit"}
    Trainer(
        TrainerArgs(auto_resume=True, grad_accum_steps=2),
        TrainerConfig(run_name=name, epochs=epochs, batch_size=64, eval_batch_size=500, channels_last=True, **settings),
        folder,
        model=ConvNet(width=16),
        train_step=step,
        train_dataset=Augmented(train_set),
        eval_dataset=test_set,
        metrics=["accuracy"],
        hooks=[EMAHook(0.99), LambdaHook(**dict(hooks))],
        parse_command_line_args=False,
    ).fit()


def launch(job, kill_after=None, status=0):
    """Returns whether the launch was killed."""
    process = multiprocessing.get_context("fork").Process(target=train, args=job)
    process.start()
    deadline = time.monotonic() + (kill_after or float("inf"))
    while process.is_alive() and time.monotonic() < deadline:  # `join` would also wait for a frozen worker
        time.sleep(0.005)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    if process.exitcode not in (status, -signal.SIGKILL):
        sys.exit(f"A launch ended with status {process.exitcode}:\n{Path(job[0], 'output.txt').read_text()[-3000:]}")
    return process.exitcode == -signal.SIGKILL


def freeze_a_worker(trainer):
    os.kill(multiprocessing.active_children()[0].pid, signal.SIGSTOP)


def send_rate(run):
    cli.main(["send", str(run), NEW_RATE])
    time.sleep(0.01)  # a job looks for commands every few milliseconds


def send_rate_at(step):
    return lambda trainer: trainer.total_steps_done == step and send_rate(trainer.output_path)


def run_folder(folder, name):
    return next(Path(folder).glob(f"{name}-*"))


def kill_again_and_again(folder, job, kills, longest_life):
    """Returns the number of kills, and the steps from which the run was continued."""
    done, reached = 0, set()
    while done < kills and launch((folder, "killed", *job), random.uniform(0.05, longest_life)):
        done += 1
        reached |= {max((int(p.stem.split("_")[1]) for p in Path(folder).glob("killed-*/checkpoint_*")), default=0)}
        if done == kills // 3:
            send_rate(run_folder(folder, "killed"))
        if done == kills // 2:  # nobody kills this launch: it has to notice by itself
            launch((folder, "killed", *job, {"after_update": freeze_a_worker}), status=STALL_STATUS)
    launch((folder, "killed", *job))
    return done, reached


def result(folder, name):
    run = run_folder(folder, name)
    last = max(run.glob("checkpoint_*.pth"), key=lambda path: int(path.stem.split("_")[1]))
    saved, best = (torch.load(path, weights_only=True) for path in (last, run / "best_model.pth"))
    tensors = [saved["model"], saved["optimizer"][0]["state"], saved["hooks"], best["model"]]
    rows = [{**row, "train/samples_per_second": None} for row in read_rows(run / "metrics.jsonl")]
    events = [(each["step"], each["kind"], each.get("samples")) for each in read_events(str(run))]
    return tensors, [saved["scheduler"], saved["state"], rows, sorted(each for each in events if each[1] != "stall")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--data", help="Folder of the IDX files.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)  # each forked launch then builds the same model
    job = (load("train", options.data), load("t10k", options.data), options.epochs)

    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        launch((folder, "timing", *job[:2], 1))
        longest_life = max(1.0, 2 * options.epochs * (time.perf_counter() - began) / options.kills)
        kills, reached = kill_again_and_again(folder, job, options.kills, longest_life)
        events = read_events(str(run_folder(folder, "killed")))
        (command,) = (each for each in events if each["kind"] == "command")
        launch((folder, "unbroken", *job, {"on_train_step_end": send_rate_at(command["step"])}))
        (tensors, records), (expected_tensors, expected_records) = result(folder, "killed"), result(folder, "unbroken")

    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)
    assert records == expected_records
    counts = collections.Counter(each["kind"] for each in events)
    assert counts.keys() == {"bad_sample", "nonfinite", "spike", "stall", "command"}, counts
    print("Events:", ", ".join(f"{count} {kind}" for kind, count in counts.items()))
    state = records[1]
    print(
        f"{kills} kills, continued from {len(reached)} different steps up to {max(reached)} of {state['steps_done']}."
    )
    print(f"Equal to the unbroken run bit for bit. Accuracy: {state['history'][-1]['eval']['accuracy']:.2%}")


if __name__ == "__main__":
    main()
