"""A run goes on with its own data only, however that is held. The same data is never refused."""

import copy
import random
import shutil
import tracemalloc
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, StackDataset, Subset, SubsetRandomSampler

from tests.kit import data, files, fit, make, net, same
from trainer import Classifier, DataError
from trainer.data.content import Content
from trainer.hooks import LambdaHook

ALL = data(40)
RUN = {"task": Classifier(), "run_name": "a", "auto_resume": True}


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


@dataclass
class Relative:
    row: int
    others: list


def family(chosen):
    """Each sample leads to all, and to itself."""
    members = []
    members += [Relative(each, members) for each in chosen]
    return members


HOLDERS = {
    "windows of a series": lambda chosen, _: Holding(np.array([*chosen, 0, 0]), lambda held, index: held[index]),
    "pandas": lambda chosen, _: Holding(pd.DataFrame({"row": chosen}), lambda held, index: held["row"][index]),
    "encodings": lambda chosen, _: Holding({"row": torch.tensor(chosen)}, lambda held, index: held["row"][index]),
    "objects": lambda chosen, _: Holding([SimpleNamespace(row=each) for each in chosen], lambda held, i: held[i].row),
    "joined": lambda chosen, _: ConcatDataset([Subset(ALL, chosen[:12]), Subset(ALL, chosen[12:])]),
    "stacked": lambda chosen, _: StackDataset(*(Subset(each, chosen) for each in ALL.tensors)),
    "sampler": lambda chosen, _: DataLoader(ALL, 4, sampler=SubsetRandomSampler(chosen)),
    "mapped": mapped,
    "array": lambda chosen, _: Holding(np.array(chosen), lambda held, index: held[index]),
    "family": lambda chosen, _: Holding(family(chosen), lambda held, index: held[index].row),
}


def split(seed):
    return torch.randperm(40, generator=torch.Generator().manual_seed(int(seed)))[:20].tolist()


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("kind", ["train", "eval"])
def test_only_another_split_is_refused(holder, kind, warnings_of):
    def job(seed, updates):
        given = {"train_dataset": data(20), f"{kind}_dataset": HOLDERS[holder](split(seed), updates)}
        return make(net(), **RUN, **given, max_updates=updates)

    job(0, 2).fit()
    job(0, 3).fit()
    assert warnings_of() == []
    refused = job(1, 4)
    assert refused._parts.datasets.changed_data() == {"train": "training", "eval": "evaluation"}[kind]
    for _ in range(2):
        with pytest.raises(DataError, match="accept_changed_data"):
            refused.fit()
    assert files(refused) == [2, 3]


@pytest.mark.parametrize("seed", range(12))
def test_what_is_refused_follows_the_rule(seed):
    draw = random.Random(seed)
    train, evaluation, is_at_border, accepts = (draw.random() < chance for chance in (0.6, 0.4, 0.5, 0.3))
    holder = HOLDERS[draw.choice(sorted(HOLDERS))]

    def job(train, evaluation, **more):
        given = {"train_dataset": holder(split(train), 1), "eval_dataset": {"news": holder(split(2 + evaluation), 1)}}
        return fit(net(), **RUN, **given, **more)

    first = job(0, 0, max_updates=5 if is_at_border else 2)
    more = {"epochs": 2, "max_updates": 99, "save_best_after": 99}
    if not accepts and (evaluation or (train and not is_at_border)):
        with pytest.raises(DataError):
            job(train, evaluation, **more)
        train = evaluation = False
    second = job(train, evaluation, **more, accept_changed_data=accepts)
    assert second.total_steps_done == 10
    assert second.best == (first.best if is_at_border and not evaluation else None)
    assert job(train, evaluation, **more | {"epochs": 3}).total_steps_done == 15


def test_opening_a_run_with_other_data_to_evaluate_is_harmless():
    fit(net(), **RUN, train_dataset=data(), eval_dataset=data(), max_updates=2)
    opened = make(net(), **RUN, train_dataset=data(seed=2), eval_dataset=data(seed=3))
    opened.evaluate()
    opened.save_checkpoint()
    with pytest.raises(DataError):
        fit(net(), **RUN, train_dataset=data(seed=2), eval_dataset=data(seed=3), max_updates=4)


