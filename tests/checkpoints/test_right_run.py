"""The right run and the right file are taken, and what is stored of a run stays true."""

import errno
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from fsspec.implementations.memory import MemoryFile
from safetensors.torch import load_file

from tests.kit import (
    Crash,
    Stepping,
    at_step,
    crash,
    data,
    files,
    fit,
    loss_of,
    make,
    net,
    run,
    same,
    script,
    send,
)
from trainer import CheckpointError, Classifier
from trainer.cli import main as cli
from trainer.hooks import BaseHook, LambdaHook
from trainer.io import load_fsspec

TASK = {"task": Classifier(), "train_dataset": data()}
NAMED = {**TASK, "run_name": "a/b", "auto_resume": True}


def test_auto_resume_passes_over_other_names_trials_and_folders_without_training():
    real = fit(net(), **NAMED)
    make(net(), **{**NAMED, "auto_resume": False}).evaluate(data())
    trial, other = fit(net(), **NAMED, small_run=8), fit(net(), **{**NAMED, "run_name": "a_b"}, epochs=2)
    assert len({real.output_path, trial.output_path, other.output_path}) == 3
    (real.output_path / "launch.json").write_text("")
    assert make(net(), **NAMED).output_path == real.output_path
    assert make(net(), **NAMED, small_run=8).output_path == trial.output_path


def test_auto_resume_goes_by_the_records_and_not_by_the_folders_names():
    older, newer = (fit(net(), **{**NAMED, "auto_resume": False}).output_path for _ in range(2))
    older.rename("output/a_b-2999-01-01-000000")  # as from a machine in another time zone
    shutil.copytree(newer, "output/z backup")
    make(net(), **{**NAMED, "auto_resume": False}).save_checkpoint()
    Path("output/notes.txt").touch()
    assert fit(net(), **NAMED).output_path == newer
    shutil.rmtree("output/z backup")
    newer.rename("output/the good one")
    assert make(net(), **NAMED).output_path.name == "the good one"


def test_a_very_long_name_is_found_again():
    job = {**NAMED, "run_name": "é" * 300}
    assert fit(net(), **job).output_path == make(net(), **job).output_path


def test_every_way_of_reading_notices_a_flipped_byte():
    trainer = fit(Stepping(net()), train_dataset=data())
    weight = trainer.model.inner[0].weight.detach().numpy().tobytes()
    for path in trainer.output_path.glob("*.pth"):
        assert weight in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))
    for way in (
        trainer.restore_best,
        lambda: Stepping.resume(trainer.last_checkpoint, inner=net()),
        lambda: make(Stepping(net()), restore_path=trainer.output_path),
        lambda: make(net(), best_path=trainer.output_path),
        lambda: load_fsspec(trainer.last_checkpoint),
    ):
        with pytest.raises(CheckpointError, match="damaged"):
            way()
    assert cli(["export", str(trainer.output_path), "export"]) == 1


@pytest.mark.parametrize("failures", [1, 99])
def test_an_error_of_the_store_never_leads_to_an_older_checkpoint(failures, monkeypatch, tmp_path):
    first, read, failed = fit(net(), **TASK, save_step=2, output_path=f"memory://{tmp_path.name}"), MemoryFile.read, []

    def failing(file, *size):
        if file.path.endswith("checkpoint_6.pth") and len(failed) < failures:
            failed.append(1)
            raise OSError(errno.EBUSY, "Please reduce your request rate.")
        return read(file, *size)

    monkeypatch.setattr(MemoryFile, "read", failing)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    if failures == 1:
        assert Path(make(net(), **TASK, continue_path=first.output_path).last_checkpoint).name == "checkpoint_6.pth"
    else:
        with pytest.raises(OSError, match="request rate"):
            make(net(), **TASK, continue_path=first.output_path)
    assert failed


