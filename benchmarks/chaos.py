"""Kill a real Fashion-MNIST run at random moments, start it again each time, and compare it with an unbroken run."""

import argparse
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
from train_mnist import ConvNet

from trainer import Trainer, TrainerArgs, TrainerConfig
from trainer.hooks import EMAHook
from trainer.logging.files import read_rows


class Augmented(torch.utils.data.Dataset):
    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image, label = self.images[index]
        image = image.flip(-1) if random.random() < 0.5 else image
        return image.roll(np.random.randint(-2, 3), -1) + 0.05 * torch.randn_like(image), label


def train(folder, name, train_set, test_set, epochs):
    os.setpgid(0, 0)  # so that a kill takes the loader's workers too
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    settings = {"lr_scheduler": "WarmupCosine", "num_loader_workers": 2, "save_step": 10, "plot_step": 10}
    Trainer(
        TrainerArgs(auto_resume=True, grad_accum_steps=2),
        TrainerConfig(run_name=name, epochs=epochs, batch_size=64, eval_batch_size=500, channels_last=True, **settings),
        folder,
        model=ConvNet(width=16),
        train_dataset=Augmented(train_set),
        eval_dataset=test_set,
        metrics=["accuracy"],
        hooks=[EMAHook(0.99)],
        parse_command_line_args=False,
    ).fit()


def launch(job, kill_after=None):
    """Returns whether the launch was killed."""
    process = multiprocessing.get_context("fork").Process(target=train, args=job)
    process.start()
    process.join(kill_after)
    if process.is_alive():
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"A launch failed with status {process.exitcode}.")
    return process.exitcode != 0


def result(folder, name):
    (run,) = Path(folder).glob(f"{name}-*")
    last = max(run.glob("checkpoint_*.pth"), key=lambda path: int(path.stem.split("_")[1]))
    saved, best = (torch.load(path, weights_only=True) for path in (last, run / "best_model.pth"))
    tensors = [saved["model"], saved["optimizer"][0]["state"], saved["hooks"], best["model"]]
    rows = [{**row, "train/samples_per_second": None} for row in read_rows(run / "metrics.jsonl")]
    return tensors, [saved["scheduler"], saved["state"], rows]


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
        launch((folder, "unbroken", *job))
        longest_life = max(1.0, 2 * (time.perf_counter() - began) / options.kills)
        kills, reached = 0, set()
        while kills < options.kills and launch((folder, "killed", *job), random.uniform(0.05, longest_life)):
            kills += 1
            reached |= {max((int(p.stem.split("_")[1]) for p in Path(folder).glob("killed-*/checkpoint_*")), default=0)}
        launch((folder, "killed", *job))
        (tensors, records), (expected_tensors, expected_records) = result(folder, "killed"), result(folder, "unbroken")

    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)
    assert records == expected_records
    state = records[1]
    print(
        f"{kills} kills, continued from {len(reached)} different steps up to {max(reached)} of {state['steps_done']}."
    )
    print(f"Equal to the unbroken run bit for bit. Accuracy: {state['history'][-1]['eval']['accuracy']:.2%}")


if __name__ == "__main__":
    main()
