"""A checkpoint has all that its own step had, and nothing of a later one."""

import json
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.kit import Crash, Recorder, at_step, crash, data, files, fit, make, net, outcome, same
from trainer import Classifier, Trainer
from trainer.cli import main as cli
from trainer.hooks import LambdaHook

TASK = {"task": Classifier(), "train_dataset": data()}


def flags(monkeypatch, *given):
    monkeypatch.setattr(sys, "argv", ["train.py", *given])


def sets_rate(step, event):
    return at_step(step, lambda trainer: setattr(trainer.config, "lr", 0.05), event)


@pytest.mark.parametrize("flag", [[], ["--config.lr=0.1"]])
@pytest.mark.parametrize("optimizer", ["sgd", lambda model: torch.optim.SGD(model.parameters(), 0.1)])
@pytest.mark.parametrize(("step", "event"), [(6, "before_epoch"), (6, "after_epoch"), (7, "after_step")])
def test_what_a_hook_sets_holds_from_its_own_step_whichever_checkpoint_goes_on(
    step, event, optimizer, flag, monkeypatch
):
    flags(monkeypatch, *flag)
    job = {**TASK, "epochs": 2, "save_step": 2, "save_n_checkpoints": 0, "optimizer": optimizer}
    seen = Recorder()
    unbroken = fit(net(), **job, hooks=[sets_rate(step, event), seen])
    expected = outcome(unbroken)
    assert seen.rates[:6] == [0.1] * 6 and seen.rates[8:] == [0.05] * 4
    for start in (10, 8, 6, 4):
        path = unbroken.output_path / f"checkpoint_{start}.pth"
        assert outcome(fit(net(), **job, continue_path=path, hooks=[sets_rate(step, event)])) == expected


@pytest.mark.parametrize("way", ["flag", "script", "file"])
def test_the_user_wins_over_what_a_hook_has_set(way, monkeypatch):
    folder = fit(net(), **TASK, hooks=[sets_rate(3, "after_step")]).output_path
    flags(monkeypatch, *["--config.lr=0.3"] * (way == "flag"))
    if way == "file":
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | {"lr": 0.3}))
    job = {**TASK, "continue_path": folder, "lr": 0.3 if way == "script" else 0.1}
    assert fit(net(), **job, epochs=2).learning_rates == [0.3]
    flags(monkeypatch)
    assert fit(net(), **job, epochs=3).learning_rates == [0.3]


def sends_rate(step):
    def send(trainer):
        cli(["send", str(trainer.output_path), "lr=3"])
        time.sleep(0.01)

    return at_step(step, send, "after_step")


@pytest.mark.parametrize("start", [2, 4])
@pytest.mark.parametrize("rate", [0.1, 0.05])
def test_a_flag_beats_a_sent_rate_also_in_later_launches(start, rate, monkeypatch):
    folder = fit(net(), **TASK, save_step=2, hooks=[sends_rate(3)]).output_path
    seen = Recorder()
    flags(monkeypatch, f"--config.lr={rate}")
    stop = at_step(start + 1, Trainer.request_stop, "after_step")
    fit(net(), **TASK, continue_path=folder / f"checkpoint_{start}.pth", hooks=[seen, stop])
    flags(monkeypatch)
    fit(net(), **TASK, continue_path=folder, hooks=[seen])
    assert seen.rates == pytest.approx([rate] * (6 - start))


def test_the_flag_that_a_run_has_had_all_along_leaves_a_sent_rate_at_its_step(monkeypatch):
    flags(monkeypatch, "--config.lr=0.2")
    folder = fit(net(), **TASK, save_step=2, hooks=[sends_rate(3)]).output_path
    seen = Recorder()
    fit(net(), **TASK, continue_path=folder / "checkpoint_2.pth", hooks=[seen])
    assert seen.rates == pytest.approx([0.2, 3, 3, 3])


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("step", "event"), [(0, "before_fit"), (6, "before_epoch"), (6, "after_epoch"), (8, "after_step")]
)
def test_a_group_that_is_added_in_mid_run_continues_and_goes_back(step, event, named):
    def job(**more):
        model = net()
        model[0].requires_grad_(False)
        own = lambda layer: list(layer.named_parameters() if named else layer.parameters())  # noqa: E731
        optimizer = torch.optim.Adam(own(model[-1]), 0.01)

        def thaw(trainer):
            if event == "before_fit" or trainer.total_steps_done == step:
                optimizer.add_param_group({"params": own(model[0].requires_grad_()), "lr": 0.001})

        hooks = [LambdaHook(**{event: thaw})]
        return fit(model, **TASK, optimizer=optimizer, epochs=3, save_step=5, save_n_checkpoints=0, hooks=hooks, **more)

    unbroken = job()
    expected = outcome(unbroken)
    assert len(unbroken.optimizer.param_groups) == 2 and not torch.equal(unbroken.model[0].bias, net()[0].bias)
    for start in (15, 10, 5):
        unbroken.load_checkpoint(f"checkpoint_{start}.pth")
        unbroken.fit()
        assert outcome(unbroken) == expected
        assert outcome(job(continue_path=unbroken.output_path / f"checkpoint_{start}.pth")) == expected


