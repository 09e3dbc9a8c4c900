"""Further state, optimizers that take turns, and timm's optimizers and schedules."""

import copy
import math

import pytest
import torch
from torch.nn import functional as F

from tests import stand_ins
from tests.kit import Crash, Gan, Optimizing, by_hand, chunks, data, fit, loss_of, make, net, run, same, torchrun
from tests.research import jobs
from trainer import Classifier, SettingError
from trainer.hooks import EMAHook

JOB = {"task": Classifier(), "train_dataset": data(24), "shuffle": False}


def test_a_run_with_all_of_it_continues_exactly(warnings_of):
    jobs.continues_exactly()
    assert warnings_of() == []


@pytest.mark.slow
@pytest.mark.preloaded
def test_so_it_does_on_two_processes():
    run([*torchrun(2), jobs.__file__])


# stateful


@pytest.mark.parametrize("given", [[net()], {"teacher": 3}, {"part": "itself"}])
def test_what_cannot_be_kept_is_refused(given):
    model = net()
    with pytest.raises(SettingError, match="stateful"):
        make(model, **JOB, stateful={"part": model[0]} if "part" in given else given)


def test_a_teacher_keeps_its_mode_and_no_trace_of_a_skipped_update():
    def step(batch, trainer):
        return {"loss": loss_of(trainer.model, batch) + teacher(batch[0]).mean()}

    batches, teacher, expected = chunks(data(12), 4), net(norm=True), net(norm=True)
    batches[1][0][0, 0] = math.nan
    trainer = make(net(), train_step=step, train_loader=batches, stateful={"teacher": teacher})
    trainer.fit()
    for batch in batches[::2]:
        expected(batch[0])
    same(teacher, expected)
    assert teacher.training


# optimizer_every


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_generator_steps_in_the_last_of_each_few_updates(accumulation):
    trainer = jobs.gan(grad_accum_steps=accumulation)
    same(trainer.model, jobs.gan_by_hand([1, 3], 4, accumulation), exact=accumulation == 1)
    assert trainer.history[0]["train"]["skipped_updates"] == 0
    same(
        jobs.gan(
            grad_accum_steps=accumulation,
            continue_path=jobs.gan(grad_accum_steps=accumulation, max_updates=2).output_path,
        ).model,
        trainer.model,
    )


@pytest.mark.parametrize("every", [[1, 2], [3, 1]])
def test_so_does_one_of_two_optimizers_on_a_task(every):
    same(jobs.two_on_one_task(optimizer_every=every), jobs.two_by_hand(every, 4))


def test_a_named_schedule_ends_with_the_run_and_one_of_the_users_counts_its_optimizers_steps(warnings_of):
    named = jobs.gan(lr_scheduler="WarmupLinear")
    own = jobs.gan(lr_scheduler=lambda each: torch.optim.lr_scheduler.StepLR(each, 1, 0.5), scheduler_after_epoch=False)
    assert (named.learning_rates, own.learning_rates) == ([0, 0], [0.1 / 2**12, 0.1 / 2**4])
    assert warnings_of() == []


