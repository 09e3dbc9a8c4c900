import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file, save_model
from torch import nn
from torch.utils.data import TensorDataset

from tests.kit import Gan, data, fit, make, net, read_weights, run, same, script
from trainer import CheckpointError, Classifier, SettingError, Trainer, TrainerConfig, TrainerModel
from trainer.core import storage
from trainer.hooks import EMAHook


def trained(model=None, **given):
    return fit(model or net(), **{"task": Classifier(), "train_dataset": data(), "eval_dataset": data(8)} | given)


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def restored(model, path):
    return make(model, task=Classifier(), train_dataset=data(), restore_path=path).model


def tied():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    model[1].weight = model[0].weight
    return model


TOKENS = TensorDataset(torch.arange(7), torch.arange(7).roll(1))


@dataclass
class DatasetConfig:
    path: str = field(default="https://me:hunter2@data.example/set.csv?signature=abc", metadata={"publish": True})
    account: str = "me"
    max_length: int = 4


def test_an_export_holds_the_model_and_the_training_files():
    dataset, model = data(), net(norm=True)
    dataset.config, model.config = DatasetConfig(), {"width": 8}
    trainer = trained(model, train_dataset=dataset, optimizer="adam", lr_scheduler="WarmupCosine", run_name="1e-3")
    trainer.save("out")

    assert set(contents("out")) == {
        *(".exported.json", "model.safetensors", "config.json", "train/train_config.yaml", "train/dataset_config.yaml"),
        *("train/optimizer.pt", "train/lr_scheduler.pt", "train/trainer_state.yaml", "train/training_logs.csv"),
    }
    same(load_file("out/model.safetensors"), dict(model.state_dict()))
    same(torch.load("out/train/optimizer.pt", weights_only=True)["state"], trainer.optimizer.state_dict()["state"])
    assert torch.load("out/train/lr_scheduler.pt", weights_only=True)["last_epoch"] == 6
    assert json.loads(Path("out/config.json").read_text()) == {"width": 8}
    assert TrainerConfig.load("out/train/train_config.yaml").to_dict() == trainer.config.to_dict()
    dataset_config = yaml.safe_load(Path("out/train/dataset_config.yaml").read_text())
    assert dataset_config == {"path": "https://data.example/set.csv", "max_length": 4}
    state = yaml.safe_load(Path("out/train/trainer_state.yaml").read_text())
    assert (state["epoch"], state["steps_done"], state["history"]) == (1, 6, trainer.history)
    assert trainer.load_csv_logs("out/train") == trainer.load_csv_logs()
    assert os.stat("out/model.safetensors").st_mode == os.stat("out/config.json").st_mode


def test_keywords_win_over_class_attributes():
    class Own(Trainer):
        trainer_subfolder, trainer_state_file, optimizer_file = "extra", "where.yaml", "unused.pt"
        trainer_csv_log_file = "log.csv"

    model = net()
    model.config = {"width": 8}
    trainer = trained(model, cls=Own)
    trainer.save(
        "out", config_filename="c.json", model_filename="m.pt", model_config_filename="m.yaml", optimizer_file="o.pt"
    )

    assert set(contents("out")) == {
        *(".exported.json", "m.pt", "m.yaml"),
        *("extra/c.json", "extra/o.pt", "extra/where.yaml", "extra/log.csv"),
    }
    same(torch.load("out/m.pt", weights_only=True), dict(model.state_dict()))
    same(restored(net(), "out"), model)


@pytest.mark.parametrize(
    "names", [{"subfolder": "../up"}, {"model_filename": "/m.pt"}, {"optimizer_file": "lr_scheduler.pt"}]
)
def test_a_name_that_leaves_the_folder_or_is_taken_is_refused(names):
    with pytest.raises(SettingError, match=r"inside the folder|both named"):
        trained().save("out", **names)
    assert not Path("out").exists()


@pytest.mark.parametrize("name", ["model.pth", "model.ckpt", "weights.pt", "pytorch_model.bin"])
def test_weights_under_another_name_are_found_and_later_replaced(name, caplog):
    trainer = trained(lr_scheduler="WarmupCosine")
    trainer.save("out", model_filename=name, subfolder="")
    same(restored(net(), "out"), trainer.model)
    trained().save("out", subfolder="")
    assert not {name, "lr_scheduler.pt"} & set(contents("out")) and "Other weights" not in caplog.text
    Path("out", name).write_text("mine")
    trained().save("out", subfolder="")
    assert f"may take them instead: {name}" in caplog.text