@pytest.mark.parametrize("change", [{"training_seed": 7}, {"shuffle": False}])
def test_another_order_is_refused_within_an_epoch_only(change):
    fit(net(), **RUN, train_dataset=data(), max_updates=2)
    refused = make(net(), **RUN, train_dataset=data(), max_updates=6, **change)
    for _ in range(2):
        with pytest.raises(DataError, match="another order"):
            refused.fit()
    fit(net(), **RUN, train_dataset=data(), max_updates=6)
    assert fit(net(), **RUN, train_dataset=data(), epochs=2, max_updates=9, **change).total_steps_done == 9


LISTINGS = {
    "text": lambda root, name: str(root / name),
    "path": lambda root, name: root / name,
    "pair": lambda root, name: (str(root / name), 1),
    "row": lambda root, name: {"audio_file": str(root / name), "root_path": str(root), "text": f"{name} and/or"},
}


@pytest.mark.parametrize("listing", LISTINGS)
def test_the_same_files_under_another_root_are_no_change_and_other_files_are(listing):
    names = [f"{number % 2}/{number}.txt" for number in range(20)]
    for root in ("first", "other"):
        for name in names:
            Path(root, name).parent.mkdir(parents=True, exist_ok=True)
            Path(root, name).write_text(root + name)
    shutil.copytree("first", "scratch/job_7")

    def job(root, updates):
        samples = Holding([LISTINGS[listing](root, name) for name in names], lambda held, index: index)
        return fit(net(), **RUN, train_dataset=samples, max_updates=updates)

    job(Path("first"), 1)
    job(Path("scratch/job_7").absolute(), 2)
    with pytest.raises(DataError):
        job(Path("other"), 3)


class Keeping(Dataset):
    """It changes its own attributes as it is read."""

    def __init__(self):
        self.rows = [{"row": each} for each in range(20)]
        self.cache, self.reads, self.log = [None] * 20, torch.zeros(20), []

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.cache[index] = self.rows[index]["noise"] = random.SystemRandom().random()
        self.reads[index] += 1
        self.log.append(index)
        return ALL[self.rows[index]["row"]]


@pytest.mark.parametrize("seed", range(4))
def test_counters_and_caches_are_no_change(seed):
    draw, sets = random.Random(seed), {"train_dataset": Keeping(), "eval_dataset": Keeping()}
    unbroken = fit(net(), task=Classifier(), **copy.deepcopy(sets), epochs=3)
    for updates in [*sorted(draw.sample(range(1, 15), 5)), 15]:
        sets = {name: draw.choice([each, Keeping()]) for name, each in sets.items()}  # as in a notebook, or anew
        trainer = fit(net(), **RUN, **sets, epochs=3, max_updates=updates)
    same(trainer.model, unbroken.model)


@pytest.mark.parametrize("event", ["before_epoch", "after_epoch"])
@pytest.mark.parametrize("form", ["dataset", "loader"])
@pytest.mark.parametrize("given", [20, 32], ids=["the first", "the last"])
def test_data_that_a_hook_replaces_is_no_change(event, form, given):
    def sets(size):
        samples = data(size, size) if form == "dataset" else DataLoader(data(size, size), 4, shuffle=True)
        return {f"train_{form}": samples, f"eval_{form}": samples}

    def replace(trainer):
        for name, each in sets(32).items() if trainer.state.epoch == (event == "before_epoch") else ():
            setattr(trainer, name, each)

    job = {**RUN, "epochs": 2, "hooks": [LambdaHook(**{event: replace})]}
    fit(net(), **job, **sets(20), max_updates=7)
    assert fit(net(), **job, **sets(given), max_updates=9).total_steps_done == 9


def test_a_checkpoint_of_an_earlier_release_goes_on():
    path = fit(net(), task=Classifier(), train_dataset=data(), max_updates=2).last_checkpoint
    saved = torch.load(path, weights_only=True)
    del saved["processes"][0]["data_record"]
    saved["processes"][0]["data"]["content"] = 12345
    torch.save(saved, path)
    job = {"task": Classifier(), "train_dataset": data()}
    same(fit(net(), **job, continue_path=path, max_updates=6).model, fit(net(), **job).model)


def test_the_cost_does_not_grow_with_the_data():
    mapped_file = np.memmap("large", np.uint8, "w+", shape=(20, 1 << 24))
    shared = [SimpleNamespace(whole=mapped_file, words=range(10**9)) for _ in range(20)]
    tables = [mapped_file, shared, torch.zeros(1).expand(20, 10**5, 10**5), family(range(20))]
    holder = Holding(tables, None)
    holder.itself = [holder] * 3
    tracemalloc.start()
    Content({"data": holder})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 22
