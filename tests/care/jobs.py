"""Jobs with planted faults."""

import json
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from tests.kit import data
from trainer import Classifier, Regressor
from trainer.hooks import LambdaHook

JOB = {"task": Classifier(), "train_dataset": data(), "shuffle": False}


def events(trainer, kind=None):
    path = Path(trainer.output_path, "events.jsonl")
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return [each for each in lines if kind in (None, each["kind"])]


class Damaged(Dataset):
    """All of it fails while the file "unmounted" exists."""

    def __init__(self, size, bad=()):
        self.plain, self.bad = data(size), bad

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, index):
        if index in self.bad or Path("unmounted").exists():
            raise OSError(f"cannot identify image {index}.png")
        return self.plain[index]

    def batches(self, size):
        groups = (range(first, min(first + size, len(self))) for first in range(0, len(self), size))
        return [self.plain[kept] for group in groups if (kept := [each for each in group if each not in self.bad])]


def line():
    model = nn.Linear(4, 1)
    nn.init.zeros_(model.weight)
    nn.init.zeros_(model.bias)
    return model


def regression(size, poisoned=(), noise=0.1):
    source = torch.Generator().manual_seed(0)
    x = torch.randn(size, 4, generator=source)
    y = x.sum(1) + noise * torch.randn(size, generator=source)
    y[list(poisoned)] += 1e4
    return {"task": Regressor(), "train_dataset": TensorDataset(x, y), "shuffle": False}


def diverging(batch_size=16):
    """The rate rises until plain SGD is unstable, and at half of it the run ends well."""
    settings = {"lr_scheduler": "WarmupConstant", "lr_scheduler_params": {"warmup_steps": 200}, "lr": 1.0}
    return {**regression(16 * 50), **settings, "batch_size": batch_size, "epochs": 6, "on_spike": "off"}


def once(step, action, event="after_update"):
    """Also over several launches."""

    def act(trainer):
        if trainer.total_steps_done == step and not Path(done := f"done_{step}_{event}").exists():
            Path(done).touch()
            action(trainer)

    return LambdaHook(**{event: act})
