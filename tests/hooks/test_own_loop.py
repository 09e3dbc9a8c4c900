"""`fit` is `train_epoch` and `end_epoch` in a loop, so a loop of the user's own gets the same."""

import random

import numpy as np
import pytest
import torch

from tests.kit import Noisy, at_step, files, make, net, outcome, same
from trainer import Classifier
from trainer.hooks import EarlyStoppingHook, LambdaHook
from trainer.hooks.base import CALLBACKS, EVENTS

ENDS = {
    "epochs": lambda: {},
    "within an epoch": lambda: {"max_updates": 8},
    "with an epoch": lambda: {"max_updates": 12},
    "evaluations": lambda: {"start_with_eval": True, "run_eval_steps": 4},
    "early stopping": lambda: {"epochs": 9, "lr": 1e-30, "hooks": [EarlyStoppingHook(1)]},
}


def job(hooks=(), **more):
    heard = []

    def listener(name):
        return lambda trainer: heard.append((name, trainer.total_steps_done, trainer.epochs_done, trainer.training))

    hook = LambdaHook(**{name: listener(name) for name in (*EVENTS, *CALLBACKS) if name != "after_save"})
    given = {"epochs": 3, "train_dataset": Noisy(), "eval_dataset": Noisy(7), "task": Classifier(), **more}
    return make(net(dropout=0.2), hooks=[hook, *hooks], **given), heard


def loop(trainer, epochs):
    for _ in range(epochs):
        trainer.train_epoch()
        trainer.end_epoch()


@pytest.mark.parametrize("end", ENDS)
def test_it_gets_the_events_files_and_weights_of_fit(end):
    fitted, expected = job(**ENDS[end]())
    fitted.fit()
    own, heard = job(**ENDS[end]())
    while not own.is_finished:
        loop(own, 1)
    assert heard == expected
    assert [name for name, *_ in heard].count("after_fit") == 1
    assert (outcome(own), files(own)) == (outcome(fitted), files(fitted))


@pytest.mark.parametrize("step", [3, 6])
def test_a_stop_closes_the_run_and_the_next_call_opens_it_again(step):
    fitted, expected = job([at_step(step, lambda trainer: trainer.request_stop())])
    fitted.fit()
    fitted.fit()
    own, heard = job([at_step(step, lambda trainer: trainer.request_stop())])
    loop(own, 1)
    assert files(own) == [step]
    while own.epochs_done < 3:
        loop(own, 1)
    assert heard == expected
    assert outcome(own) == outcome(fitted)


def seed_all(seed):
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(seed)


@pytest.mark.parametrize("stop", [3, 6, 9, 12])
@pytest.mark.parametrize("seeds", ["once", "each epoch", "from the second epoch on"])
def test_a_loop_that_seeds_continues_exactly(seeds, stop):
    def launch(name, **more):
        trainer, _ = job(run_name=name, auto_resume=True, **more)
        if seeds == "once":
            seed_all(7)
        for epoch in range(trainer.epochs_done, 3):
            if seeds == "each epoch" or (epoch and seeds != "once"):
                seed_all(100 + epoch)
            loop(trainer, 1)
        return trainer.model

    seed_all(1)
    unbroken = launch("unbroken")
    seed_all(1)
    launch("broken", max_updates=stop)
    seed_all(2)
    same(launch("broken"), unbroken)


@pytest.mark.parametrize("go_on", [lambda trainer: trainer.fit(), lambda trainer: loop(trainer, 2)])
def test_a_layer_that_is_frozen_between_two_calls_stays_in_eval_mode(go_on):
    trainer = make(net(norm=True), task=Classifier(), train_dataset=Noisy(), epochs=3)
    loop(trainer, 1)
    trainer.model[1].eval().requires_grad_(False)
    go_on(trainer)
    assert (trainer.total_steps_done, trainer.model[1].num_batches_tracked) == (18, 6)


def test_calls_after_a_limit_do_nothing():
    trainer, heard = job(max_updates=8)
    loop(trainer, 2)
    before = list(heard)
    loop(trainer, 2)
    assert heard == before