def test_an_export_takes_the_weights_that_a_hook_offers_and_no_others():
    class Halves(BaseHook):
        def averaged_weights(self):
            return {"0.bias": torch.full((8,), 0.5)}

    class Sizes(BaseHook):
        def state_dict(self):
            return {"averages": {"0.weight": torch.zeros(8, 4)}}

    trainer = fit(net(), **TASK, hooks=[Sizes(), Halves()])
    cli(["export", str(trainer.output_path), "export"])
    same(load_file("export/model.safetensors"), trainer.model.state_dict() | Halves().averaged_weights())


@pytest.mark.slow
@pytest.mark.preloaded
def test_the_lock_survives_a_copy_of_the_folder():
    def copy_and_start_another(trainer):
        shutil.copytree(trainer.output_path, "backup")
        said.append(run(script("make(net(), run_name='a/b', auto_resume=True)"), status=1).stderr)

    said = []
    fit(net(), **NAMED, hooks=[at_step(2, copy_and_start_another)])
    assert "Another job is running" in said[0]


def test_a_folder_that_goes_away_is_told_and_can_be_continued(warnings_of):
    trainer = fit(net(), **TASK, hooks=[at_step(2, lambda trainer: os.rename(trainer.output_path, "moved"))])
    assert sum("is gone" in each for each in warnings_of()) == 1
    assert make(net(), **TASK, continue_path=trainer.last_checkpoint).output_path == trainer.output_path


def test_a_step_that_the_user_logs_under_erases_no_record():
    def job(**more):
        hook = LambdaHook(after_epoch=lambda trainer: trainer.log({"bleu": 1.0}, step=trainer.epochs_done))
        return fit(net(), **TASK, plot_step=2, hooks=[hook], **more)

    continued, unbroken = job(epochs=3, continue_path=job(epochs=2).output_path), job(epochs=3)
    assert (
        continued.load_csv_logs()["step"]
        == unbroken.load_csv_logs()["step"]
        == [2, 4, 6, 0, 8, 10, 12, 1, 14, 16, 18, 2]
    )


def test_odd_metric_names_stay_the_users(capsys):
    def step(batch, trainer):
        return {"loss": loss_of(trainer.model, batch), "lr": 7.0, "a\x1b[2J": 1.0, "b\udcff": 2.0}

    logs = fit(net(), train_step=step, train_dataset=data(4), plot_step=1, run_description="c\x1b[2J").load_csv_logs()
    assert (logs["train/lr"], logs["train/trainer_lr"], logs["train/b\\udcff"]) == ([7.0], [0.1], [2.0])
    assert "\x1b" not in capsys.readouterr().out


def test_a_pruned_trial_has_its_evaluation_on_record_and_can_be_compared(capsys):
    trainer = make(net(), **TASK, eval_dataset=data(), save_checkpoints=False, hooks=[LambdaHook(after_valid=crash)])
    with pytest.raises(Crash):
        trainer.fit()
    loss, other = pytest.approx(loss_of(trainer.model, data().tensors).item()), fit(net(), **TASK)
    assert trainer.load_csv_logs()["eval/loss"] == [loss]
    assert not cli(["report", str(trainer.output_path)])
    assert "run without a checkpoint" in capsys.readouterr().out
    assert not cli(["compare", "--json", str(trainer.output_path), str(other.output_path)])
    assert json.loads(capsys.readouterr().out)["runs"][0]["metrics"]["last"]["eval/loss"] == loss
    assert cli(["export", str(trainer.output_path), "export"]) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGHUP")
def test_sighup_saves_unless_it_was_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert files(fit(net(), **TASK, hooks=[at_step(2, send(signal.SIGHUP))])) == [6]
        signal.signal(signal.SIGHUP, lambda *_: None)
        trainer = make(net(), **TASK, hooks=[at_step(2, send(signal.SIGHUP))])
        with pytest.raises(SystemExit, match="129"):
            trainer.fit()
    finally:
        signal.signal(signal.SIGHUP, before)
    assert files(trainer) == [2]


@pytest.mark.slow
def test_a_script_with_live_forkserver_workers_exits():
    run(
        script("""
        if __name__ == "__main__":
            options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "forkserver"}
            trainer = make(net(), task=Classifier(), eval_loader=torch.utils.data.DataLoader(Noisy(), 8, **options))
            trainer.evaluate()
        """)
    )
