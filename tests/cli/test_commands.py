import json
import math
import os
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from tests.kit import Stepping, at_step, data, fit, loss_of, make, net, run, same
from trainer import Classifier
from trainer.cli import main
from trainer.cli.plot import collect
from trainer.cli.runs import open_runs
from trainer.export import curves as export_curves
from trainer.hooks import EMAHook
from trainer.io import save_checkpoint

DATA = {"train_dataset": data(), "eval_dataset": data(8, seed=2), "epochs": 3}


def trained(model=None, **given):
    return fit(model or net(), **{"task": Classifier(), **DATA} | given)


@pytest.fixture
def command(capsys):
    """Runs the command, and gives its output, or with `fails` its one line of error."""

    def call(*words, fails=False):
        capsys.readouterr()
        status = main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert status == int(fails), err
        if fails:
            assert (out, len(err.splitlines())) == ("", 1)
        return err if fails else json.loads(out) if "--json" in words else out

    return call


def texts_in(svg):
    return ["".join(each.itertext()) for each in ElementTree.parse(svg).findall(".//{*}text")]


def test_a_report_tells_the_facts_of_a_run(command):
    model = net(norm=True)
    model[0].bias.requires_grad_(False)
    trainer = trained(model)
    facts = command("report", trainer.output_path, "--json")

    assert (facts["file"], facts["size_bytes"]) == (trainer.last_checkpoint, os.path.getsize(trainer.last_checkpoint))
    assert (facts["parameters"], facts["trainable_parameters"]) == (83, 75)
    assert (facts["input"]["size"], facts["output"]["size"], facts["epochs"], facts["steps"]) == (4, 3, 3, 18)
    losses = [entry["eval"]["loss"] for entry in trainer.history]
    assert [each["eval/loss"] for each in facts["metrics"].values()] == [losses[0], min(losses), losses[-1]]
    assert facts["provenance"][0]["versions"]["torch"] == torch.__version__
    printed = command("report", trainer.output_path)
    for expected in ("Sequential", "83 (75 trainable)", f"{min(losses):.5g}", "train.py", "once epochs is raised"):
        assert expected in printed


def test_a_report_tells_where_a_run_really_resumes(command):
    folder = trained(hooks=[at_step(8, lambda trainer: trainer.request_stop())]).output_path
    resume = command("report", folder, "--json")["resume"]
    state = make(net(), task=Classifier(), **DATA, continue_path=str(folder)).state
    assert (resume["epoch"], resume["batch"], resume["step"]) == (state.epoch, state.batch_idx, state.steps_done)
    assert f"in epoch 2, after batch {state.batch_idx}" in command("report", folder)


@pytest.mark.parametrize(
    ("layers", "sizes"),
    [
        ([nn.Conv2d(3, 5, 1), nn.BatchNorm2d(5), nn.Linear(5, 2), nn.LayerNorm(2)], (3, "channels", 2)),
        ({"embedding": nn.Embedding(11, 4), "head": nn.Linear(4, 6, bias=False)}, (11, "tokens", 6)),
        ([nn.LSTM(7, 5, bidirectional=True)], (7, "features", 10)),
        ([nn.Linear(2, 4), nn.ConvTranspose1d(4, 9, 1)], (2, "features", 9)),
    ],
)
def test_sizes_are_inferred_from_bare_weights(command, layers, sizes):
    torch.save((nn.ModuleDict if isinstance(layers, dict) else nn.ModuleList)(layers).state_dict(), "bare.pt")
    command("export", "bare.pt", "out")
    for path in ("bare.pt", "out"):
        facts = command("report", path, "--json")
        assert (facts["input"]["size"], facts["input"]["unit"], facts["output"]["size"]) == sizes
        assert "restore_path" in command("report", path)


