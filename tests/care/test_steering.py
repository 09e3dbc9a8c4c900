"""`trainer status` and `trainer send`."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.care.jobs import JOB, events, once
from tests.kit import (
    Crash,
    Gan,
    OwnLoop,
    Recorder,
    at_step,
    by_hand,
    chunks,
    crash,
    data,
    files,
    fit,
    make,
    net,
    run,
    same,
    script,
    until,
)
from tests.probes.scripts import answer, command
from trainer import Trainer
from trainer.hooks import EarlyStoppingHook, LambdaHook


def sending(step, what):
    def send(trainer):
        assert command("send", trainer.output_path, what)[0] == 0
        time.sleep(0.005)

    return once(step, send)


def test_each_command_is_carried_out_at_the_next_boundary(warnings_of):
    steps = []
    hooks = [sending(1, "save"), sending(2, "evaluate"), sending(4, "stop")]
    hooks.append(LambdaHook(after_valid=lambda trainer: steps.append(trainer.total_steps_done)))
    trainer = fit(net(), **JOB, eval_dataset=data(4), hooks=hooks)
    assert (files(trainer), steps, trainer.total_steps_done) == ([1, 4], [2], 4)
    assert [(each["step"], each["command"]) for each in events(trainer)] == [(1, "save"), (2, "evaluate"), (4, "stop")]
    assert fit(net(), **JOB, continue_path=str(trainer.output_path)).total_steps_done == 6 and warnings_of() == []


def test_a_changed_rate_is_applied_at_the_same_step_when_that_stretch_is_run_again():
    batches = chunks(data(), 4)
    expected = by_hand(net(), batches[:3])
    by_hand(expected, batches[3:], optimizer=torch.optim.SGD(expected.parameters(), lr=0.03))
    trainer = fit(net(), **JOB, save_step=1, save_n_checkpoints=0, hooks=[sending(3, "lr=3e-2")])
    same(trainer.model, expected)
    for step in (4, 3, 2):
        same(fit(net(), **JOB, continue_path=str(trainer.output_path / f"checkpoint_{step}.pth")).model, expected)
    assert len(events(trainer)) == 1
    start = {"continue_path": str(trainer.output_path / "checkpoint_2.pth"), "branch": True}
    assert fit(net(), **JOB, **start).learning_rates == [0.1]
    assert make(net(), **JOB, continue_path=str(trainer.output_path), lr=0.5).learning_rates == [0.5]


@pytest.mark.parametrize("schedule", ["WarmupCosine", "CosineAnnealingLR", "NoamLR"])
def test_a_schedule_keeps_its_shape(schedule):
    sent, usual, job = Recorder(), Recorder(), {**JOB, "lr_scheduler": schedule, "scheduler_after_epoch": False}
    fit(net(), **job, hooks=[sent, sending(2, "lr=0.05")])
    fit(net(), **job, hooks=[usual])
    assert sent.rates == pytest.approx([*usual.rates[:2], *(each / 2 for each in usual.rates[2:])])


def test_a_schedules_floor_is_scaled_too():
    job = {**JOB, "lr_scheduler": "CosineAnnealingLR", "lr_scheduler_params": {"eta_min": 0.05}}
    trainer = fit(net(), **job, scheduler_after_epoch=False, hooks=[sending(2, "lr=0.01")])
    assert trainer.learning_rates == pytest.approx([0.005])


def test_a_rate_that_the_script_sets_back_is_warned_of(warnings_of):
    own_schedule = LambdaHook(before_update=lambda trainer: trainer.optimizer[0].param_groups[0].update(lr=0.1))
    fit(net(), **JOB, hooks=[own_schedule, sending(2, "lr=0.01")])
    assert ["set it back to 0.1" in each for each in warnings_of()] == [True]


@pytest.mark.parametrize("what", ["lr=0", "lr=nan", "lr=fast", "lr", "halt", "stop=1"])
def test_a_malformed_command_is_refused_as_it_is_sent(what):
    folder = make(net(), **JOB).output_path
    assert command("send", folder, what)[0] == 1 and not (folder / "commands").exists()


@pytest.mark.parametrize(
    "content", [b"{", b"[]", b"\xff\xfe\x00", b'{"command": "lr", "value": "1"}', b'{"command": []}']
)
def test_and_harms_nothing_if_it_is_written_by_hand(content, warnings_of):
    trainer = make(net(), **JOB)
    (trainer.output_path / "commands").mkdir()
    (trainer.output_path / "commands/mine.json").write_bytes(content)
    trainer.fit()
    same(trainer.model, by_hand(net(), chunks(data(), 4)))
    assert ["mine.json was refused" in each for each in warnings_of()] == [True] and events(trainer)[0]["refused"]


def test_a_rate_for_several_optimizers_is_refused(warnings_of):
    assert fit(Gan(), train_dataset=data(), hooks=[sending(1, "lr=1")]).learning_rates == [0.1, 0.1]
    assert "several optimizers" in warnings_of()[0]


def test_a_run_at_a_url_takes_commands_and_tells_its_state():
    def send_and_wait(trainer):
        assert answer("status", trainer.output_path)[0]["state"] == "running"
        command("send", trainer.output_path, "stop")
        until(lambda: trainer._parts.commands.are_waiting)

    trainer = fit(net(), **JOB, output_path="memory://steering", hooks=[once(2, send_and_wait)])
    (status,) = answer("status", trainer.output_path)
    assert (status["state"], status["step"], status["events"][0]["command"]) == ("stopped", 2, "stop")


def test_how_runs_have_ended():
    failed = make(net(), **JOB, hooks=[at_step(2, crash)])
    with pytest.raises(Crash):
        failed.fit()
    runs = [
        fit(net(), **JOB, eval_dataset=data(4)),
        fit(net(), **JOB, max_updates=2),
        fit(net(), **JOB, cls=OwnLoop),
        fit(net(), **JOB, epochs=99, hooks=[EarlyStoppingHook(1, 9.0)]),
        fit(net(), **JOB, hooks=[at_step(3, Trainer.request_stop)]),
        failed,
    ]
    folders = [each.output_path for each in runs]
    states = [(each["state"], each["step"]) for each in answer("status", *folders)]
    assert states == [
        ("finished", 6),
        ("finished", 2),
        ("finished", 6),
        ("finished", 12),
        ("stopped", 3),
        ("failed", 2),
    ]
    assert len(command("status", *folders)[1].splitlines()) == 7
    assert all(words in command("status", folders[0])[1] for words in ("eval/loss", "Best:", "checkpoint_6.pth"))
    assert command("status", "nowhere")[0] == 1


@pytest.mark.slow
def test_a_live_job_seen_from_outside_without_torch():
    text = "fit(net(), task=Classifier(), train_dataset=data(4000), epochs=9999, save_step=10**9)"
    with subprocess.Popen(script(text), stdout=subprocess.DEVNULL) as job:
        try:
            until(lambda: list(Path("output").glob("*/status.json")))
            (folder,) = Path("output").iterdir()
            until(lambda: answer("status", folder)[0]["seconds_left"])
            code = "import sys, steady_trainer; steady_trainer.main(); assert 'torch' not in sys.modules"
            assert "running" in run([sys.executable, "-c", code, "status", folder]).stdout
            run([sys.executable, "-c", code, "send", folder, "save"])
            until(lambda: answer("status", folder)[0]["last_checkpoint"])
        finally:
            os.kill(job.pid, signal.SIGKILL)
    assert answer("status", folder)[0]["state"] == "dead"