def test_a_vocabulary_is_one_preprocessor():
    words = {"the": 0, "!": 1, "?": 2, ".": 3}
    trained(preprocessor=words).save("out")
    assert json.loads(Path("out/preprocessor.json").read_text()) == words


def test_the_averaged_weights_are_exported_with_their_ties():
    ema = EMAHook(0.5)
    trainer = trained(tied(), train_dataset=TOKENS, eval_dataset=None, hooks=[ema])
    raw = trainer.model[0].weight.detach().clone()
    trainer.save("out")

    again = tied()
    again.load_state_dict(load_file("out/model.safetensors"))
    assert again[0].weight is again[1].weight
    same(again[1].weight.detach(), ema.averaged_weights()["0.weight"])
    assert not torch.equal(again[0].weight, raw)
    assert torch.equal(trainer.model[0].weight, raw)


def test_a_file_that_names_a_tied_weight_once_restores_without_a_warning(capsys):
    model = tied()
    save_model(model, "one.safetensors")
    same(restored(tied(), "one.safetensors"), model)
    assert "Skipped" not in "".join(capsys.readouterr())


def test_state_that_safetensors_cannot_hold_survives():
    class Odd(nn.Linear):
        def __init__(self, note=None):
            super().__init__(4, 3)
            self.note = note
            self.register_buffer("corner", self.weight.detach()[:2, :2].t())
            self.register_buffer("waves", torch.randn(2, dtype=torch.complex128))

        def get_extra_state(self):
            return {"note": self.note, "file": Path("a.txt"), "array": np.arange(2)}

        def set_extra_state(self, state):
            self.note = state["note"]

    model = Odd("kept")
    trained(model).save("out")
    again = restored(Odd(), "out")
    same([again.weight, again.corner, again.waves], [model.weight, model.corner, model.waves])
    assert again.note == "kept"
    assert torch.load("out/extra_state.pt", weights_only=True)["model"].keys() == {"waves", "_extra_state"}


def test_a_trainer_model_brings_its_arguments_and_labels():
    class Net(TrainerModel):
        def __init__(self, classes):
            super().__init__()
            self.layer = nn.Linear(4, classes)
            self.inference_state["labels"] = list("abc")

        def forward(self, x):
            return self.layer(x)

    trained(Net(3)).save("out")
    assert json.loads(Path("out/config.json").read_text()) == {"classes": 3}
    assert torch.load("out/inference_state.pt", weights_only=True) == {"labels": ["a", "b", "c"]}


def test_several_optimizers_are_saved_as_a_list():
    trainer = fit(Gan(), train_dataset=data())
    trainer.save("out")
    saved = torch.load("out/train/optimizer.pt", weights_only=True)
    same([each["state"] for each in saved], [each.state_dict()["state"] for each in trainer.optimizer])


def test_a_model_that_saves_itself_is_given_the_average():
    from huggingface_hub import PyTorchModelHubMixin

    class Net(nn.Linear, PyTorchModelHubMixin):
        def __init__(self, classes: int):
            super().__init__(4, classes)

    ema = EMAHook(0.5)
    trainer = trained(Net(3), hooks=[ema])
    raw = trainer.model.weight.detach().clone()
    trainer.save("out")
    same(dict(Net.from_pretrained("out").state_dict()), dict(ema.averaged_weights()))
    assert torch.equal(trainer.model.weight, raw)


class Words:
    def __init__(self, text):
        self.text = text

    def save_pretrained(self, folder):
        if self.text is None:
            raise OSError("No space left on device")
        Path(folder, "vocab.txt").write_text(self.text)


def test_preprocessors_that_share_a_file_name_both_survive():
    parts = {"source": Words("a"), "target": Words("b"), "scale": nn.BatchNorm1d(2), "audio": {"rate": 8000}}
    trained(preprocessor=parts).save("out")
    files = contents("out")
    assert (files["vocab.txt"], files["target/vocab.txt"]) == (b"a", b"b")
    assert json.loads(files["audio.json"]) == {"rate": 8000}
    assert "running_mean" in torch.load("out/scale/state.pt", weights_only=True)


@pytest.mark.parametrize("fault", ["writing", "renaming"])
def test_a_failed_export_leaves_the_earlier_one(fault, monkeypatch):
    trained(preprocessor=Words("old")).save("out")
    Path("out/notes.txt").write_text("mine")
    before, replace = contents("out"), os.replace
    later = trained(epochs=2, lr_scheduler="WarmupCosine", preprocessor=Words(None if fault == "writing" else "new"))

    def failing(source, target):
        if Path(source).parts[-2:] == ("new", "model.safetensors"):
            raise OSError("No space left on device")
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match=r"No space.*untouched"):
        patch.setattr(os, "replace", failing)
        later.save("out")
    assert contents("out") == before

    later.preprocessor = Words("new")
    later.save("out")
    same(restored(net(), "out"), later.model)
    assert Path("out/notes.txt").read_text() == "mine"


