"""The forms that keep a long or large run cheap hold just what the plain ones would."""

import csv
import math

import numpy as np
import pytest
import torch
from torch.utils.data import RandomSampler, SequentialSampler

from tests.kit import data, fit, net
from trainer import Classifier
from trainer.data.order import compact, known_order
from trainer.hooks import LambdaHook
from trainer.logging.files import CSV_FILE, MetricFiles, read_csv


@pytest.mark.parametrize("size", [1, 5, 70_000])
@pytest.mark.parametrize("kind", [RandomSampler, SequentialSampler])
def test_a_known_order_is_the_samplers_own(kind, size):
    def drawn(draw):
        torch.manual_seed(3)
        return list(draw(kind(range(size)))), torch.rand(()).item()

    assert drawn(known_order) == drawn(iter)


@pytest.mark.parametrize("last", [-1, 2**40, True, np.int64(1), "key", (1, 2)])
def test_indices_come_back_as_they_were(last):
    indices = [*range(20_000), last]
    assert repr(list(compact(iter(indices)))) == repr(indices)


@pytest.mark.parametrize("note", ["é\n", math.inf, [1, (2, None)], 10**30, {1, 2}, np.float32(2), torch.ones(())])
def test_torch_reads_the_history_back(note):
    hook = LambdaHook(after_epoch=lambda trainer: trainer.history[0].update(note=note))
    job = {"task": Classifier(), "train_dataset": data(4), "epochs": 40}
    trainer = fit(net(), **job, hooks=[hook])
    stored = torch.load(trainer.last_checkpoint, weights_only=True)["state"]["history"]
    assert stored[1:] == trainer.history[1:]
    assert fit(net(), **job, continue_path=trainer.output_path).history == trainer.history


def test_new_names_widen_every_row(tmp_path):
    text = 'a "b"\r\nc,'
    files = MetricFiles(tmp_path)
    for step, values in enumerate([{"note": text}, {"a": math.inf}, {"b\r\n": 1, "c": 2}, {"d": 3}]):
        files.add(values, step, 0)
    expected = read_csv(tmp_path / CSV_FILE)
    with open(tmp_path / CSV_FILE, newline="") as file:
        assert [len(row) for row in csv.reader(file)] == [7] * 5
    assert (expected["note"][0], expected["a"][1], expected["d"]) == (text, math.inf, [None, None, None, 3])
    files.load_state_dict(files.state_dict())
    files.add({}, 3, 0)
    assert read_csv(tmp_path / CSV_FILE) == expected
