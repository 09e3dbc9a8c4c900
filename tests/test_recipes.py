"""The scripts in the recipes, as they stand on the page. Those that it links to are in `test_examples.py`."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from tests import stand_ins
from tests.kit import ROOT, run, same, torchrun


def recipe(title):
    text = (ROOT / "docs/recipes.md").read_text()
    return re.search(rf"^### {title}.*?^```(?:python|bash)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)[1]


@pytest.fixture
def cook(warnings_of):
    def execute(title):
        exec(recipe(title), names := {"__name__": "recipe"})
        assert warnings_of() == []
        return names

    return execute


def test_the_gan_draws_digits(cook):
    names = cook("A GAN")
    fake = names["trainer"].model.generator(torch.randn(256, 16))
    assert (fake.mean(0) - torch.stack(names["images"]).mean(0)).abs().mean() < 0.15


def test_the_student_learns_and_the_teacher_is_saved_beside_it(cook):
    names = cook("Distillation")
    assert names["trainer"].best["value"] > 0.9
    assert torch.load(names["trainer"].last_checkpoint)["model"].keys() == names["student"].state_dict().keys()
    assert list(torch.load(names["trainer"].last_checkpoint)["held_modules"]) == ["stateful.teacher"]
    same(cook("Distillation")["teacher"], names["teacher"])


def images_in(trainer, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(trainer.output_path), {"images": 0}).Reload().Images(name)


def test_timms_model_learns_with_its_own_optimizer_and_schedule(cook, monkeypatch):
    stand_ins.install(monkeypatch)
    trainer = cook("timm")["trainer"]
    rates = [trainer.load_csv_logs()[f"train/lr_group_{place}"] for place in (0, 1)]
    assert trainer.best["value"] > 0.8
    assert [low / high for low, high in zip(*rates, strict=True) if low] == pytest.approx([0.75] * 4)


def test_the_segmenter_is_judged_by_its_iou_and_shows_its_masks(cook):
    names = cook("Segmentation")
    trainer, (images, masks) = names["trainer"], names["held_out"][:]
    assert trainer.history[-1]["eval"]["iou"] == pytest.approx(names["iou"](trainer.model(images), masks).item())
    assert trainer.best["value"] > 0.85 and [each.width for each in images_in(trainer, "masks")] == [38] * 3


def test_the_detector_trains_on_lists_and_predicts_for_each_image(cook, monkeypatch):
    stand_ins.install(monkeypatch)
    names = cook("A detector")
    history, (images, targets) = names["trainer"].history, zip(*names["scenes"][64:], strict=True)
    assert {"loss_classifier", "loss_box_reg"} < history[0]["train"].keys()
    assert history[-1]["train"]["loss"] < history[0]["train"]["loss"]
    same(names["detections"], names["model"].eval()(images), exact=False)
    assert history[-1]["eval"]["recall"] == names["recall"](names["detections"], targets)


def test_diffusion_is_judged_by_samples_from_the_average(cook):
    trainer = cook("Diffusion")["trainer"]
    assert trainer.best["value"] < 0.6 * trainer.history[0]["eval"]["spread_error"]
    assert len(images_in(trainer, "samples")) == 30


def test_cross_validation_gives_the_same_when_it_is_run_again(cook):
    first, again = cook("Cross-validation"), cook("Cross-validation")
    assert first["accuracy"] > 0.93 and len(set(first["scores"])) > 1
    same(again["votes"], first["votes"])


def test_the_sweep_prunes_and_records_every_trial(cook):
    states = [trial.state.name for trial in cook("An Optuna sweep")["study"].trials]
    assert set(states) == {"COMPLETE", "PRUNED"}
    assert ["eval/loss" in each.read_text() for each in Path("output").glob("*/metrics.jsonl")] == [True] * 8


def test_a_notebook_shows_the_summary_and_the_curves(cook):
    trainer = cook("A notebook")["trainer"]
    trainer.config.run_description = "<b>bold</b>"
    shown = trainer._repr_html_()
    assert ("20 epoch(s), 1140 steps" in shown, shown.count("<polyline"), "<b>" in shown) == (True, 2, False)
    assert cook("A notebook")["trainer"].history == trainer.history


@pytest.mark.slow
@pytest.mark.preloaded
def test_the_contrastive_loss_on_two_processes_is_that_of_the_joined_batch():
    """Five batches, so that the second process has to borrow in the last update."""
    Path("contrastive.py").write_text(recipe("A contrastive loss"))
    flags = ["--small_run=160", "--config.shuffle=false", "--config.epochs=1", "--config.optimizer=sgd"]
    done = run([*torchrun(2), "contrastive.py", *flags])
    assert "Warning" not in done.stdout + done.stderr

    exec(recipe("A contrastive loss").partition("config = ")[0], names := {})
    model = names["model"]
    for images in torch.stack(names["images"][:160]).split(128):
        queries, keys = F.normalize(model["top"](images[:, :32])), F.normalize(model["bottom"](images[:, 32:]))
        F.cross_entropy(10 * queries @ keys.T, torch.arange(len(images))).backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()
        model.zero_grad()
    same(list(torch.load(next(Path("output").glob("*/checkpoint_3.pth")))["model"].values()), model, exact=False)


@pytest.mark.slow
@pytest.mark.preloaded
def test_the_check_finds_nothing_in_the_contrastive_loss():
    Path("contrastive.py").write_text(recipe("A contrastive loss"))
    assert "equals that of its halves" in run([sys.executable, "-m", "trainer.cli", "check", "contrastive.py"]).stdout


@pytest.mark.slow
def test_the_slurm_job_saves_on_its_signal_and_is_queued_again():
    Path("job.sh").write_text(recipe("SLURM"))
    Path("train.py").write_text(
        "from tests.kit import *\n"
        "limit = at_step(3, lambda trainer: (os.kill(os.getppid(), signal.SIGTERM), send()(trainer)))\n"
        "fit(net(), task=Classifier(), train_dataset=data(), hooks=[limit])\n"
    )
    programs = {
        "srun": 'shift; exec "$@"',
        "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> calls; fi',
    }
    for name, code in programs.items():
        Path(name).write_text(f"#!/bin/sh\n{code}\n")
        Path(name).chmod(0o755)
    job = {"JOB_ID": os.getpid(), "NNODES": 1, "NODEID": 0, "GPUS_ON_NODE": 1}
    env = os.environ | {f"SLURM_{name}": str(value) for name, value in job.items()}
    env["PATH"] = os.pathsep.join([os.getcwd(), os.path.dirname(sys.executable), env["PATH"]])

    def saved():
        return sorted(each.name for each in Path("output").glob("big-run-*/checkpoint_*"))

    run(["bash", "job.sh"], env=env)
    assert (saved(), Path("calls").read_text()) == (["checkpoint_3.pth"], f"requeue {os.getpid()}\n")
    run(["bash", "job.sh"], env=env)
    assert (saved()[-1], Path("calls").read_text().count("requeue")) == ("checkpoint_6.pth", 1)