def test_an_export_to_a_url_replaces_the_earlier_one_only_when_it_is_complete(tmp_path, monkeypatch):
    url, first, second, copy = f"memory://{tmp_path.name}/out", trained(), trained(epochs=2), storage.copy
    first.save(url)
    before = storage.read_bytes(f"{url}/train/trainer_state.yaml")

    def failing(source, target):
        if str(target).endswith(".safetensors"):
            raise ConnectionError("The line is down")
        copy(source, target)

    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="line is down"):
        patch.setattr(storage, "copy", failing)
        second.save(url)
    assert storage.read_bytes(f"{url}/train/trainer_state.yaml") == before
    same(restored(net(), url), first.model)

    second.save(url)
    same(restored(net(), url), second.model)
    assert storage.names(url) == [".exported.json", "model.safetensors", "train"]


def test_an_export_does_not_overwrite_a_run():
    trainer = trained()
    with pytest.raises(CheckpointError, match="run folder"):
        trainer.save(trainer.output_path)


def test_weights_in_several_files_are_joined_and_later_replaced():
    weights = net().state_dict()
    files = {name: f"model-0000{1 + name.startswith('3')}-of-00002.safetensors" for name in weights}
    Path("out").mkdir()
    for file in set(files.values()):
        save_file({name: weights[name] for name in files if files[name] == file}, f"out/{file}")
    Path("out/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    same(read_weights("out"), dict(weights))

    trained().save("out")
    assert sorted(os.listdir("out")) == [".exported.json", "model.safetensors", "train"]


def test_a_damaged_file_of_weights_is_named():
    trained().save("out")
    os.truncate("out/model.safetensors", 400)
    with pytest.raises(CheckpointError, match=r"model\.safetensors is not a readable"):
        read_weights("out")


@pytest.mark.slow
def test_importing_the_package_leaves_the_heavy_libraries_alone():
    done = run([sys.executable, "-c", "import sys, trainer; print(*sys.modules)"])
    assert not {"huggingface_hub", "safetensors", "yaml", "psutil", "matplotlib"} & set(done.stdout.split())


@pytest.mark.slow
@pytest.mark.preloaded
def test_two_processes_export_whole_weights_with_and_without_sharding(hub, capsys):
    from trainer.cli import main

    command = script("""
        from trainer.hooks import EMAHook

        for sharding in ("none", "fsdp"):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 1), nn.Linear(1, 4), nn.Linear(4, 7, bias=False))
            model[3].weight = model[0].weight
            trainer = fit(
                model, task=Classifier(), train_dataset=TensorDataset(torch.arange(7), torch.arange(7).roll(1)),
                sharding=sharding, output_path=f"runs-{sharding}", hooks=[EMAHook(0.5)], epochs=2,
                optimizer_params={"momentum": 0.5},
            )
            if trainer.is_main or sharding == "fsdp":
                trainer.save(sharding)
        Path(f"url-{torch.distributed.get_rank()}").write_text(trainer.push_to_hub("sharded"))
    """)
    run([sys.executable, "-m", "trainer.distribute", "--nproc", "2", "--script", command[1]])

    whole = load_file("none/model.safetensors")
    same(load_file("fsdp/model.safetensors"), whole, exact=False)
    states = [torch.load(f"{name}/train/optimizer.pt", weights_only=True)["state"] for name in ("fsdp", "none")]
    same(*states, exact=False)
    assert Path("url-0").read_text() == Path("url-1").read_text()
    same(read_weights("hf://tester/sharded"), whole, exact=False)

    [folder] = Path("runs-fsdp").iterdir()
    assert main(["report", str(folder), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["kind"], facts["parameters"]) == ("sharded checkpoint", 41)
    assert facts["size_bytes"] > os.path.getsize(facts["file"])
    assert main(["export", str(folder), "by-command"]) == 0
    same(load_file("by-command/model.safetensors"), load_file("fsdp/model.safetensors"))


def test_the_files_of_an_export_follow_the_umask():
    before = os.umask(0o027)
    try:
        make(net(), preprocessor={"a": 1}).save("export")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in Path("export").rglob("*.*")} == {0o640}
