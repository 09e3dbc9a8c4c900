import math

import pytest
import torch

from tests.kit import Recorder, at_step, data, fit, make, net, written_as
from trainer import Classifier

TASK = {"task": Classifier(), "train_dataset": data(16)}


def rates(**settings):
    seen = Recorder()
    fit(net(), **TASK, lr=1.0, hooks=[seen], **settings)
    return seen.rates


def test_a_schedule_advances_per_epoch_by_default():
    trainer = fit(net(), **TASK, epochs=4, lr_scheduler="ExponentialLR", lr_scheduler_params={"gamma": 0.5})
    assert trainer.learning_rates == [0.00625]


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_schedule_counts_updates(accumulation):
    settings = {"epochs": accumulation, "grad_accum_steps": accumulation, "scheduler_after_epoch": False}
    assert rates(lr_scheduler=lambda each: torch.optim.lr_scheduler.StepLR(each, 2), **settings) == [1, 1, 0.1, 0.1]


def test_warm_up_schedules_fill_in_the_length():
    warm_up = {"epochs": 2, "lr_scheduler_params": {"warmup_steps": 2}}
    assert rates(lr_scheduler="WarmupLinear", **warm_up) == pytest.approx([0, 0.5, *(n / 6 for n in range(6, 0, -1))])
    cosine = [0, 0.5, *((1 + math.cos(math.pi * n / 4)) / 2 for n in range(4))]
    assert rates(lr_scheduler="warmup_cosine", max_updates=6, **warm_up) == pytest.approx(cosine)
    assert rates(lr_scheduler="CosineAnnealingLR", epochs=2) == pytest.approx([1] * 4 + [0.5] * 4)
    noam = rates(lr_scheduler="NoamLR", scheduler_after_epoch=False, **warm_up)
    assert noam[:4] == pytest.approx([0.5, 1, (2 / 3) ** 0.5, 0.5**0.5])


def test_a_warm_up_longer_than_the_run_is_pointed_out(caplog):
    job = {"epochs": 1000, "lr_scheduler": "NoamLR", "lr_scheduler_params": {"warmup_steps": 4000}}
    fit(net(), **TASK, **job, hooks=[at_step(1, lambda trainer: trainer.request_stop())])
    assert "advancing per epoch" in caplog.text
    assert "scheduler_after_epoch" in caplog.text


def test_a_plateau_schedule_gets_the_target_once_per_evaluation():
    values = iter([0.5, 0.6, 0.6, 0.7, 0.1, 0.1])
    plateau = {"lr_scheduler": "ReduceLROnPlateau", "lr_scheduler_params": {"patience": 0, "factor": 0.5}}
    target = {"target_loss": "score", "target_mode": "max", "eval_step": lambda batch, trainer: {"score": next(values)}}
    seen = rates(epochs=3, run_eval_steps=2, eval_dataset=data(4), scheduler_after_epoch=False, **plateau, **target)
    assert seen[::2] == [1, 1, 1, 0.5, 0.5, 0.25]


def test_a_custom_optimize_advances_the_schedule_when_it_steps():
    schedule = {"lr_scheduler": "ExponentialLR", "lr_scheduler_params": {"gamma": 0.5}, "scheduler_after_epoch": False}
    trainer = written_as("optimize", net(), train_dataset=data(16), grad_accum_steps=2, **schedule)
    trainer.fit()
    assert (trainer.learning_rates, trainer.state.updates_done, trainer.total_steps_done) == ([0.025], 2, 4)


@pytest.mark.parametrize("name", ["WarmupLinear", "CosineAnnealingLR", "OneCycleLR"])
def test_a_filled_in_length_follows_more_epochs(name):
    job = {**TASK, "lr_scheduler": name, "scheduler_after_epoch": False}
    job["lr_scheduler_params"] = {"max_lr": 0.1} if name == "OneCycleLR" else {}
    first, continued, whole = fit(net(), **job), Recorder(), Recorder()
    make(net(), **job, epochs=3, continue_path=first.output_path, hooks=[continued]).fit()
    fit(net(), **job, epochs=3, hooks=[whole])
    assert continued.rates[1:] == pytest.approx(whole.rates[5:])
