"""Names from other trainers, and flags that miss ours."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.kit import data, net
from trainer import Classifier, SettingError, Trainer, TrainerArgs, TrainerConfig
from trainer.settings.names import RENAMED


def build(monkeypatch, flags="", config=None, **given):
    monkeypatch.setattr("sys.argv", ["train.py", *flags.split()])
    given = (
        {"model": net(), "task": Classifier()} | ({} if "train_loader" in given else {"train_dataset": data()}) | given
    )
    return Trainer(None, config or TrainerConfig(epochs=1), **given)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("learning_rate", "TrainerConfig(lr="),
        ("weight_decay", "optimizer_params={'weight_decay'"),
        ("seed", "training_seed"),
        ("bf16", "mixed_precision=True and precision='bf16'"),
        ("warmup_steps", "lr_scheduler_params={'warmup_steps'"),
        ("num_train_epochs", "TrainerConfig(epochs="),
        ("max_grad_norm", "grad_clip"),
        ("gradient_accumulation_steps", "TrainerArgs(grad_accum_steps="),
        ("gradient_checkpointing", "activation_checkpointing"),
        ("accumulate_grad_batches", "TrainerArgs(grad_accum_steps="),
        ("nothing_like_it", ""),
    ],
)
def test_a_foreign_name_gets_ours_in_one_short_line(theirs, ours, monkeypatch):
    for way in (
        lambda: TrainerConfig(**{theirs: 1}),
        lambda: TrainerArgs(**{theirs: 1}),
        lambda: TrainerConfig.load({theirs: 1}),
        lambda: build(monkeypatch, f"--config.{theirs} 1"),
        lambda: Trainer(**{theirs: 1}),
    ):
        with pytest.raises(SettingError) as error:
            way()
        assert theirs in str(error.value)
        assert ours in str(error.value)
        assert len(str(error.value)) < 140


def test_a_model_in_the_first_place_is_told_its_keyword():
    with pytest.raises(TypeError, match=r"Trainer\(args, config, model=model\)"):
        Trainer(net(), TrainerConfig(), train_dataset=data())


def test_each_renamed_setting_exists():
    assert set(RENAMED.values()) <= TrainerConfig.__dataclass_fields__.keys()
    assert not RENAMED.keys() & {*TrainerConfig.__dataclass_fields__, *TrainerArgs.__dataclass_fields__}


def test_a_field_of_another_class_is_sent_home():
    for way in (lambda: TrainerConfig(grad_accum_steps=2), lambda: TrainerConfig.load({"grad_accum_steps": 2})):
        with pytest.raises(SettingError, match=r"^'grad_accum_steps' is a field of TrainerArgs.*steps=\.\.\.\)\.$"):
            way()
    with pytest.raises(SettingError, match=r"Use TrainerConfig\(epochs"):
        Trainer(model=net(), epochs=2)
    with pytest.raises(TypeError, match="Did you mean 'train_dataset'"):
        Trainer(model=net(), train_datset=data())


@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        ("--grad_acum_steps 4", "--grad_accum_steps"),
        ("--autoresume", "--auto_resume"),
        ("--continue_pth=somewhere", "--continue_path"),
        ("--lr 0.5", "--config.lr"),
        ("--batch-size=8", "--config.batch_size"),
        ("--epoch 3", "--config.epochs"),
        ("--confg.lr 0.5", "--config.lr"),
        ("--config_lr 0.5", "--config.lr"),
        ("--compile", "--config.compile"),
    ],
)
def test_a_flag_that_misses_ours_is_told_once(flags, meant, monkeypatch, warnings_of):
    build(monkeypatch, flags).fit()
    assert warnings_of() == [f"The trainer does not read {flags.split()[0].split('=')[0]}. Did you mean {meant}?"]


@pytest.mark.parametrize(
    "flags",
    [
        "--data here --seed 3 --model gpt2 --gpus 2 --config settings.yaml --config_path x --resume -- --lr 0.5",
        "--lr 1e-3 --epochs 1 --batch-size 32 --device cpu --optimizer adam --output_path output/",
        "--precision medium --shuffle sometimes.txt --branch main --dry_run --epochs all",
        "--config.lr 0.5 --lr 0.5",
    ],
)
def test_the_scripts_own_flags_give_no_warning(flags, monkeypatch, warnings_of):
    build(monkeypatch, flags)
    assert warnings_of() == []


def test_a_flag_that_the_script_has_put_into_its_own_objects_gives_no_warning(monkeypatch, warnings_of):
    model = net()
    own = {"optimizer": torch.optim.SGD(model.parameters(), lr=0.5), "train_loader": DataLoader(data(), 8)}
    build(
        monkeypatch,
        "--lr 0.5 --batch_size 8 --optimizer sgd --output_path there",
        model=model,
        output_path="there",
        **own,
    )
    assert warnings_of() == []


@pytest.mark.parametrize(
    ("name", "advice"), [("learning_rate", "TrainerConfig(lr"), ("grad_accum_steps", "TrainerArgs(")]
)
def test_an_attribute_that_is_no_setting_is_told(name, advice, monkeypatch, warnings_of):
    config = TrainerConfig()
    setattr(config, name, 4)
    config.notes = "the script's own"
    build(monkeypatch, config=config)
    (warning,) = warnings_of()
    assert f"config.{name}. Use {advice}" in warning