def test_a_coqui_checkpoint_is_read(command):
    model = net()
    saved = {"config": {"epochs": 9, "lr": 0.5}, "model": model.state_dict(), "step": 40, "epoch": 2, "scaler": None}
    saved |= {"optimizer": [torch.optim.Adam(model.parameters()).state_dict()], "date": "May 01, 2024"}
    torch.save({**saved, "model_loss": {"train_loss": math.nan, "eval_loss": 0.25}}, "checkpoint_40.pth")

    facts = command("report", ".", "--json")
    assert (facts["kind"], facts["stored_values"]) == ("Coqui checkpoint", 67)
    assert facts["metrics"]["last"] == {"train/loss": None, "eval/loss": 0.25}
    assert "at the start of epoch 3 (step 40)" in command("report", "checkpoint_40.pth")
    assert command("compare", ".", trained().output_path, "--json")["settings"]["lr"] == [0.5, 0.1]
    command("export", "checkpoint_40.pth", "out")
    same(load_file("out/model.safetensors"), dict(model.state_dict()))
    assert "no metrics" in command("plot", "checkpoint_40.pth", fails=True)


def test_a_file_from_coquis_functions_is_said_to_resume(command):
    model = net()
    save_checkpoint({}, model, ".", current_step=8, epoch=1, optimizer=torch.optim.Adam(model.parameters()))
    assert "at the start of epoch 2 (step 8)" in command("report", ".")


def test_the_epochs_of_an_earlier_run_are_told_apart(command):
    model = trained(Stepping(net()), task=None).model
    assert "5 epochs (3 of them in earlier runs" in command("report", trained(model, task=None, epochs=2).output_path)


def test_another_programs_keys_are_not_taken_for_ours(command):
    torch.save({"model": net().state_dict(), "state": {"history": 3}, "provenance": "theirs", "epoch": 5}, "other.pt")
    facts = command("report", "other.pt", "--json")
    assert (facts["kind"], facts["epochs"], facts["resume"], facts["provenance"]) == ("weights", 5, None, [])


def test_a_saved_model_is_read_without_its_run(command):
    Stepping(net()).save("new.pth")
    assert command("report", "new.pth", "--json")["resume"] is None
    trainer = trained(Stepping(net()), task=None, lr=2.0, epochs=4)
    trainer.model.save("model.pth")

    assert "saved model" in command("report", "model.pth")
    curves, unit = collect(open_runs(["model.pth"]))
    assert (unit, curves["loss"]["eval"]) == ("epoch", [(e["epoch"] + 1, e["eval"]["loss"]) for e in trainer.history])
    assert trainer.best["epoch"] < 3
    trainer.restore_best()
    for source in ("model.pth", trainer.output_path):
        command("export", source, "out", "--best")
        same(load_file("out/model.safetensors"), dict(trainer.model.state_dict()))
        assert f"steps_done: {trainer.best['step']}\n" in Path("out/train/trainer_state.yaml").read_text()
    assert "no best model" in command("export", "new.pth", "out", "--best", fails=True)


@pytest.mark.parametrize("words", [["report"], ["plot"], ["compare"], ["export", "out"]])
def test_what_is_no_checkpoint_gets_one_line(command, words):
    Path("empty").mkdir()
    Path("text.pth").write_text("hello")
    Path("text.safetensors").write_text("hello")
    torch.save([1, 2], "list.pth")
    torch.save(net(), "module.pth")
    torch.save({"model": {"name": "resnet"}}, "settings.pth")
    for name in ("absent", "empty", "text.pth", "text.safetensors", "list.pth", "module.pth", "settings.pth"):
        assert name in command(words[0], name, *words[1:], fails=True)
    assert not Path("out").exists()


