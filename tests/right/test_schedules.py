"""The unit and the length of a schedule, and of the run."""

import dataclasses

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

from tests.kit import Gan, Recorder, chunks, data, fit, make, net
from trainer import Classifier, SettingError, Trainer, TrainerArgs, TrainerConfig

TASK = {"task": Classifier(), "train_dataset": data(32), "epochs": 4}  # 32 updates


def of_transformers(optimizer):
    from transformers import get_cosine_schedule_with_warmup

    return get_cosine_schedule_with_warmup(optimizer, 2, 32)


def warm_up_and_decay(warm_up, length):
    def made(optimizer):
        parts = [
            schedulers.LinearLR(optimizer, 0.1, total_iters=warm_up),
            schedulers.CosineAnnealingLR(optimizer, length),
        ]
        return schedulers.SequentialLR(optimizer, parts, [warm_up])

    return made


SCHEDULES = {
    "one cycle": (lambda each: schedulers.OneCycleLR(each, 0.1, epochs=4, steps_per_epoch=8), "update"),
    "cyclic": (lambda each: schedulers.CyclicLR(each, 0.01, 0.1, 2), "update"),
    "transformers": (of_transformers, "update"),
    "cosine over updates": (lambda each: schedulers.CosineAnnealingLR(each, 32), "update"),
    "cosine, nearer to the updates": (lambda each: schedulers.CosineAnnealingLR(each, 12), "update"),
    "cosine, nearer to the epochs": (lambda each: schedulers.CosineAnnealingLR(each, 11), "epoch"),
    "linear decay": (lambda each: schedulers.LinearLR(each, 1.0, 0.0, 32), "update"),
    "polynomial": (lambda each: schedulers.PolynomialLR(each, 4), "epoch"),
    "sequence over updates": (warm_up_and_decay(4, 28), "update"),
    "sequence over epochs": (warm_up_and_decay(1, 3), "epoch"),
    "a warm-up is no length": (lambda each: schedulers.LinearLR(each, total_iters=32), "epoch"),
    "steps": (lambda each: schedulers.StepLR(each, 2), "epoch"),
    "a function": (lambda each: schedulers.LambdaLR(each, lambda epoch: 0.5**epoch), "epoch"),
}


def plain_rates(make_schedule, unit):
    optimizer, rates = torch.optim.SGD(net().parameters(), 0.1), []
    schedule = make_schedule(optimizer)
    for update in range(32):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if unit == "update" or update % 8 == 7:
            schedule.step()
    return rates


def rates(**settings):
    seen = Recorder()
    fit(net(), **TASK | settings, hooks=[seen])
    return seen.rates


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_kind_or_the_length_tells_the_unit_and_a_statement_wins(name):
    schedule, unit = SCHEDULES[name]
    assert rates(lr_scheduler=schedule) == plain_rates(schedule, unit)
    for after_epoch, stated in ((True, "epoch"), (False, "update")):
        assert rates(lr_scheduler=schedule, scheduler_after_epoch=after_epoch) == plain_rates(schedule, stated)


@pytest.mark.parametrize("name", ["cosine over updates", "cosine, nearer to the epochs"])
def test_a_continued_run_keeps_its_unit_whatever_its_new_length(name):
    schedule, unit = SCHEDULES[name]
    stopped = fit(net(), **TASK, lr_scheduler=schedule, max_updates=31)
    more = {"epochs": 40, "max_updates": 32} if unit == "update" else {"max_updates": 32}
    assert rates(lr_scheduler=schedule, continue_path=stopped.output_path, **more) == plain_rates(schedule, unit)[31:]


def unset(**settings):
    """A trainer whose `epochs` nobody has set."""
    names = {each.name for each in dataclasses.fields(TrainerConfig)} - {"lr_scheduler"}
    config = TrainerConfig(
        dashboard_logger="none", save_best_after=10**6, **{k: settings.pop(k) for k in names & set(settings)}
    )
    args = TrainerArgs(continue_path=settings.pop("continue_path", ""))
    return Trainer(args, config, model=net(), **{"task": Classifier(), "train_loader": chunks(data(4), 4), **settings})


