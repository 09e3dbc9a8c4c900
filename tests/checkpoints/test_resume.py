"""A run that is stopped and continued is the same run."""

import collections
import contextlib
import functools
import json
import random
import shutil
import signal

import pytest
import torch
from torch import nn

from tests.checkpoints.jobs import DATA, Meddler
from tests.kit import (
    STILL,
    WAYS,
    Crash,
    Gan,
    Noisy,
    Recorder,
    Stepping,
    at_step,
    by_hand,
    chunks,
    crash,
    data,
    files,
    fit,
    make,
    net,
    outcome,
    same,
    send,
    written_as,
)
from trainer import CheckpointError, Classifier
from trainer.hooks import EarlyStoppingHook, EMAHook, LambdaHook

TASK = {"task": Classifier(), "train_dataset": data()}


# At `after_update` the run is stopped by `max_updates`, and at the others by a hook.
STOP_EVENTS = ["before_step", "after_backward", "after_update", "after_step", "after_valid", "after_epoch"]
Moment = collections.namedtuple("Moment", "event epoch step updates training")


def at_each_moment(action):
    def listener(event):
        def listen(trainer):
            state = trainer.state
            action(trainer, Moment(event, state.epoch, state.steps_done, state.updates_done, trainer.training))

        return listen

    return LambdaHook(**{event: listener(event) for event in STOP_EVENTS})


def interrupt(job, moment, action):
    """Launch the job, stop it at this moment of the unbroken run, and check that it was stopped there."""
    if moment.event == "after_update":
        trainer = job(max_updates=moment.updates)
        trainer.fit()
        assert trainer.total_steps_done == moment.step
        return
    fired = []

    def act(trainer, now):
        if now == moment and not fired:
            fired.append(now)
            ACTIONS[action][0](trainer)

    trainer = job([at_each_moment(act)])
    with pytest.raises(ACTIONS[action][1]) if ACTIONS[action][1] else contextlib.nullcontext():
        trainer.fit()
    assert fired == [moment]
    assert trainer.total_steps_done <= moment.step + trainer.grad_accum_steps


ACTIONS = {
    "crash": (crash, Crash),
    "signal": (send(signal.SIGINT), KeyboardInterrupt),
    "request": (lambda trainer: trainer.request_stop(), None),
}


@pytest.mark.filterwarnings("ignore:.*worker processes")
@pytest.mark.parametrize("seed", range(44))
def test_random_interruptions_change_nothing(seed):
    choose = random.Random(seed)
    way, source = choose.choice([*WAYS, "gan"]), list(DATA)[seed % len(DATA)]
    schedule = choose.choice(
        [
            {"lr_scheduler": "WarmupCosine", "lr_scheduler_params": {"warmup_steps": 2, "total_steps": 20}},
            {"lr_scheduler": "MultiStepLR", "lr_scheduler_params": {"milestones": [1, 5]}},
            {"lr_scheduler": "ReduceLROnPlateau", "lr_scheduler_params": {"patience": 0}},
        ]
    )
    settings = {
        "grad_accum_steps": choose.choice([1, 2, 4]),
        "mixed_precision": choose.random() < 0.3,
        "run_eval_steps": choose.choice([None, 4]),
        "scheduler_after_epoch": choose.random() < 0.5,
        "save_step": choose.choice([1, 3, 1000]),
        "plot_step": choose.choice([1, 4]),
        **{"epochs": 3, "optimizer": "adam", "lr": 0.05, "auto_resume": True, **schedule},
    }

    def job(name, hooks=(), **more):
        hooks = [Meddler(), EMAHook(0.8), EarlyStoppingHook(4), *hooks]
        given = {**DATA[source](), "eval_dataset": Noisy(7), "run_name": name, "hooks": hooks, **settings, **more}
        return make(Gan(), **given) if way == "gan" else written_as(way, net(dropout=0.2, norm=True), **given)

    moments = []
    unbroken = job("unbroken", [at_each_moment(lambda _, moment: moments.append(moment))])
    unbroken.fit()
    # A loop of the user's own goes on to its next epoch, whatever was asked for.
    actions = [name for name in ACTIONS if (name, way) != ("request", "own loop")]
    for epoch in range(3):
        in_epoch = [each for each in moments if each.epoch == epoch]
        event = choose.choice(sorted({each.event for each in in_epoch}))
        moment = choose.choice([each for each in in_epoch if each.event == event])
        interrupt(functools.partial(job, "broken"), moment, choose.choice(actions))
    continued = job("broken")
    continued.fit()
    if way == "own loop":  # with no epoch left, it makes no call that could fire `after_fit` again
        continued.state.fired = unbroken.state.fired
    assert outcome(continued) == outcome(unbroken)
    best = [torch.load(each.output_path / "best_model.pth", weights_only=True) for each in (continued, unbroken)]
    same(best[0]["model"], best[1]["model"])


