"""Data of every kind that a run must find its place in again, and a hook that makes that hard."""

import random

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler, WeightedRandomSampler

from tests.kit import Noisy, chunks, data
from trainer.hooks import BaseHook


class Restless(Sampler):
    """Keeps a generator, and reshuffles its list in place."""

    def __init__(self):
        self.indices, self.own = list(range(22)), random.Random(1)

    def __len__(self):
        return 22

    def __iter__(self):
        self.own.shuffle(self.indices)
        return iter(self.indices)


class Buckets:
    def __len__(self):
        return 5

    def __iter__(self):
        return (part.tolist() for part in np.array_split(np.random.permutation(22), [2, 7, 10, 18]))


class Shuffling(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in random.sample(range(22), 22))


class Counting(IterableDataset):
    """Has a state, which it resets while its short last batch is being filled."""

    def __init__(self):
        self.place = self.passes = 0

    def __iter__(self):
        while self.place < 22:
            self.place += 1
            yield Noisy()[(self.place + self.passes) % 22]
        self.place, self.passes = 0, self.passes + 1

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


DATA = {
    "dataset": lambda: {"train_dataset": Noisy()},
    "workers": lambda: {"train_dataset": Noisy(), "num_loader_workers": 2},
    "persistent": lambda: {"train_loader": DataLoader(Noisy(), 4, True, num_workers=1, persistent_workers=True)},
    "generator": lambda: {"train_loader": DataLoader(Noisy(), 4, True, generator=torch.Generator().manual_seed(1))},
    "weighted": lambda: {"train_loader": DataLoader(Noisy(), 4, sampler=WeightedRandomSampler([1.0] * 22, 22))},
    "sampler": lambda: {"train_loader": DataLoader(Noisy(), 4, sampler=Restless())},
    "buckets": lambda: {"train_loader": DataLoader(Noisy(), batch_sampler=Buckets())},
    "stream": lambda: {"train_dataset": Shuffling()},
    "stream workers": lambda: {"train_loader": DataLoader(Shuffling(), 4, num_workers=1, persistent_workers=True)},
    "stateful stream": lambda: {"train_dataset": Counting()},
    "list": lambda: {"train_loader": chunks(data(), 4)},
}


class Meddler(BaseHook):
    """Changes weights, draws numbers and counts, at each event that a continued run fires again."""

    def before_fit(self, trainer):
        self.epochs = np.zeros(1)
        self.shrink(trainer)

    def before_epoch(self, trainer):
        self.epochs += 1
        self.shrink(trainer)
        if trainer.state.epoch == 1:
            next(trainer.model.parameters()).requires_grad_(False)

    def shrink(self, trainer):
        next(trainer.model.parameters()).data.mul_(1 - torch.rand(()) / 10)

    on_init_end = shrink

    def state_dict(self):
        return {"epochs": getattr(self, "epochs", None)}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]
