"""Batches that the model makes, against a loop written by hand. As a script, it does so on two processes."""

import time

import pytest
import torch
from torch.utils.data import DataLoader

from tests.kit import Crash, by_hand, chunks, data, files, fit, make, net, outcome, run, same, torchrun
from trainer import Classifier, Rollouts, SettingError

PROMPTS = data(20)


def greedy(prompts, trainer):
    return [prompts[0], (trainer.model(prompts[0]) * 1e3).long().remainder(3)[:, 0]]


def sampled(prompts, trainer):
    return {"input": prompts[0] + torch.randn(4), "labels": trainer.model(prompts[0]).softmax(1).multinomial(1)[:, 0]}


def job(generate, reuse, prompts=None, model=None, **more):
    loader = Rollouts(prompts or DataLoader(PROMPTS, 4), generate, reuse=reuse)
    return make(model or net(dtype=torch.float32), task=Classifier(), train_loader=loader, **more)


def expected(size, reuse, epochs):
    model = net()
    for prompts in chunks(PROMPTS, size) * epochs:
        by_hand(model, [greedy(prompts, type("Holder", (), {"model": model}))] * reuse)
    return model


@pytest.mark.parametrize("reuse", [1, 3])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_each_update_trains_on_what_the_latest_weights_make(reuse, accumulation):
    schedule = {"lr_scheduler": "WarmupConstant", "lr_scheduler_params": {"warmup_steps": 0}}
    (trainer := job(greedy, reuse, grad_accum_steps=accumulation, epochs=2, **schedule)).fit()
    same(trainer.model, expected(4 * accumulation, reuse, 2), exact=accumulation == 1)
    assert trainer.total_steps_done == 2 * 5 * reuse == 2 * trainer.steps_per_epoch


def continues_exactly(reuse, prompts=lambda: DataLoader(PROMPTS, 4, shuffle=True)):
    def trained(**more):
        settings = {"epochs": 2, "save_step": 1, "save_n_checkpoints": 0, "grad_accum_steps": 2}
        schedule = {"lr_scheduler": "WarmupLinear", "scheduler_after_epoch": False}
        (trainer := job(sampled, reuse, prompts(), net(0.2), **settings, **schedule, **more)).fit()
        return trainer

    unbroken = trained()
    for step in files(unbroken)[:-1]:
        continued = trained(continue_path=str(unbroken.output_path / f"checkpoint_{step}.pth"), branch=True)
        same(continued.model, unbroken.model)
        assert continued.history == unbroken.history
    assert unbroken.scheduler[0].total_steps == unbroken.state.updates_done


@pytest.mark.parametrize("reuse", [1, 2])
@pytest.mark.parametrize("prompts", [lambda: DataLoader(PROMPTS, 4, shuffle=True), lambda: chunks(PROMPTS, 4)])
def test_a_run_continues_exactly_at_any_update(reuse, prompts):
    continues_exactly(reuse, prompts)


def test_nothing_is_made_ahead_and_an_error_in_making_loses_no_update():
    def failing(prompts, trainer):
        made_at.append(trainer.state.updates_done)
        if len(made_at) == 3:
            raise Crash
        return sampled(prompts, trainer)

    made_at, trainer = [], job(failing, 2, save_step=1)
    with pytest.raises(Crash):
        trainer.fit()
    assert made_at == [0, 2, 4]
    continued, unbroken = job(sampled, 2, continue_path=trainer.output_path, save_step=1), job(sampled, 2, save_step=1)
    continued.fit()
    unbroken.fit()
    assert outcome(continued) == outcome(unbroken)


def test_they_are_made_in_eval_mode_under_the_runs_precision_and_in_a_time_of_their_own(caplog):
    def slow(prompts, trainer):
        seen.add((trainer.model.training, torch.is_grad_enabled(), trainer.model(prompts[0]).dtype))
        time.sleep(0.1)
        return prompts

    seen = set()
    job(slow, 1, precision="bf16").fit()
    assert seen == {(False, False, torch.bfloat16)}
    assert "generating " in caplog.text and "num_loader_workers" not in caplog.text


def test_a_range_test_and_an_evaluation_on_rollouts_change_nothing():
    trainer = job(sampled, 2, eval_loader=Rollouts(chunks(PROMPTS, 8), sampled))
    trainer.find_lr(num_updates=10)
    trainer.fit()
    same(
        trainer.model,
        fit(net(), task=Classifier(), train_loader=Rollouts(DataLoader(PROMPTS, 4), sampled, reuse=2)).model,
    )
    assert trainer.history[0]["eval"]["loss"] > 0


@pytest.mark.parametrize("arguments", [("text", greedy, 1), ([], lambda batch: batch, 1), ([], greedy, 0)])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(SettingError):
        Rollouts(*arguments[:2], reuse=arguments[2])


@pytest.mark.slow
@pytest.mark.preloaded
def test_on_two_processes():
    run([*torchrun(2), __file__])


if __name__ == "__main__":
    (spread := job(greedy, 2)).fit()  # five batches, so the second process has none in the last update
    same(spread.model, expected(8, 2, 1), exact=False)
    continues_exactly(2)
