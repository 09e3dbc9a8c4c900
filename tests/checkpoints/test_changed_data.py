"""A split that was drawn without a seed is noticed, however the data is held."""

from types import SimpleNamespace

import datasets
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, StackDataset, Subset, SubsetRandomSampler

from tests.kit import data, fit, net
from trainer import Classifier

ALL = data(40)


class Holding(Dataset):
    def __init__(self, held, read):
        self.held, self.read = held, read

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return ALL[int(self.read(self.held, index))]


def mapped(chosen, batch_size):
    columns = {"input": ALL.tensors[0].tolist(), "labels": ALL.tensors[1].tolist()}
    return (
        datasets.Dataset.from_dict(columns).select(chosen).map(lambda rows: rows, batched=True, batch_size=batch_size)
    )


HOLDERS = {
    "pandas": lambda chosen, _: Holding(pd.DataFrame({"row": chosen}), lambda held, index: held["row"][index]),
    "encodings": lambda chosen, _: Holding({"row": torch.tensor(chosen)}, lambda held, index: held["row"][index]),
    "objects": lambda chosen, _: Holding([SimpleNamespace(row=each) for each in chosen], lambda held, i: held[i].row),
    "joined": lambda chosen, _: ConcatDataset([Subset(ALL, chosen[:12]), Subset(ALL, chosen[12:])]),
    "stacked": lambda chosen, _: StackDataset(*(Subset(each, chosen) for each in ALL.tensors)),
    "sampler": lambda chosen, _: DataLoader(ALL, 4, sampler=SubsetRandomSampler(chosen)),
    "mapped": mapped,
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("seed", [0, 1])
def test_only_another_split_is_warned_of(holder, seed, warnings_of):
    def job(seed, epochs, **more):
        chosen = torch.randperm(40, generator=torch.Generator().manual_seed(seed))[:20].tolist()
        return fit(net(), task=Classifier(), train_dataset=HOLDERS[holder](chosen, epochs), epochs=epochs, **more)

    job(seed, 2, continue_path=job(0, 1).output_path)
    assert ["data has changed" in each for each in warnings_of()] == [True] * seed
