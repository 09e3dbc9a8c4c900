"""What `RollbackHook` does for runs that diverge, and how often it acts on healthy ones. The data is Fashion-MNIST.

A diverging run warms up to a rate far above its healthy twin's. None of these jobs was used to choose the thresholds.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import torch
from idx_images import load
from torch import nn
from torch.utils.data import Subset, TensorDataset

from trainer import Classifier, NonFiniteError, Trainer, TrainerConfig
from trainer.hooks import RollbackHook

UPDATES = 1200
BATCH_SIZE = 32


class Rows(nn.Module):
    """Reads an image as a sequence of rows."""

    def __init__(self, body):
        super().__init__()
        self.rows, self.places = nn.Linear(28, 32), nn.Parameter(0.1 * torch.randn(28, 32))
        self.body, self.head = body, nn.Linear(32, 10)

    def forward(self, images):
        hidden = self.body(self.rows(images[:, 0]) + self.places)
        return self.head((hidden[0] if isinstance(hidden, tuple) else hidden).mean(1))


def deep_mlp():
    hidden = [layer for _ in range(4) for layer in (nn.Linear(96, 96), nn.GELU())]
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 96), nn.GELU(), *hidden, nn.Linear(96, 10))


def strided_convnet():
    layers = nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(400, 10))


def transformer():
    return Rows(nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True))


def recurrent():
    return Rows(nn.RNN(32, 32, batch_first=True))


SGD = {"optimizer": "SGD", "optimizer_params": {"momentum": 0.9}}
JOBS = {  # the model, its optimizer, a healthy rate and one that is too high
    "deep MLP": (deep_mlp, {"optimizer": "AdamW"}, 2e-3, 6e-2),
    "convnet": (strided_convnet, SGD, 2e-2, 4e-1),
    "transformer": (transformer, {"optimizer": "Adam"}, 3e-3, 1.5e-1),
    "RNN": (recurrent, {"optimizer": "Adam"}, 3e-3, 1e-1),
}


def train(job, seed, rate, data, hook=None, warmup=0.5):
    """Returns the accuracy, and whether the run came to its end."""
    build, optimizer, *_ = JOBS[job]
    torch.manual_seed(seed)
    schedule = {"lr_scheduler": "WarmupConstant", "lr_scheduler_params": {"warmup_steps": int(warmup * UPDATES)}}
    config = TrainerConfig(max_updates=UPDATES, lr=rate, training_seed=seed, **optimizer, **schedule)
    config.batch_size, config.eval_batch_size, config.dashboard_logger = BATCH_SIZE, 500, "none"
    with tempfile.TemporaryDirectory() as folder:
        given = {"task": Classifier(), "hooks": [hook] if hook else [], "parse_command_line_args": False, **data}
        trainer = Trainer(None, config, folder, model=build(), **given)
        try:
            trainer.fit()
        except NonFiniteError:
            return trainer.evaluate()["accuracy"], False
        return trainer.evaluate()["accuracy"], True


def with_a_change_of_data(images, seed):
    """In order: half way, the images turn upside down and their labels noisy."""
    pixels, labels = (each[torch.randperm(len(images), generator=torch.manual_seed(seed))] for each in images.tensors)
    half = UPDATES * BATCH_SIZE // 2
    pixels[half:] = pixels[half:].flip(-2)
    labels[half::4] = torch.randint(10, labels[half::4].shape)
    return torch.utils.data.DataLoader(TensorDataset(pixels, labels), BATCH_SIZE)


def shown(result):
    return f"{result[0]:.1%}{'' if result[1] else ' (stopped)'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    parser.add_argument("--data", help="Folder of the IDX files.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("trainer").setLevel(logging.CRITICAL)
    images, held_out = load("train", options.data), Subset(load("t10k", options.data), range(2000))
    data, alarms = {"train_dataset": images, "eval_dataset": held_out}, []

    for job, (*_, good_rate, bad_rate) in JOBS.items():
        for seed in options.seeds:
            healthy = train(job, seed, good_rate, data, calm := RollbackHook())
            changing = {"train_loader": with_a_change_of_data(images, seed), "eval_dataset": held_out}
            train(job, seed, good_rate, changing, changed := RollbackHook(), warmup=0.05)
            alarms += [calm.rollbacks > 0, changed.rollbacks > 0]
            alone, helped = train(job, seed, bad_rate, data), train(job, seed, bad_rate, data, hook := RollbackHook())
            print(f"{job}, seed {seed}: healthy {shown(healthy)}, too high a rate {shown(alone)},", end=" ")
            print(f"with the hook {shown(helped)} after {hook.rollbacks} rollback(s)", flush=True)
    print(f"False alarms: {sum(alarms[::2])} of {len(alarms) // 2} healthy runs,", end=" ")
    print(f"and {sum(alarms[1::2])} of {len(alarms) // 2} whose data changes half way.")


if __name__ == "__main__":
    main()