@pytest.mark.parametrize("event", ["before_epoch", "after_epoch", "after_step"])
def test_what_its_parameters_have_summed_up_before_is_not_applied(event):
    def train(is_frozen):
        model = net()
        model[0].requires_grad_(not is_frozen)
        add = at_step(
            6, lambda t: t.optimizer.add_param_group({"params": model[0].requires_grad_().parameters()}), event
        )
        return fit(model, **TASK, optimizer=torch.optim.SGD(model[-1].parameters(), 0.1), epochs=2, hooks=[add]).model

    same(train(is_frozen=False), train(is_frozen=True))


class Holding(nn.Module):
    """Nothing of its critic and its average is in its `state_dict`."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.held = {"critics": [nn.utils.spectral_norm(nn.Linear(3, 3))], "parent": (self,)}
        self.inner, self.average = net(), [net().requires_grad_(False)]

    def forward(self, x):
        self.average[0][0].bias.lerp_(self.inner[0].bias.detach(), 0.1 * self.training)
        return self.held["critics"][0](self.inner(x)) + self.average[0](x)


@pytest.mark.parametrize("save_frozen", [True, False])
def test_modules_in_plain_containers_continue(save_frozen):
    def job(**more):
        model = Holding()
        optimizer = torch.optim.SGD([*model.parameters(), *model.held["critics"][0].parameters()], 0.1)
        return fit(model, **TASK, optimizer=optimizer, save_frozen=save_frozen, **more)

    continued, unbroken = job(continue_path=job(max_updates=3).output_path), job()
    assert outcome(continued) == outcome(unbroken)
    same(continued.model.average[0], unbroken.model.average[0])


def test_after_an_error_in_the_last_after_epoch_the_last_checkpoint_is_an_unbroken_runs():
    job = {**TASK, "run_name": "job", "auto_resume": True}
    with pytest.raises(Crash):
        fit(net(), **job, hooks=[LambdaHook(after_epoch=crash)])
    continued, unbroken = (torch.load(each.last_checkpoint) for each in (fit(net(), **job), fit(net(), **TASK)))
    assert (continued["epoch"], continued["state"]) == (1, unbroken["state"])


@pytest.mark.parametrize("is_continued", [False, True])
def test_a_file_from_before_a_thaw_still_loads_without_save_frozen(is_continued):
    def job(**more):
        model = net()
        model[0].requires_grad_(False)
        thaw = at_step(3, lambda trainer: trainer.model.requires_grad_(), "before_step")
        return fit(model, **TASK, save_step=2, save_frozen=False, hooks=[thaw], **more)

    trainer = job(continue_path=job(max_updates=5).output_path) if is_continued else job()
    expected = outcome(trainer)
    assert "0.weight" not in torch.load(trainer.output_path / "checkpoint_2.pth")["model"]
    trainer.load_checkpoint("checkpoint_2.pth")
    same(trainer.model[0], net()[0])
    trainer.fit()
    assert outcome(trainer) == expected


BEST = {**TASK, "eval_dataset": data(), "metrics": ["accuracy"], "epochs": 3, "save_step": 8}


def test_the_best_model_of_an_earlier_target_stays():
    first = fit(net(), **BEST)
    kept = (first.output_path / first.best["file"]).read_bytes()
    for epochs in (5, 7):
        last = fit(net(), **BEST | {"epochs": epochs}, target_loss="accuracy", continue_path=first.output_path)
    assert files(last, "best_model_*") == [first.best["step"], last.best["step"]]
    assert (first.output_path / first.best["file"]).read_bytes() == kept


def test_going_back_keeps_the_best_model_that_has_replaced_the_one_up_to_there(warnings_of):
    first = fit(net(), **BEST)
    second = fit(net(), **BEST, lr=99.0, continue_path=first.output_path / "checkpoint_8.pth")
    assert second.best == first.best | {"file": "best_model.pth"}
    second.restore_best()
    same(second.model, first.model)
    assert len(list(Path(first.output_path).glob("superseded-*/best_model_18.pth"))) == 1


def test_with_each_best_model_kept_it_is_the_one_up_to_there():
    first = fit(net(), **BEST, save_all_best=True)
    second = make(net(), **BEST, save_all_best=True, lr=99.0, continue_path=first.output_path / "checkpoint_8.pth")
    second.fit()
    assert second.best["step"] == torch.load(first.output_path / "best_model.pth")["step"] == 6
