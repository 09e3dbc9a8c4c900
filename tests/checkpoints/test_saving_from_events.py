"""A checkpoint that a hook asks for continues exactly, whatever the event and the hook's place in it."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.kit import Crash, Noisy, at_step, chunks, crash, data, files, fit, make, net, outcome, same, send
from trainer import CheckpointError, Classifier
from trainer.hooks import BaseHook, EMAHook, LambdaHook
from trainer.hooks.base import EVENTS

JOB = {"task": Classifier(), "eval_dataset": data(7), "epochs": 3, "save_n_checkpoints": 99, "plot_step": 2}
ONCE = ["on_init_start", "on_init_end", "before_fit", "after_fit"]
# `after_save` comes when a thread has finished, so a hook that changes weights there has no run to equal.
REGULAR = [each for each in EVENTS if each not in (*ONCE, "after_save", "after_cancel", "after_error")]
PUT_OFF = ["on_init_start", "before_step", "after_loss", "after_backward", "before_update", "after_update"]
PUT_OFF += ["before_valid", "after_valid"]


class Shrinking(BaseHook):
    """Leaves a trace of each event in the weights, the generators and its state."""

    ord = 5

    def __init__(self, *events):
        self.count = 0
        for event in events:
            setattr(self, event, self.shrink)

    def shrink(self, trainer):
        self.count += 1
        if trainer.training:
            next(trainer.model.parameters()).data.mul_(1 - torch.rand(()) / 10)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("order", [0, 9], ids=["before the other hook", "after it"])
@pytest.mark.parametrize("event", [*ONCE, *REGULAR, "on_train_epoch_start", "on_train_epoch_end"])
def test_every_event(event, order):
    def job(*hooks, **more):
        events = {event, "before_epoch", "on_train_epoch_start"}
        return fit(net(0.2), **JOB, train_dataset=Noisy(), hooks=[Shrinking(*events), *hooks], **more)

    def ask(trainer):
        if not answers and (event in ONCE or trainer.state.epoch == 1):
            answers.append(trainer.save_checkpoint())

    def keep_folder(trainer):
        if not Path("copy").exists():
            shutil.copytree(trainer.output_path, "copy", ignore=shutil.ignore_patterns("*.partial"))
            saved.append(Path(trainer.last_checkpoint).name)

    answers, saved = [], []
    plain = {"save_checkpoints": False}  # so that the first checkpoint is the one that was asked for
    asking = job(LambdaHook(ord=order, **{event: ask}), LambdaHook(after_save=keep_folder), **plain)
    assert [each is None for each in answers] == [event in PUT_OFF]
    unbroken = outcome(job(**plain))
    assert outcome(asking) == unbroken
    assert outcome(job(continue_path=f"copy/{saved[0]}", **plain)) == unbroken


@pytest.mark.parametrize("event", ["on_init_end", "before_fit", "before_epoch", "on_train_epoch_start"])
def test_an_event_that_is_fired_again_saves_nothing_of_what_is_undone(event):
    def job(**more):
        hooks = [Shrinking(event), LambdaHook(ord=9, **{event: lambda t: answers.append(t.save_checkpoint())})]
        return make(net(0.2), **JOB, train_dataset=Noisy(), hooks=hooks, **more)

    answers = []
    unbroken, first = job(), job(max_updates=8)
    unbroken.fit()
    first.fit()
    before = {path: path.read_bytes() for path in first.output_path.glob("checkpoint_*")}
    answers.clear()
    continued = job(continue_path=first.output_path)
    continued.fit()
    assert answers[0] == first.last_checkpoint
    assert before == {path: path.read_bytes() for path in before}
    assert outcome(continued) == outcome(unbroken)


def test_a_save_after_a_signal_continues():
    job = {**JOB, "train_dataset": Noisy(), "save_on_interrupt": False}
    hooks = [at_step(8, send(2)), LambdaHook(after_cancel=lambda trainer: trainer.save_checkpoint())]
    first = make(net(0.2), **job, hooks=hooks)
    with pytest.raises(KeyboardInterrupt):
        first.fit()
    assert files(first) == [8]
    assert outcome(fit(net(0.2), **job, continue_path=first.output_path)) == outcome(fit(net(0.2), **job))


def test_a_save_after_an_error_within_an_event_is_refused():
    hooks = [at_step(8, crash), Shrinking("after_step"), LambdaHook(after_error=lambda t: t.save_checkpoint())]
    trainer = make(net(), **JOB, train_dataset=data(), hooks=hooks)
    with pytest.raises(Crash):
        trainer.fit()
    trainer.evaluate()
    assert files(trainer) == []


def test_a_save_from_an_evaluation_outside_the_run_holds_the_trained_weights():
    hook = LambdaHook(after_valid=lambda trainer: trainer.save_checkpoint())
    trainer = fit(net(), **JOB, train_dataset=data(), hooks=[EMAHook(0.5), hook])
    Path(trainer.last_checkpoint).unlink()
    trainer.evaluate()
    same(torch.load(trainer.last_checkpoint, weights_only=True)["model"], trainer.model.state_dict())


def by_epochs(trainer):
    for _ in range(3):
        trainer.train_epoch()
        trainer.end_epoch()


def by_steps(trainer):
    for step, batch in enumerate(chunks(data(), 4)):
        trainer.train_step(batch, 6, step, 0.0)


@pytest.mark.parametrize(
    ("loop", "when", "steps"),
    [
        (by_epochs, {"save_step": 6}, [6, 12, 18, 18]),
        (by_epochs, {"checkpoint_every": "1 epoch"}, [6, 12, 18]),
        (by_steps, {"save_step": 2}, [2, 4, 6]),
    ],
)
def test_a_loop_of_the_users_own_hears_of_each_checkpoint(loop, when, steps):
    heard = []
    hook = LambdaHook(after_save=lambda trainer: heard.append(Path(trainer.last_checkpoint).name))
    loop(make(net(), **JOB, train_dataset=data(), **when, hooks=[hook]))
    assert heard == [f"checkpoint_{step}.pth" for step in steps]


def test_the_third_failed_write_ends_a_loop_of_the_users_own():
    trainer = make(net(), **JOB, train_dataset=data(), save_step=1)
    for step in (1, 2, 3):
        (trainer.output_path / f"checkpoint_{step}.pth").mkdir()
    with pytest.raises(CheckpointError, match=r"Could not write .*checkpoint_3"):
        by_steps(trainer)
    assert trainer.total_steps_done == 3
