import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.care.jobs import JOB, Damaged, events, once
from tests.care.waiting import WaitingForSave
from tests.kit import Noisy, data, files, fit, make, net, outcome, same, script, torchrun, until
from tests.probes.scripts import answer
from trainer.checkpoints import format as checkpoint_format
from trainer.core import liveness
from trainer.hooks import LambdaHook

QUICK = {"stall_minutes": 1 / 60}


def test_a_stall_is_logged_once_with_its_stack_and_the_run_goes_on(warnings_of):
    def hang_here(trainer):
        until(lambda: answer("status", trainer.output_path)[0]["state"] == "stalled")

    trainer = fit(net(), **JOB, **QUICK, hooks=[once(3, hang_here)])
    assert [(each["step"], each["kind"]) for each in events(trainer)] == [(3, "stall")]
    assert ["in hang_here" in each for each in warnings_of()] == [True]
    same(trainer.model, fit(net(), **JOB).model)
    assert files(trainer) == [6]  # its state was not whole


class Hanging(Damaged):
    def __getitem__(self, index):
        if index == 13 and not Path("hung").exists():
            Path("hung").touch()
            time.sleep(600)
        return super().__getitem__(index)


def test_exit_saves_and_fails_so_that_a_restart_goes_on_exactly():
    job = {**JOB, "train_dataset": Hanging(22), **QUICK, "on_stall": "exit", "on_bad_sample": "skip"}
    trainer = make(net(), **job)
    with pytest.raises(SystemExit, match="75"):
        trainer.fit()
    assert files(trainer) == [3] and events(trainer)[0]["activity"] == "waiting for data"
    assert answer("status", trainer.output_path)[0]["state"] == "failed"
    same(fit(net(), **job, continue_path=str(trainer.output_path)).model, fit(net(), **JOB).model)


@pytest.mark.parametrize("kind", ["indexed", "worker", "stream"])
def test_a_wait_for_data_is_saved_and_both_the_job_and_its_checkpoint_go_on_exactly(kind, warnings_of):
    def job(samples, **more):
        given = Streamed(samples) if kind == "stream" else samples
        settings = {"shuffle": False, "grad_accum_steps": 2, "num_loader_workers": int(kind == "worker")}
        return fit(net(0.2), task=JOB["task"], train_dataset=given, **settings, **more)

    stalled = job(WaitingForSave(22, at=14), **QUICK, run_name="stalled")
    assert files(stalled) == [2, 6] and len(events(stalled, "stall")) == len(warnings_of()) == 1
    unbroken = outcome(job(Noisy(22)))
    assert outcome(stalled) == unbroken
    assert outcome(job(Noisy(22), continue_path=stalled.output_path / "checkpoint_2.pth")) == unbroken


class Streamed:
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


@pytest.mark.slow
@pytest.mark.preloaded
def test_a_wait_that_no_signal_ends_is_saved_too():
    script(
        """
        import time

        def batches():
            yield from chunks(data(12), 4)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])  # as in a read from a dead mount
            time.sleep(600)

        fit(net(), task=Classifier(), train_loader=batches(), stall_minutes=0.02, on_stall="exit")
        """
    )
    assert subprocess.run([sys.executable, "train.py"], stderr=subprocess.DEVNULL, timeout=90).returncode == 75
    assert [each.name for each in Path("output").glob("*/checkpoint_*.pth")] == ["checkpoint_3.pth"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "fault"),
    [(1, "os.kill(os.getpid(), signal.SIGSTOP)"), (0, "ThreadPoolExecutor().submit(time.sleep, 600).result()")],
    ids=["worker", "thread"],
)
@pytest.mark.preloaded
def test_what_hangs_does_not_keep_the_process_from_exiting(workers, fault):
    script(
        f"""
        import time
        from concurrent.futures import ThreadPoolExecutor

        class Hanging(torch.utils.data.Subset):
            def __getitems__(self, indices):
                if 90 in indices:
                    Path("pid").write_text(str(os.getpid()))
                    {fault}
                return super().__getitems__(indices)

        settings = dict(stall_minutes=0.03, on_stall="exit", shuffle=False, num_loader_workers={workers})
        fit(net(), task=Classifier(), train_dataset=Hanging(data(99), range(99)), **settings)
        """
    )
    assert subprocess.run([sys.executable, "train.py"], stderr=subprocess.DEVNULL, timeout=90).returncode == 75
    assert list(Path("output").glob("*/checkpoint_*.pth"))
    with contextlib.suppress(psutil.NoSuchProcess):
        hung = psutil.Process(int(Path("pid").read_text()))
        until(lambda: hung.status() == psutil.STATUS_ZOMBIE)