def test_a_comparison_shows_only_the_settings_that_differ(command):
    first, second = trained(run_name="a"), trained(run_name="b\x1b[2J", lr=0.1000001, grad_accum_steps=2)
    found = command("compare", first.output_path, second.output_path, "--json")["settings"]
    assert found == {"run_name": ["a", "b\x1b[2J"], "lr": [0.1, 0.1000001], "grad_accum_steps": [1, 2]}
    printed = command("compare", first.output_path, second.output_path)
    rows = [line.split() for line in printed.splitlines()]
    assert ["best", "loss", f"{first.best['value']:.5g}", f"{second.best['value']:.5g}"] in rows
    assert ["lr", "0.1", "0.1000001"] in rows
    assert "\x1b" not in printed
    assert "No setting differs" in command("compare", first.output_path, first.output_path)


def test_a_plot_has_the_logged_values(command):
    trainer = trained(plot_step=2, save_step=6)
    logs = trainer.load_csv_logs()
    curves, _ = collect(open_runs([str(trainer.output_path)]))
    for scope in ("train", "eval"):
        points = zip(logs["step"], logs[f"{scope}/loss"], strict=True)
        assert curves["loss"][scope] == [point for point in points if point[1] is not None]
    assert collect(open_runs([f"{trainer.output_path}/checkpoint_6.pth"]))[0]["loss"]["train"][-1][0] == 6

    assert "with loss, accuracy" in command("plot", trainer.output_path)
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    assert "Did you mean 'accuracy'" in command("plot", trainer.output_path, "-m", "acuracy", fails=True)
    assert ".png or .svg" in command("plot", trainer.output_path, "-o", "curves.doc", fails=True)


@pytest.mark.parametrize("has_matplotlib", [True, False])
def test_names_stay_text_in_a_plot_of_several_runs(command, monkeypatch, has_matplotlib):
    metric = r"$\nonsense$ <b>"

    def step(batch, trainer):
        return dict.fromkeys(("loss", metric), loss_of(trainer.model, batch))

    folders = [trained(task=None, train_step=step, run_name=name).output_path for name in ("_a", "<b>")]
    if not has_matplotlib:
        monkeypatch.setitem(sys.modules, "matplotlib", None)
        assert '"plot" extra' in command("plot", *folders, fails=True)
    command("plot", *folders, "-o", "two.svg")
    assert {metric, *(f"{folder.name}: eval" for folder in folders)} <= set(texts_in("two.svg"))


@pytest.mark.parametrize("values", [[0.0], [3.0, 3.0], [1e-9, 2e-9], [-5.0, 1e30], [1.0, 1.0 + 1e-15]])
def test_our_own_drawing_keeps_any_values_inside_its_frame(values):
    drawing = ElementTree.fromstring(export_curves.as_svg({"loss": {"train": list(enumerate(values))}}, "step"))
    points = [point.split(",") for point in drawing.find(".//{*}polyline").get("points").split()]
    assert len(points) == len(values)
    assert all(0 < float(x) < 480 and 0 < float(y) < 300 for x, y in points)


def test_the_command_exports_what_the_trainer_would(command, tmp_path):
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    model[1].weight = model[0].weight
    tokens = TensorDataset(torch.arange(7), torch.arange(7).roll(1))
    runs = f"memory://{tmp_path.name}"
    trainer = trained(model, train_dataset=tokens, eval_dataset=tokens, hooks=[EMAHook(0.5)], output_path=runs)
    trainer.save("own")
    command("export", trainer.output_path, "out")

    same(load_file("out/model.safetensors"), load_file("own/model.safetensors"))
    assert sorted(os.listdir("out/train")) == sorted(os.listdir("own/train"))
    for name in ("train_config.yaml", "trainer_state.yaml", "training_logs.csv"):
        assert Path("out/train", name).read_text() == Path("own/train", name).read_text()
    command("export", trainer.output_path, "light", "--no-optimizer")
    assert not list(Path("light").rglob("*.pt"))


@pytest.mark.slow
def test_the_module_runs_as_a_program():
    done = run([sys.executable, "-m", "trainer.cli", "report", "absent.pth"], status=1)
    assert done.stderr == f"trainer: {Path('absent.pth').absolute()} does not exist.\n"
