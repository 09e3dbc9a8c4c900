import mmap
import pickle

import psutil
import pytest
import torch

from tests.kit import data, fit, net, same
from trainer import Classifier, SettingError
from trainer.hooks import LambdaHook, MemoryProfilerHook
from trainer.hooks.memory_profiler import steady_growth

JOB = {"task": Classifier(), "train_dataset": data(), "eval_dataset": data(8), "epochs": 4}


def test_memory_is_recorded_and_the_run_is_unchanged(capsys):
    hook = MemoryProfilerHook(freq=5, window=4)
    trainer = fit(net(dropout=0.5), **JOB, grad_accum_steps=2, hooks=[hook], device="cpu")

    assert [record["step"] for record in hook.records] == [5, 10, 15, 20]
    assert hook.records[-1]["process_mb"] == pytest.approx(psutil.Process().memory_info().rss / 2**20, abs=30)
    logged = [value for value in trainer.load_csv_logs()["memory/process_mb"] if value is not None]
    assert logged == [record["process_mb"] for record in hook.records]
    assert "grown steadily" not in "".join(capsys.readouterr())
    assert hook.dump_snapshot(trainer) is None
    same(trainer.model, fit(net(dropout=0.5), **JOB, grad_accum_steps=2, device="cpu").model)


def test_a_leak_gets_one_warning(capsys):
    kept = []

    def leak(trainer):
        kept.append(mmap.mmap(-1, 4 << 20))  # new pages, where the allocator might reuse those of earlier tests
        kept[-1].write(bytes(4 << 20))

    fit(net(), **JOB, hooks=[LambdaHook(after_update=leak), MemoryProfilerHook(freq=1, window=12, min_growth_mb=20)])
    assert "".join(capsys.readouterr()).count("The process's memory has grown steadily") == 1


@pytest.mark.parametrize(
    ("values", "growth"),
    [
        ([0, 90, 10, 95, 20, 20, 30, 99], 30),  # a leak under peaks
        ([0, 50, 99, 99, 99, 99, 99, 99], 0),  # warming up
        ([0, 0, 1, 1, 90, 90, 91, 91], 0),  # one jump
        ([0, 50, 0, 60, 0, 70, 0, 80], 0),  # ever longer batches, all freed
        ([80, 70, 60, 50, 40, 30, 20, 10], 0),
    ],
)
def test_only_a_rising_floor_counts_as_growth(values, growth):
    assert steady_growth(values) == growth


@pytest.mark.parametrize("given", [{"freq": 0}, {"window": 3}, {"min_growth_mb": 0}])
def test_a_wrong_setting_is_named(given):
    with pytest.raises(SettingError, match=next(iter(given))):
        MemoryProfilerHook(**given)


@pytest.mark.gpu
def test_a_gpu_leak_is_warned_of_and_leaves_snapshots(capsys):
    kept = []
    leak = LambdaHook(after_update=lambda trainer: kept.append(torch.ones(1 << 20, device=trainer.device)))
    hook = MemoryProfilerHook(freq=1, window=12, min_growth_mb=20)
    trainer = fit(net(), **JOB, hooks=[leak, hook], device="cuda")

    assert hook.records[-1]["device_mb"] - hook.records[-2]["device_mb"] == pytest.approx(4, abs=0.1)
    assert "The device's memory has grown steadily" in "".join(capsys.readouterr())
    snapshot = pickle.loads((trainer.output_path / "memory_24_rank0.pickle").read_bytes())
    assert snapshot["segments"] and any(snapshot["device_traces"])
