"""Data that would repeat or never end, stopping, and the script's own random numbers."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, get_worker_info

from tests.kit import OwnLoop, at_step, by_hand, chunks, data, files, fit, make, net, outcome, same
from trainer import Classifier, Trainer, TrainerArgs, TrainerConfig
from trainer.hooks import BaseHook, EarlyStoppingHook, LambdaHook

TASK = {"task": Classifier(), "train_dataset": data()}
pytestmark = pytest.mark.filterwarnings("ignore:.*worker processes")


class Lines:
    def __iter__(self):
        return iter(data())


class SharedLines:
    def __iter__(self):
        worker = get_worker_info()
        return itertools.islice(data(), worker.id, None, worker.num_workers)


def test_a_plain_iterable_is_read_once_under_workers(warnings_of):
    trainer = fit(net(), task=Classifier(), train_dataset=Lines(), num_loader_workers=2, num_eval_loader_workers=2)
    same(trainer.model, by_hand(net(), chunks(data(), 4)))
    assert len(trainer.predict(Lines())) == 22
    shared = fit(net(), task=Classifier(), train_dataset=SharedLines(), num_loader_workers=2)
    assert (shared.state.samples_seen, shared.train_loader.num_workers, warnings_of()) == (22, 2, [])


class Endless:
    def __init__(self, batched):
        self.batched = batched

    def __len__(self):
        return 3 if self.batched else 12

    def __iter__(self):
        indices = itertools.cycle(range(20))
        return (list(itertools.islice(indices, 4)) for _ in itertools.count()) if self.batched else indices


@pytest.mark.parametrize("batched", [False, True])
def test_an_endless_sampler_with_a_length_goes_on_from_epoch_to_epoch(batched):
    def job(**more):
        how = {"batch_sampler": Endless(True)} if batched else {"batch_size": 4, "sampler": Endless(False)}
        return fit(net(), task=Classifier(), train_loader=DataLoader(data(20), **how), epochs=99, **more)

    trainer = job(max_updates=10, continue_path=job(max_updates=4).output_path)
    same(trainer.model, by_hand(net(), chunks(data(20), 4), epochs=2))


class Budget(BaseHook):
    def ends_run(self, trainer):
        return trainer.state.updates_done >= 3


def test_ends_run_is_heard_after_any_update_and_for_good():
    job = {**TASK, "eval_dataset": data(), "epochs": 9, "hooks": [Budget()]}
    first = fit(net(), **job)
    assert (first.total_steps_done, first.history[0]["eval"]) == (3, first.evaluate())
    assert fit(net(), **job, continue_path=first.output_path).total_steps_done == 3


@pytest.mark.parametrize(
    ("limit", "steps"),
    [({"max_updates": 4}, [2, 4]), ({"max_updates": 3}, [2, 3]), ({"hooks": [EarlyStoppingHook(1, 9.0)]}, [2, 4])],
)
def test_the_last_step_is_evaluated_once(limit, steps):
    seen = []
    callbacks = {"after_valid": lambda trainer: seen.append(trainer.total_steps_done)}
    trainer = fit(net(), **TASK, eval_dataset=data(), run_eval_steps=2, callbacks=callbacks, **limit)
    assert (seen[:], trainer.history[0]["eval"]) == (steps, trainer.evaluate())


@pytest.mark.parametrize("step", [4, 6])
def test_in_an_own_loop_a_stop_saves_and_the_next_call_trains_on(step):
    trainer = make(net(), **TASK, epochs=9, hooks=[at_step(step, Trainer.request_stop)])
    trainer.train_epoch()
    trainer.end_epoch()
    assert (trainer.total_steps_done, files(trainer)) == (step, [step])
    trainer.train_epoch()
    assert trainer.total_steps_done == (6 if step == 4 else 12)


def draw():
    return nn.Linear(1, 1).weight.item(), np.random.rand(), random.random()


def seed_script(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@pytest.mark.parametrize("cls", [Trainer, OwnLoop])
def test_the_scripts_random_numbers_are_those_it_would_have_had_without_a_trainer(cls):
    seed_script(3)
    expected = [draw() for _ in range(4)]
    seed_script(3)
    drawn = []
    for _ in range(2):
        trainer = make(net(0.5), cls=cls, **TASK)
        drawn.append(draw())
        trainer.find_lr(num_updates=5)
        trainer.fit()
        drawn.append(draw())
    assert drawn == expected
    assert outcome(trainer) == outcome(fit(net(0.5), cls=cls, **TASK))


def test_a_seed_just_before_fit_seeds_the_run():
    trainer = make(net(0.5), **TASK, shuffle=False)
    torch.manual_seed(7)
    trainer.fit()
    torch.manual_seed(7)
    same(trainer.model, by_hand(net(0.5), chunks(data(), 4)))


@pytest.mark.parametrize(("seed", "draw"), [(np.random.seed, np.random.rand), (random.seed, random.random)])
def test_so_does_a_seed_for_numpy_or_python(seed, draw):
    drawn = []
    trainer = make(net(), **TASK, hooks=[LambdaHook(after_step=lambda _: drawn.append(draw()))])
    seed(12345)
    trainer.fit()
    seed(12345)
    assert drawn == [draw() for _ in range(6)]


@pytest.mark.parametrize(("name", "cls"), [("args", TrainerArgs), ("config", TrainerConfig)])
def test_the_settings_cannot_be_replaced_after_the_constructor(name, cls):
    trainer = make(net(), **TASK)
    setattr(trainer, name, getattr(trainer, name))
    with pytest.raises(AttributeError, match="Change its fields"):
        setattr(trainer, name, cls())