def test_a_long_evaluation_or_save_that_moves_is_no_stall(monkeypatch, warnings_of):
    write = liveness.BeatingFile.write
    monkeypatch.setattr(liveness.BeatingFile, "write", lambda *arguments: (time.sleep(0.04), write(*arguments))[1])
    slow = LambdaHook(after_step=lambda trainer: time.sleep(0.2 * (not trainer.training)))
    began = time.monotonic()
    checkpoint_format.write("probe.pth", {"model": net().state_dict()})
    assert time.monotonic() - began > 1
    trainer = fit(net(), **JOB, **QUICK, eval_dataset=data(10), eval_batch_size=1, hooks=[slow], save_best_after=99)
    assert events(trainer) == [] == warnings_of()


@pytest.mark.slow
@pytest.mark.preloaded
@pytest.mark.parametrize("fault", ["time.sleep(600)", "os.kill(os.getpid(), signal.SIGSTOP)"])
def test_the_process_that_is_behind_is_named_and_the_job_fails(fault):
    script(
        f"""
        import time

        def hang(trainer):
            if trainer.total_steps_done == 2 and not trainer.is_main:
                Path("pid").write_text(str(os.getpid()))
                {fault}

        settings = dict(stall_minutes=0.05, on_stall="exit", hooks=[LambdaHook(after_loss=hang)])
        fit(net(), task=Classifier(), train_dataset=data(99), **settings)
        """
    )
    with subprocess.Popen([*map(str, torchrun(2)), "train.py"], stderr=subprocess.DEVNULL) as job:
        until(lambda: any(path.read_text() for path in Path("output").glob("*/events.jsonl")))
        (folder,) = Path("output").iterdir()
        if "SIGSTOP" in fault:
            until(lambda: answer("status", folder)[0]["state"] == "dead")
            os.kill(int(Path("pid").read_text()), signal.SIGKILL)
    assert job.returncode != 0 and json.loads((folder / "events.jsonl").read_text())["behind"] == [1]
    log = (folder / "trainer_0_log.txt").read_text()
    assert "Behind: process 1" in log and ("in hang" in log) == ("sleep" in fault)


@pytest.mark.slow
@pytest.mark.preloaded
@pytest.mark.parametrize(
    ("event", "late", "settings"),
    [
        ("after_step", 1, {}),
        ("after_epoch", 0, {}),
        ("before_step", 1, {"sharding": "fsdp"}),
        ("after_loss", 1, {"sharding": "hsdp", "shard_size": 2}),
    ],
)
def test_it_is_named_wherever_the_others_wait_for_it(event, late, settings):
    script(
        f"""
        import time

        def hang(trainer):
            if trainer.total_steps_done >= 2 and trainer.is_main == {late == 0}:
                time.sleep(600)

        settings = dict(stall_minutes=0.05, on_stall="exit", hooks=[LambdaHook({event}=hang)], **{settings})
        fit(net(), task=Classifier(), train_dataset=data(99), **settings)
        """
    )
    job = subprocess.run([*map(str, torchrun(2)), "train.py"], stderr=subprocess.DEVNULL, check=False)
    (folder,) = Path("output").iterdir()
    assert job.returncode != 0 and json.loads((folder / "events.jsonl").read_text())["behind"] == [late]
