"""Small models, data and hand-written loops that the tests share."""

import copy
import os
import random
import signal
import socket
import subprocess
import sys
import textwrap
import time
from dataclasses import fields
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset, TensorDataset

from trainer import Classifier, Trainer, TrainerArgs, TrainerConfig, TrainerModel
from trainer.hooks import BaseHook, LambdaHook

ROOT = Path(__file__).parents[1]
STILL = 1e-30  # a rate at which no weight moves. One of 0 is refused.
WAYS = ["task", "plain", "function", "subclass", "model", "optimize", "own loop"]


def make(model, cls=Trainer, **given):
    """A trainer from flat keywords, each sent to the args, the config or the constructor."""

    def take(settings):
        return {name: given.pop(name) for name in list(given) if name in {each.name for each in fields(settings)}}

    objects = {
        k: given.pop(k)
        for k in ("optimizer", "lr_scheduler", "dashboard_logger")
        if not isinstance(given.get(k, ""), str)
    }
    args = TrainerArgs(**take(TrainerArgs))
    defaults = {"epochs": 1, "batch_size": 4, "optimizer": "sgd", "lr": 0.1, "dashboard_logger": "none"}
    return cls(args, TrainerConfig(**{**defaults, **take(TrainerConfig)}), model=model, **objects, **given)


def fit(model, **given):
    trainer = make(model, **given)
    trainer.fit()
    return trainer


def net(dropout=0.0, norm=False, dtype=torch.float32):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [nn.Linear(4, 8), *([nn.BatchNorm1d(8)] * norm), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3)]
        return nn.Sequential(*layers).to(dtype)


def data(size=22, seed=1, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(
        torch.randn(size, 4, generator=generator, dtype=dtype), torch.randint(3, (size,), generator=generator)
    )


def chunks(dataset, size):
    return list(zip(*(tensor.split(size) for tensor in dataset.tensors), strict=True))


class Noisy(Dataset):
    """Random augmentation from all three global generators."""

    def __init__(self, size=22):
        self.plain, self.loaded = data(size), []

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, index):
        self.loaded.append(index)
        x, y = self.plain[index]
        return x + 0.1 * (torch.randn(4) + np.random.normal() + random.random()), y


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def by_hand(model, batches, epochs=1, optimizer=None, clip=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(epochs):
        for batch in batches:
            loss_of(model, batch).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
    return model


class Stepping(TrainerModel):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)

    def train_step(self, batch, criterion):
        logits = self.inner(batch[0])
        return {"logits": logits}, {"loss": F.cross_entropy(logits, batch[1])}


class Optimizing(Stepping):
    def optimize(self, batch, trainer):
        outputs, losses = self.train_step(batch, None)
        self.scaled_backward(losses["loss"] / trainer.grad_accum_steps, trainer)
        if (trainer.total_steps_done + 1) % trainer.grad_accum_steps == 0:
            trainer.optimizer[0].step()
            trainer.optimizer[0].zero_grad()
        return outputs, losses


class Subclassed(Trainer):
    def compute_loss(self, model_outputs, labels, **kwargs):
        return F.cross_entropy(model_outputs, labels)

    def training_step(self, input_batch):
        loss = self.compute_loss(self.forward(input_batch), input_batch[1])
        self.backward(loss)
        return {"loss": loss.item()}


class OwnLoop(Trainer):
    def fit(self):
        for _ in range(self.epochs_done, self.config.epochs):
            self.train_epoch()
            self.end_epoch()


def written_as(way, model, **given):
    """A trainer for the same cross-entropy job, with the step written in the given way."""
    if way in ("model", "optimize"):
        return make((Stepping if way == "model" else Optimizing)(model), **given)
    how = {
        "task": {"task": Classifier()},
        "plain": {"criterion": nn.CrossEntropyLoss()},
        "function": {"train_step": lambda batch, trainer: {"loss": loss_of(trainer.model, batch)}},
        "subclass": {"cls": Subclassed},
        "own loop": {"cls": OwnLoop, "task": Classifier()},
    }
    return make(model, **how[way], **given)


class Gan(TrainerModel):
    """Optimizer 0 trains the critic. The generator's graph is cached for optimizer 1, whose loss passes the critic."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.generator, self.critic = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))

    def get_optimizer(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1, momentum=0.5) for part in (self.critic, self.generator)]

    def train_step(self, batch, criterion, optimizer_idx):
        if optimizer_idx == 0:
            self.fake = self.generator(batch[0].flip(1))
            loss = F.softplus(self.critic(self.fake.detach())).mean() + F.softplus(-self.critic(batch[0])).mean()
        else:
            loss = F.softplus(-self.critic(self.fake)).mean()
        return {}, {"loss": loss}


def same(actual, expected, exact=True):
    def values(thing):
        return list(thing.state_dict().values()) if isinstance(thing, nn.Module) else thing

    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-5, "atol": 1e-6}
    torch.testing.assert_close(values(actual), values(expected), **tolerance)


def read_weights(path):
    from trainer.run.restore import read_restored  # not at the top, since `tests/released` runs this file on old code

    return dict(read_restored(path)["model"])


def outcome(trainer):
    """All that must equal an unbroken run's, in a form that `==` compares bit for bit."""

    def as_lists(value):
        return (value if torch.is_tensor(value) else np.asarray(value)).tolist()

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return [plain(item) for item in value] if isinstance(value, list | tuple) else repr(as_lists(value))

    logs = {name: column for name, column in trainer.load_csv_logs().items() if "per_second" not in name}
    return plain(
        {
            "model": trainer.model.state_dict(),
            "optimizer": [each.state_dict()["state"] for each in trainer.optimizer],
            "rates": trainer.learning_rates,
            "scaler": trainer.scaler and trainer.scaler.state_dict(),
            "state": {**vars(trainer.state), "before_closing": None},  # it holds a record with a speed
            "best": trainer.best,
            "hooks": trainer._parts.hooks.state_dict(),
            "logs": logs,
        }
    )


class Crash(Exception):
    pass


def at_step(step, action, event="on_train_step_end"):
    return LambdaHook(**{event: lambda trainer: action(trainer) if trainer.total_steps_done == step else None})


def crash(trainer):
    raise Crash


def send(number=signal.SIGTERM):
    return lambda trainer: os.kill(os.getpid(), number)


class Recorder(BaseHook):
    def __init__(self):
        self.batches, self.rates = [], []

    def before_step(self, trainer):
        if trainer.training:
            self.batches.append(copy.deepcopy(trainer.batch))

    def before_update(self, trainer):
        self.rates.append(trainer.learning_rates[trainer.optimizer_idx])


def script(text, name="train.py"):
    """Write a script that can use this module, and return the command that runs it."""
    Path(name).write_text("from tests.kit import *\n" + textwrap.dedent(text))
    return [sys.executable, name]


def run(command, status=0, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=400, **options)
    assert status is None or done.returncode == status, (done.returncode, done.stdout[-3000:], done.stderr[-6000:])
    return done


def until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    raise AssertionError("it never happened")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(count):
    address = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", count, *address]


def files(trainer, pattern="checkpoint_*"):
    return sorted(int(path.stem.rpartition("_")[2]) for path in Path(trainer.output_path).glob(pattern))
