"""Names from other trainers, and flags that miss ours."""

import dataclasses

import pytest
import torch
from torch.utils.data import DataLoader

from tests.kit import Gan, data, net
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
        ("bf16", "precision='bf16'"),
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
    assert set(RENAMED.values()) <= {*TrainerConfig.__dataclass_fields__, *TrainerArgs.__dataclass_fields__}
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
        "--precision medium --shuffle sometimes.txt --epochs all",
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
    ("name", "advice"),
    [("learning_rate", "lr="), ("grad_accum_steps", "TrainerArgs"), ("warmup_steps", "lr_scheduler")],
)
def test_an_attribute_under_another_trainers_name_is_refused(name, advice, monkeypatch):
    config = TrainerConfig()
    setattr(config, name, 4)
    with pytest.raises(SettingError, match=f"config.{name}. Use .*{advice}"):
        build(monkeypatch, config=config)


def test_attributes_and_fields_that_the_script_reads_are_its_own(monkeypatch, warnings_of):
    config = dataclasses.make_dataclass("Own", [("max_steps", int, 7)], bases=(TrainerConfig,))()
    config.notes, config.tokenizer, config.learning_rate = "the script's own", "gpt2", 0.5
    model = net()
    build(monkeypatch, "--config.max_steps 9", config, model=model, optimizer=torch.optim.SGD(model.parameters(), 0.5))
    assert warnings_of() == []


def own_parts():
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    return {"model": model, "optimizer": optimizer, "lr_scheduler": schedule, "train_loader": DataLoader(data(), 8)}


@pytest.mark.parametrize(
    ("flags", "job"),
    [
        ("--config.optimizer adamw", own_parts),
        ("--config.optimizer_params.momentum 0.5", own_parts),
        ("--config.weight_decay_on matrices", own_parts),
        ("--config.lr_scheduler WarmupCosine", own_parts),
        ("--config.lr_scheduler_params.gamma 0.5", own_parts),
        ("--config.batch-size 4", own_parts),
        ("--config.batch_size 32", own_parts),
        ("--config.shuffle true", own_parts),
        ("--config.drop_last true", own_parts),
        ("--config.optimizer adamw", lambda: {"model": Gan(), "task": None}),
        ("--config.optimizer_params.momentum 0.1", lambda: {"model": Gan(), "task": None}),
        ("--config.lr_scheduler_params.gamma 0.5", dict),
        ("--config.scheduler_after_epoch false", dict),
        ("--config.precision fp32 --config.mixed_precision true", dict),
        ("--config.lr 0.5 --config.lr_scheduler OneCycleLR --config.lr_scheduler_params.max_lr 0.1", dict),
    ],
)
def test_a_flag_that_would_change_the_weights_and_does_not_is_refused(flags, job, monkeypatch):
    with pytest.raises(SettingError, match=r"--config\..* has no effect"):
        build(monkeypatch, flags, **job())


@pytest.mark.parametrize(
    "flags",
    [
        "--config.optimizer sgd --config.optimizer_params.momentum 0.9 --config.lr_scheduler step_lr",
        "--config.batch_size 8 --config.shuffle false --config.scheduler_after_epoch false --config.precision bf16",
    ],
)
def test_a_flag_whose_value_is_in_force_is_accepted(flags, monkeypatch, warnings_of):
    build(monkeypatch, flags, **own_parts())
    assert warnings_of() == []


def test_an_idle_flag_that_changes_no_weight_is_only_told(monkeypatch, warnings_of):
    build(monkeypatch, "--config.num_loader_workers 2", **own_parts())
    assert ["--config.num_loader_workers has no effect" in each for each in warnings_of()] == [True]
