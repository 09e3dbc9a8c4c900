"""A trainer that is dropped frees what it holds at once, with no help from the garbage collector."""

import functools
import gc
import multiprocessing
import threading
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

from tests.checkpoints.jobs import DATA
from tests.kit import WAYS, Gan, Noisy, Stepping, data, make, net, same, until, written_as
from trainer import Classifier
from trainer.hooks import EarlyStoppingHook, EMAHook, RollbackHook

USES = {
    "built": lambda trainer: None,
    "fit": lambda trainer: trainer.fit(),
    "one epoch of two": lambda trainer: (trainer.train_epoch(), trainer.end_epoch()),
    "evaluated": lambda trainer: trainer.evaluate(),
    "tuned": lambda trainer: trainer.find_lr(num_updates=10),
    "exported": lambda trainer: (trainer.fit(), trainer.restore_best(), trainer.save("export")),
}
SETTINGS = {
    "schedule": {"lr_scheduler": "WarmupCosine", "lr_scheduler_params": {"warmup_steps": 2}},
    "accumulation": {"grad_accum_steps": 2, "mixed_precision": True, "grad_clip": 1.0, "metrics": ["f1"]},
    "frozen": {"save_frozen": False, "on_bad_sample": "skip"},
    "dashboard": {"dashboard_logger": "tensorboard", "plot_step": 1, "log_model_step": 2},
}


@pytest.fixture(autouse=True)
def _no_collector():
    make(net(), task=Classifier(), train_dataset=data()).fit()  # a first import leaves frames in cycles
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def assert_freed(build, use=USES["fit"]):
    threads = set(threading.enumerate())
    trainer = build()
    use(trainer)
    held = [weakref.ref(each) for each in (trainer, trainer.model, *trainer.optimizer, *trainer.model.parameters())]
    del trainer
    assert [each() for each in held if each() is not None] == []
    until(lambda: not [each for each in set(threading.enumerate()) - threads if "Feeder" not in each.name])


def job(**more):
    return {"train_dataset": data(), "eval_dataset": data(), "epochs": 2, "optimizer": "adam", **more}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_write_a_step(way, use):
    assert_freed(lambda: written_as(way, net(norm=True), **job()), USES[use])


@pytest.mark.parametrize("use", ["fit", "one epoch of two"])
@pytest.mark.parametrize("name", SETTINGS)
def test_each_setting(name, use):
    assert_freed(lambda: written_as("task", net(), **job(**SETTINGS[name])), USES[use])


@pytest.mark.parametrize("name", DATA)
def test_each_kind_of_data(name):
    assert_freed(lambda: written_as("task", net(), **DATA[name]()))


def test_built_in_hooks_several_optimizers_and_a_continued_run():
    def with_hooks(epochs):
        hooks = [EMAHook(), EarlyStoppingHook(5), RollbackHook()]
        return written_as("task", net(), **job(epochs=epochs), hooks=hooks, auto_resume=True, run_name="hooks")

    for epochs in (1, 2):
        assert_freed(functools.partial(with_hooks, epochs))
    assert_freed(lambda: make(Gan(), **job()))


def test_a_model_can_still_save_its_run():
    def trained():
        trainer = make(Stepping(net()), **job())
        trainer.fit()
        return trainer

    kept, model = trained(), trained().model
    kept.model.save("kept.pth")
    model.save("dropped.pth")
    files = [torch.load(name) for name in ("kept.pth", "dropped.pth")]
    assert files[0].keys() == files[1].keys()
    for key in ("model", "best_weights"):
        same(files[1][key], files[0][key])
    same(files[1]["optimizer"][0]["state"], files[0]["optimizer"][0]["state"])


def test_its_workers_hear_that_they_may_end(monkeypatch):
    """torch would wait five seconds for each one that does not, and then terminate it."""
    processes = set(multiprocessing.active_children())
    loader = DataLoader(Noisy(), 4, num_workers=1, persistent_workers=True)
    trainer = make(net(), task=Classifier(), train_loader=loader, epochs=2)
    trainer.train_epoch()
    (worker,) = set(multiprocessing.active_children()) - processes
    terminated, terminate = [], worker.terminate
    monkeypatch.setattr(worker, "terminate", lambda: (terminated.append(worker), terminate()))
    del trainer
    assert (worker.exitcode, terminated) == (0, [])
