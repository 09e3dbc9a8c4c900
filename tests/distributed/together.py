"""Run by torchrun on two processes: what happens when they do not stay together."""

import datetime
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import Subset

from tests.care.waiting import WaitingForSave
from tests.distributed.checks import COUNT, RANK, TASK, everyones, warnings_heard
from tests.distributed.harness import main
from tests.kit import Noisy, at_step, data, files, fit, make, net, outcome
from trainer import DataError
from trainer.core import torch_internals
from trainer.hooks import LambdaHook

CALLS = {
    "evaluate": lambda trainer: trainer.evaluate(data()),
    "predict": lambda trainer: trainer.predict(data()),
    "save_checkpoint": lambda trainer: trainer.save_checkpoint(),
    "load_checkpoint": lambda trainer: trainer.load_checkpoint(trainer.last_checkpoint),
    "restore_best": lambda trainer: trainer.restore_best(),
    "find_lr": lambda trainer: trainer.find_lr(),
    "fit": lambda trainer: trainer.fit(),
    "train_epoch": lambda trainer: trainer.train_epoch(),
}


def call_alone(name, trainer, rank=0):
    if rank == RANK:
        with pytest.raises(RuntimeError, match=f"Every process must call {name}, and process {1 - rank} has"):
            CALLS[name](trainer)


def check_a_call_that_the_other_goes_past():
    trainer = fit(net(), **TASK, train_dataset=data())
    for place, name in enumerate(CALLS):
        call_alone(name, trainer, rank=place % 2)
        dist.barrier()
    assert len(set(everyones(trainer.evaluate(data())["loss"]))) == 1


def check_two_different_calls():
    trainer = make(net(), **TASK, train_dataset=data())
    call_alone(["evaluate", "fit"][RANK], trainer, RANK)
    dist.barrier()


def check_a_lone_call_from_a_hook():
    unbroken = outcome(fit(net(), **TASK, train_dataset=data()))
    for event in ("after_loss", "after_update"):
        hook = at_step(1, lambda trainer: call_alone("evaluate", trainer), event)
        assert outcome(fit(net(), **TASK, train_dataset=data(), hooks=[hook])) == unbroken


def check_a_late_process_is_waited_for():
    trainer = make(net(), **TASK, train_dataset=data())
    time.sleep(1.5 * RANK)
    trainer.evaluate(data())


def add_noise(trainer):
    trainer.model[3].weight.grad += torch.randn(3, 8)


def check_replicas_that_drift_once_are_repaired():
    hooks = [at_step(1, add_noise, "before_update")]
    with warnings_heard() as heard:
        trainer = fit(net(), **TASK, train_dataset=data(), epochs=3, optimizer="adam", hooks=hooks)
    assert ["different values of" in each for each in heard] == [True]
    first, second = everyones(outcome(trainer))
    assert (first["model"], first["optimizer"]) == (second["model"], second["optimizer"])


def check_replicas_that_drift_again_stop_the_run():
    for epochs, settings, last in ((9, {"save_step": 1}, 3), (2, {"lr": 1e-3, "save_best_after": 99}, 6)):
        hooks = [LambdaHook(before_update=add_noise)]
        trainer = make(
            net(), **TASK, train_dataset=data(), epochs=epochs, hooks=hooks, checkpoint_every="1 epochs", **settings
        )
        with pytest.raises(RuntimeError, match="made the same at step"):
            trainer.fit()
        assert files(trainer)[-1] == trainer.total_steps_done == last


def check_a_stall_on_one_process_saves_all():
    job = {**TASK, "batch_size": 2}
    stalled = fit(net(0.2), **job, train_dataset=WaitingForSave(22, at=14), stall_minutes=1.5 / 60, run_name="stalled")
    unbroken = outcome(fit(net(0.2), **job, train_dataset=Noisy(22)))
    assert outcome(stalled) == unbroken and files(stalled) == [3, 6]
    path = stalled.output_path / "checkpoint_3.pth"
    assert outcome(fit(net(0.2), **job, train_dataset=Noisy(22), continue_path=path)) == unbroken
    assert not list(Path(stalled.output_path).glob(".process_*.pth"))


def check_data_that_has_changed_on_one_process_is_refused_on_all():
    def job(seed, updates):
        share = Subset(data(32, seed), range(RANK, 32, COUNT))
        return fit(net(), **TASK, train_dataset=share, max_updates=updates, run_name="shares", auto_resume=True)

    job(1, 1)
    job(1, 2)
    with pytest.raises(DataError):
        job(1 + RANK, 3)


def check_groups_wait_longer_than_a_stall():
    short, long = (dist.new_group(timeout=datetime.timedelta(seconds=each)) for each in (2, 10**6))
    fit(net(), **TASK, train_dataset=data(), stall_minutes=0.1)
    assert torch_internals.timeout_of(short) >= dist.constants.default_pg_timeout
    time.sleep(3 * RANK)
    dist.all_reduce(torch.ones(1), group=short)
    fit(net(), **TASK, train_dataset=data(), stall_minutes=120)
    assert torch_internals.timeout_of(None) > datetime.timedelta(minutes=120)
    assert torch_internals.timeout_of(long).total_seconds() == 10**6


if __name__ == "__main__":
    main(globals())