@pytest.mark.parametrize("limit", [{"max_updates": 1002}, {"train_for": "1002 epochs"}])
def test_epochs_that_nobody_set_end_no_run_that_has_another_limit(limit):
    trainer = unset(**limit, lr_scheduler="WarmupLinear")
    trainer.fit()
    assert (trainer.state.updates_done, trainer.learning_rates) == (1002, [0.0])


@pytest.mark.parametrize(("first", "length"), [({"epochs": 1000}, 1000), ({}, 1500)])
def test_a_continued_run_knows_whether_its_epochs_were_set(first, length):
    trainer = unset(
        **first, max_updates=1500, lr_scheduler="WarmupLinear", callbacks={"after_update": Trainer.request_stop}
    )
    trainer.fit()
    job = {"task": Classifier(), "train_loader": chunks(data(4), 4), "lr_scheduler": "WarmupLinear"}
    continued = Trainer(TrainerArgs(continue_path=trainer.output_path), None, model=net(), **job)
    assert trainer.scheduler.total_steps == continued.scheduler.total_steps == length


def warm_up(optimizer):
    return schedulers.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 20))


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (lambda: unset(train_for="1 h", lr_scheduler="WarmupCosine"), "max_updates"),
        (lambda: unset(train_for="1 h", lr_scheduler="CosineAnnealingLR"), "max_updates"),
        (lambda: unset(train_for="1 h", lr_scheduler=SCHEDULES["linear decay"][0]), "scheduler_after_epoch"),
        (lambda: unset(max_updates=9, lr_scheduler=warm_up, train_loader=iter(chunks(data(), 1))), "after_epoch=False"),
        (lambda: make(net(), **TASK, lr_scheduler=warm_up), "after_epoch=False"),
        (lambda: make(net(), **TASK, lr_scheduler=lambda each: schedulers.LambdaLR(each, bool)), "after_epoch=False"),
        (lambda: make(net(), **TASK, lr_scheduler=lambda each: schedulers.OneCycleLR(each, 0.1, 4)), "total_steps"),
    ],
)
def test_a_schedule_that_cannot_fit_the_run_is_refused(job, words):
    with pytest.raises(SettingError, match=words):
        job().fit()


@pytest.mark.parametrize("job", [{"epochs": 1}, {"max_updates": 8}, {"train_loader": "a stream", "max_updates": 8}])
def test_a_schedule_that_the_run_sizes_counts_updates_if_there_may_be_only_one_epoch(job):
    job = job | ({"train_dataset": None, "train_loader": iter(chunks(data(), 1))} if "train_loader" in job else {})
    expected = plain_rates(lambda each: schedulers.CosineAnnealingLR(each, 8), "update")[:8]
    assert rates(lr_scheduler="CosineAnnealingLR", **job) == pytest.approx(expected)


class RareGenerator(Gan):
    def on_train_step_start(self, trainer):
        self.is_due = trainer.total_steps_done % 5 == 4

    def train_step(self, batch, criterion, optimizer_idx):
        return super().train_step(batch, criterion, optimizer_idx) if self.is_due or not optimizer_idx else (None, None)


@pytest.mark.filterwarnings("error:Detected call of")
@pytest.mark.parametrize("name", ["WarmupCosine", "CosineAnnealingLR"])
def test_it_ends_with_the_run_for_an_optimizer_that_steps_less_often(name):
    job = {"train_dataset": data(12), "epochs": 7, "lr_scheduler": name, "save_step": 8}
    trainer = fit(RareGenerator(), **job)
    continued = fit(RareGenerator(), **job, continue_path=str(trainer.output_path / "checkpoint_8.pth"))
    assert trainer.learning_rates == continued.learning_rates == pytest.approx([0, 0], abs=1e-12)


@pytest.mark.parametrize("flag", ["--config.max_updates=24", "--config.epochs=3"])
def test_a_short_trial_of_a_schedule_over_the_epochs_counts_epochs(flag, monkeypatch):
    monkeypatch.setattr("sys.argv", ["x", flag])
    seen = Recorder()
    fit(net(), **TASK | {"epochs": 20}, lr_scheduler=lambda each: schedulers.CosineAnnealingLR(each, 20), hooks=[seen])
    assert (len(seen.rates), len(set(seen.rates))) == (24, 3)
