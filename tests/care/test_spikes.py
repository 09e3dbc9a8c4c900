import math

import pytest
import torch
from torch.nn import functional as F

from tests.care.jobs import JOB, events, line, regression
from tests.kit import Optimizing, chunks, data, fit, make, net, outcome, same
from tests.probes.scripts import command
from trainer import DivergenceError, NonFiniteError
from trainer.hooks import LambdaHook
from trainer.optim.guard import SpikeWatch

POISONED = regression(400, [322])


def by_hand(skipped=None, clip=None):
    model = line()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (x, y) in enumerate(chunks(POISONED["train_dataset"], 4)):
        if step != skipped:
            F.mse_loss(model(x)[:, 0], y).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
    return model


@pytest.mark.parametrize("clip", [0.0, 1.0])
def test_a_spike_that_is_only_to_be_warned_of_is_named_and_the_maths_is_untouched(clip, warnings_of):
    trainer = fit(line(), **POISONED, lr=0.01, grad_clip=clip, on_spike="warn")
    same(trainer.model, by_hand(clip=clip))
    (event,), (warning,) = events(trainer), warnings_of()
    assert (event["step"], event["kind"], event["samples"]) == (80, "spike", [320, 321, 322, 323])
    assert all(words in warning for words in ("step 80", "320, 321, 322, 323", "trainer replay --run"))


def clipped_by_hand(job, clip=math.inf):
    model, norms = line(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in chunks(job["train_dataset"], 4):
        F.mse_loss(model(x)[:, 0], y).backward()
        norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()]).item()
        is_spike = len(norms) >= 64 and norm > 10 * max(norms)
        torch.nn.utils.clip_grad_norm_(model.parameters(), min(clip, max(norms) if is_spike else math.inf))
        norms += [] if is_spike else [norm]
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize("clip", [math.inf, 1.0])
def test_by_default_each_spike_is_clipped_to_the_largest_recent_norm(clip):
    job = regression(800, [322, 400, 500, 600, 700]) | {"lr": 0.01, "grad_clip": clip, "save_step": 90}
    trainer = fit(line(), **job)
    same(trainer.model, clipped_by_hand(job, clip), exact=False)
    assert [(each["step"], each["skipped"]) for each in events(trainer)] == [
        (n, False) for n in (80, 100, 125, 150, 175)
    ]
    expected = outcome(trainer)
    assert outcome(fit(line(), **job, continue_path=str(trainer.output_path / "checkpoint_90.pth"))) == expected


def test_the_limit_follows_a_lasting_rise_also_across_a_resume():
    job = regression(800, range(280, 800)) | {"lr": 1e-4, "save_step": 72}
    trainer = fit(line(), **job)
    steps, expected = [each["step"] for each in events(trainer)], outcome(trainer)
    assert 2 < len(steps) < 20 and max(steps) < 100
    assert outcome(fit(line(), **job, continue_path=str(trainer.output_path / "checkpoint_72.pth"))) == expected


@pytest.mark.parametrize("on_nonfinite", ["skip", "off"])
def test_a_skipped_spike_is_dropped_like_a_nan_also_after_a_resume(on_nonfinite):
    job = {**POISONED, "lr": 0.01, "on_spike": "skip", "on_nonfinite": on_nonfinite, "save_step": 70}
    trainer = fit(line(), **job)
    same(trainer.model, by_hand(skipped=80))
    expected = outcome(trainer)
    continued = fit(line(), **job, continue_path=str(trainer.output_path / "checkpoint_70.pth"))
    assert outcome(continued) == expected and len(events(continued)) == 1
    assert continued.history[0]["train"]["skipped_updates"] == 1 and continued.history[0]["train"]["loss"] < 10


def test_gradients_that_stay_huge_end_a_skipping_run_with_the_remedy():
    with pytest.raises(DivergenceError, match='on_spike="clip"'):
        fit(line(), **regression(400, range(280, 400)), lr=0.01, on_spike="skip")


def test_off_is_silent_and_a_thawed_layer_is_no_spike(warnings_of):
    assert events(fit(line(), **POISONED, lr=0.01, on_spike="off")) == []
    model = line()
    model.weight.requires_grad_(False)
    job = regression(400)
    job["train_dataset"].tensors[0].mul_(1e3)
    thaw = LambdaHook(before_epoch=lambda trainer: model.weight.requires_grad_(trainer.epochs_done > 0))
    assert events(fit(model, **job, lr=1e-8, epochs=2, hooks=[thaw])) == [] == warnings_of()


def test_only_the_last_thousand_norms_count():
    watch = SpikeWatch(1)
    for number in range(1001):
        assert watch.usual_limit(0, 50.0, 1) is None
        watch.add(0, 1.0 if number else 100.0)
    assert (watch.usual_limit(0, 10.0, 1), watch.usual_limit(0, 10.1, 1)) == (None, 1.0)


def with_nan():
    samples = data()
    samples.tensors[0][9] = torch.nan
    return {**JOB, "train_dataset": samples}


def test_a_skipped_update_is_recorded_at_its_start_reported_and_marked():
    trainer = fit(net(), **with_nan(), grad_accum_steps=2, plot_step=1)
    assert [(each["step"], each["kind"], each["samples"]) for each in events(trainer)] == [
        (2, "nonfinite", [*range(8, 16)])
    ]
    assert "nonfinite  Skipped the update at step 2 to step 3" in command("report", trainer.output_path)[1]
    command("plot", trainer.output_path, "-o", "curves.svg")
    with open("curves.svg") as picture:
        assert ">nonfinite<" in picture.read()


def test_so_is_one_that_raises_and_one_inside_optimize():
    trainer = make(net(), **with_nan(), on_nonfinite="raise")
    with pytest.raises(NonFiniteError):
        trainer.fit()
    manual = fit(Optimizing(net()), **{**with_nan(), "task": None}, grad_accum_steps=2)
    assert events(trainer)[0]["samples"] == events(manual)[0]["samples"] == [8, 9, 10, 11]


@pytest.mark.parametrize("on_oom", ["split", "skip"])
def test_so_is_one_that_ran_out_of_memory(on_oom, warnings_of):
    def run_out(trainer):
        if trainer.total_steps_done == 1 and len(trainer.batch[0]) == 4:
            raise torch.OutOfMemoryError("out of memory")

    (event,) = events(fit(net(), **JOB, on_oom=on_oom, hooks=[LambdaHook(after_loss=run_out)]))
    assert (event["step"], event["kind"], event["samples"], event["skipped"]) == (
        1,
        "oom",
        [4, 5, 6, 7],
        on_oom == "skip",
    )
    assert ["4, 5, 6, 7" in each and "--step 1" in each for each in warnings_of()] == [True]