def test_it_may_be_a_flag(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--config.optimizer_every", "1", "2"])
    same(jobs.gan().model, jobs.gan_by_hand([1, 2], 4, 1))


@pytest.mark.parametrize(
    ("build", "every"),
    [(Gan, [1]), (Gan, [2, 5]), (Gan, [0, 1]), (Gan, [1, 2.5]), (Gan, []), (lambda: Optimizing(net()), [1])],
)
def test_one_that_does_not_fit_is_refused(build, every):
    with pytest.raises(SettingError, match="optimizer_every"):
        make(build(), train_dataset=data(), optimizer_every=every)


# timm


def with_layer_decay(model, is_scaled=False):
    groups = stand_ins.layer_groups(model, 0.5)
    return torch.optim.SGD([each | {"lr": 0.1 * each["lr_scale"]} if is_scaled else each for each in groups], lr=0.1)


@pytest.mark.parametrize("t_in_epochs", [True, False])
def test_its_schedule_is_told_its_position_in_its_own_unit(t_in_epochs):
    def parts():
        optimizer = with_layer_decay(model := net())
        return model, optimizer, stand_ins.CosineLRScheduler(optimizer, 3 if t_in_epochs else 18, 1, 0.0, t_in_epochs)

    (model, optimizer, schedule), (expected, its_optimizer, its_schedule) = parts(), parts()
    fit(model, **JOB, optimizer=optimizer, lr_scheduler=schedule, epochs=3)
    for epoch in range(3):
        for number, batch in enumerate(chunks(data(24), 4), 6 * epoch + 1):
            by_hand(expected, [batch], optimizer=its_optimizer)
            its_schedule.step_update(number)
        its_schedule.step(epoch + 1)
    same(model, expected)


def test_its_plateau_schedule_keeps_its_patience_over_a_resume():
    def trained(**more):
        schedule = lambda optimizer: stand_ins.PlateauLRScheduler(optimizer, 2)  # noqa: E731
        return fit(net(), **JOB, eval_dataset=data(), lr_scheduler=schedule, **more)

    continued = trained(continue_path=trained(epochs=3).output_path, epochs=5)
    same(continued.model, trained(epochs=5).model)
    assert continued.learning_rates == pytest.approx([0.01])


@pytest.mark.parametrize("schedule", [{}, {"lr_scheduler": "WarmupLinear"}, {"lr_scheduler": "CosineAnnealingLR"}])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_layer_decay_holds_once_under_any_other_schedule(schedule, is_scaled, caplog):
    model, expected = net(), net()
    trainer = fit(model, **JOB, optimizer=with_layer_decay(model, is_scaled), plot_step=1, **schedule)
    groups = [{"params": expected[0].parameters(), "lr": 0.05}, {"params": expected[-1].parameters()}]
    fit(expected, **JOB, optimizer=torch.optim.SGD(groups, lr=0.1), **schedule)
    same(model, expected, exact=False)
    assert [trainer.load_csv_logs()[f"train/lr_group_{place}"][0] for place in (0, 1)] == [0.05, 0.1]
    assert ("lr_scale" in caplog.text) != is_scaled


def test_a_rate_that_a_hook_changes_reaches_its_schedule():
    trainer = make(net(), **JOB, lr_scheduler=lambda optimizer: stand_ins.CosineLRScheduler(optimizer, 4), epochs=2)
    trainer.train_epoch()
    trainer.config.lr = 0.2
    trainer.fit()
    assert trainer.learning_rates == pytest.approx([0.1])


# Averages


def test_only_a_part_is_averaged_and_the_model_holds_the_average_in_a_block():
    model = net()
    trainer = fit(model, **JOB, hooks=[EMAHook(0.5, module=model[0])])
    raw, whole = copy.deepcopy(model), fit(net(), **JOB, hooks=[EMAHook(0.5)]).get_hook(EMAHook).averaged_weights()
    with trainer.averaged_weights():
        same([model[0].weight, model[-1].weight], [whole["0.weight"], raw[-1].weight])
        assert trainer.evaluate(data())["loss"] == pytest.approx(loss_of(model, data().tensors).item())
        assert trainer.save_checkpoint() is None
    same(model, raw)


def test_a_module_outside_the_model_is_refused():
    with pytest.raises(SettingError, match="part of the model"):
        make(net(), **JOB, hooks=[EMAHook(module=net())])


# Errors


@pytest.mark.parametrize(
    ("training", "words"), [(True, r"at step 3, on the samples 12, 13, 14, 15\."), (False, "step 1 of an evaluation")]
)
def test_an_error_in_a_step_says_where(training, words):
    def step(batch, trainer):
        if trainer.training == training and torch.equal(batch[0][0], data(24)[12][0]):
            raise Crash
        return {"loss": loss_of(trainer.model, batch)}

    with pytest.raises(Crash, match=words):
        fit(
            net(),
            **JOB | {"task": None},
            train_step=step,
            eval_dataset=data(24),
            eval_batch_size=12,
            grad_accum_steps=2,
        )


# State that a step uses


@pytest.mark.parametrize("has_bf16", [False, True])
@pytest.mark.parametrize("order", [("teacher", "student"), ("student", "teacher")])
def test_a_step_may_take_its_targets_from_the_averaged_weights(order, has_bf16):
    def loss(outputs, labels):
        return F.cross_entropy(outputs["student"], labels) + F.mse_loss(outputs["student"], outputs["teacher"])

    def step(batch, trainer):
        def teach(x):
            with torch.no_grad(), trainer.averaged_weights():
                return trainer.model(x)

        calls = {"teacher": teach, "student": trainer.model}
        return {"loss": loss({name: calls[name](batch[0]) for name in order}, batch[1])}

    precision = {"mixed_precision": has_bf16, "precision": "bf16"}
    trainer = fit(net(), train_step=step, train_loader=chunks(data(24), 4), hooks=[EMAHook(0.5)], **precision)
    student, teacher = net(), net().requires_grad_(False)
    for x, y in chunks(data(24), 4):
        with torch.autocast("cpu", enabled=has_bf16):
            value = loss({"student": student(x), "teacher": teacher(x)}, y)
        value.backward()
        torch.optim.SGD(student.parameters(), lr=0.1).step()
        student.zero_grad()
        for average, weight in zip(teacher.parameters(), student.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.5)
    same(trainer.model, student)


class Memory(list):
    def state_dict(self):
        return {"samples": list(self)}

    def load_state_dict(self, state):
        self[:] = state["samples"]

    def loss(self, model, x, y):
        value = F.cross_entropy(model(x), y)
        if self:
            old_x, old_y = map(torch.stack, zip(*self[-6:], strict=True))
            value = value + F.cross_entropy(model(old_x), old_y)
        self.extend(zip(x, y, strict=True))
        return value


def test_a_replay_buffer_gets_each_batch_once_under_accumulation():
    memory, own, plain = Memory(), Memory(), net()
    job = {"train_step": lambda batch, t: {"loss": memory.loss(t.model, *batch)}, "train_loader": chunks(data(24), 4)}
    trainer = fit(net(), **job, stateful={"memory": memory}, grad_accum_steps=2)
    for number, batch in enumerate(chunks(data(24), 4)):
        (own.loss(plain, *batch) / 2).backward()
        if number % 2:
            torch.optim.SGD(plain.parameters(), lr=0.1).step()
            plain.zero_grad()
    assert len(memory) == 24
    torch.testing.assert_close(trainer.model.state_dict(), plain.state_dict())


def test_a_schedule_that_spans_its_optimizers_steps_counts_those():
    def cosine(optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)

    job = {"train_dataset": data(24), "epochs": 2, "lr_scheduler": cosine, "optimizer_every": [1, 3]}
    assert fit(Gan(), **job).scheduler[1].last_epoch == 4