@pytest.mark.parametrize("source", [name for name in DATA if name != "workers"])
def test_fit_can_be_called_again_after_an_interrupt(source):
    def job(*hooks):
        return make(net(dropout=0.2), task=Classifier(), **DATA[source](), epochs=2, hooks=[Meddler(), *hooks])

    unbroken = job()
    unbroken.fit()
    trainer = job(at_step(3, send(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit()
    torch.rand(5)
    trainer.fit()
    assert outcome(trainer) == outcome(unbroken)


def test_only_the_unseen_samples_are_loaded():
    first, second = Noisy(40), Noisy(40)
    stopped = fit(net(), task=Classifier(), train_dataset=first, max_updates=2)
    fit(net(), task=Classifier(), train_dataset=second, continue_path=stopped.output_path)
    assert (len(first.loaded), sorted(first.loaded + second.loaded)) == (8, list(range(40)))


def test_a_loading_error_saves_the_run_as_it_was_before_the_batch():
    class Flaky(Noisy):
        def __getitem__(self, index):
            return crash(None) if len(self.loaded) == 14 else super().__getitem__(index)

    broken = make(net(), task=Classifier(), train_dataset=Flaky())
    with pytest.raises(Crash):
        broken.fit()
    assert files(broken) == [3]
    continued = fit(net(), task=Classifier(), train_dataset=Noisy(), continue_path=broken.output_path)
    same(continued.model, fit(net(), task=Classifier(), train_dataset=Noisy()).model)


def test_schedules_and_the_epoch_go_on_for_every_optimizer():
    job = {"train_dataset": data(), "lr_scheduler": "ExponentialLR", "lr_scheduler_params": {"gamma": 0.5}}
    trainer = make(Gan(), **job, epochs=5, continue_path=fit(Gan(), **job, epochs=3).output_path)
    assert (trainer.state.epoch, trainer.learning_rates) == (3, [0.0125, 0.0125])


def test_another_batch_size_goes_on_with_the_same_global_batches():
    job, seen = {"task": Classifier(), "train_dataset": data(32)}, Recorder()
    first = fit(net(), **job, batch_size=1, grad_accum_steps=4, max_updates=3)
    second = fit(net(), **job, batch_size=4, continue_path=first.output_path)
    whole = fit(net(), **job, hooks=[seen])
    assert second.state.updates_done == 8
    same(second.model, whole.model, exact=False)


@pytest.mark.parametrize("own_optimizer", [False, True])
def test_a_changed_rate_and_length_are_applied_and_reported(own_optimizer, caplog):
    def job(lr, **more):
        model, seen = net(), Recorder()
        rate = {"optimizer": torch.optim.SGD(model.parameters(), lr=lr)} if own_optimizer else {"lr": lr}
        schedule = {"lr_scheduler": "ExponentialLR", "lr_scheduler_params": {"gamma": 0.5}}
        return fit(model, **TASK, **rate, **schedule, **more, hooks=[seen]), seen.rates

    first, _ = job(0.1, epochs=2)
    _, rates = job(0.01, epochs=4, continue_path=first.output_path)
    assert rates == pytest.approx([0.0025] * 6 + [0.00125] * 6)
    assert "epochs, from 2 to 4" in caplog.text
    assert "lr, from 0.1 to 0.01" in caplog.text


def test_a_change_that_cannot_be_applied_is_refused_and_harms_nothing():
    first = fit(net(), **TASK)
    with pytest.raises(CheckpointError, match=r"SGD.*Adam"):
        make(net(), **TASK, optimizer="adam", continue_path=first.output_path)
    with pytest.raises(CheckpointError, match="restore_path"):
        make(net(norm=True), **TASK, continue_path=first.output_path)
    assert make(net(), **TASK, continue_path=first.output_path).config.optimizer == "sgd"


def test_a_flag_wins_then_the_changed_script_then_the_file(monkeypatch):
    monkeypatch.setattr("sys.argv", ["x", "--grad_accum_steps", "2"])
    path = fit(net(), **TASK).output_path / "config.json"
    edits = {"print_step": 1, "plot_step": 1, "save_step": 1}
    path.write_text(json.dumps({**json.loads(path.read_text()), **edits}))
    monkeypatch.setattr("sys.argv", ["x", "--continue_path", f"{path.parent}/", "--coqpit.print_step", "3"])
    trainer = make(net(), **TASK, print_step=2, plot_step=2)
    assert [trainer.config[name] for name in edits] == [3, 2, 1]
    assert trainer.grad_accum_steps == 2
    path.write_text(json.dumps({**json.loads(path.read_text()), "epoch": 3}))
    with pytest.raises(ValueError, match="Did you mean 'epochs'"):
        make(net(), **TASK)


def test_auto_resume_takes_only_its_own_name_and_leaves_a_finished_run_alone():
    first = fit(net(), **TASK, run_name="a", auto_resume=True)
    other = fit(net(), **TASK, run_name="a-b", auto_resume=True)
    stamps = {path: path.stat().st_mtime_ns for path in first.output_path.glob("*.pth")}
    seen = Recorder()
    again = fit(net(), **TASK, run_name="a", auto_resume=True, hooks=[seen])
    assert again.output_path == first.output_path != other.output_path
    assert (seen.batches, again.history) == ([], first.history)
    assert stamps == {path: path.stat().st_mtime_ns for path in first.output_path.glob("*.pth")}


@pytest.mark.parametrize("run_eval_steps", [None, 4])
@pytest.mark.parametrize("asked", [{"epochs": 30}, {"patience": 4}])
def test_a_run_that_stopped_early_trains_on_only_if_asked(run_eval_steps, asked):
    def steps(patience=2, epochs=20):
        settings = {"eval_dataset": data(), "lr": STILL, "run_name": "a", "auto_resume": True, "epochs": epochs}
        hooks = [EarlyStoppingHook(patience)]
        return fit(net(), **TASK, **settings, run_eval_steps=run_eval_steps, hooks=hooks).total_steps_done

    assert steps() == steps() == (8 if run_eval_steps else 18)
    assert steps(**asked) == (16 if run_eval_steps else 30)


def test_a_moved_run_keeps_its_best_model_and_its_rows():
    first = fit(net(), **TASK, eval_dataset=data(), plot_step=2)
    shutil.move(first.output_path, "moved [é] run")
    second = fit(net(), **TASK, eval_dataset=data(), plot_step=2, epochs=2, lr=STILL, continue_path="moved [é] run/")
    second.restore_best()
    assert (second.best["step"], second.load_csv_logs()["step"]) == (6, [2, 4, 6, 8, 10, 12])


def test_going_on_from_an_earlier_file_sets_the_later_ones_aside():
    job = {**TASK, "epochs": 2, "save_step": 4, "plot_step": 1}
    first = fit(net(), **job)
    expected = outcome(first)
    second = fit(net(), **job, continue_path=first.output_path / "checkpoint_4.pth")
    assert outcome(second) == expected
    assert files(second, "superseded-*/checkpoint_*") == [8, 12]


def test_a_hook_that_changes_the_batch_size_gets_new_loaders_also_after_continuing():
    def job(**more):
        grow = LambdaHook(after_epoch=lambda trainer: setattr(trainer.config, "batch_size", 11))
        return fit(net(), **TASK, shuffle=False, epochs=2, hooks=[grow], **more)

    trainer = job(continue_path=job(max_updates=7).output_path)
    same(trainer.model, by_hand(net(), chunks(data(), 4) + chunks(data(), 11)))


def test_wrapper_names_stay_out_of_checkpoints():
    def wrapped():
        model = Stepping(torch.compile(net(), backend="eager"))
        model.module = nn.DataParallel(nn.Linear(1, 1))
        return model

    first = fit(torch.compile(wrapped(), backend="eager"), train_dataset=data(4))
    keys = list(torch.load(first.last_checkpoint, weights_only=True)["model"])
    assert keys == ["inner.0.weight", "inner.0.bias", "inner.3.weight", "inner.3.bias", "module.weight", "module.bias"]
    same(make(wrapped(), train_dataset=data(4), continue_path=first.output_path).model, first.model)


def test_a_tensor_that_is_optimized_outside_the_model_is_saved():
    def job(**more):
        model, scale = net(), torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.1)
        step = {"train_step": lambda batch, _: {"loss": nn.functional.cross_entropy(model(batch[0]) * scale, batch[1])}}
        return fit(model, **step, optimizer=optimizer, train_dataset=data(), **more), scale

    same(job(continue_path=job(max_updates=3)[0].output_path)[1], job()[1])


def test_a_pending_evaluation_gets_the_flags_of_its_epoch():
    def job(*hooks, **more):
        flag = LambdaHook(before_epoch=lambda trainer: setattr(trainer.model, "start", trainer.total_steps_done + 1.0))
        step = {"eval_step": lambda batch, trainer: {"loss": trainer.model.start}, "eval_dataset": data()}
        return make(net(), **TASK, **step, hooks=[flag, *hooks], run_name="a", auto_resume=True, **more)

    with pytest.raises(SystemExit):
        job(LambdaHook(before_valid=send())).fit()
    trainer = job()
    trainer.fit()
    assert trainer.history[0]["eval"]["loss"] == 1


def test_a_kill_before_the_best_model_was_copied():
    first = fit(net(), **TASK, epochs=2, save_all_best=True, save_checkpoints=False)
    shutil.copy(first.output_path / "best_model_6.pth", first.output_path / "best_model.pth")
    second = make(net(), **TASK, continue_path=first.output_path)
    second.restore_best()
    same(second.model, first.model)


@pytest.mark.filterwarnings("error:Detected call of")
def test_a_run_that_goes_on_at_the_end_of_its_first_epoch_steps_its_schedule_without_a_warning():
    job = {**TASK, "lr_scheduler": "ExponentialLR", "lr_scheduler_params": {"gamma": 0.5}}
    first = make(net(), **job, hooks=[at_step(6, send())])
    with pytest.raises(SystemExit):
        first.fit()
    assert fit(net(), **job, continue_path=first.output_path).learning_rates == [0.05]
