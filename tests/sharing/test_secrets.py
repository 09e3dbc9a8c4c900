"""No secret leaves the run folder, whatever it is called and wherever in the settings it stands."""

import dataclasses
import inspect
import random
import shutil
import string
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import yaml

from tests.kit import data, fit, net, same
from tests.sharing.local_hub import TOKEN
from trainer import Classifier, Trainer, TrainerArgs, TrainerConfig, cli
from trainer.checkpoints.provenance import Provenance, without_private_words
from trainer.hooks import LambdaHook
from trainer.logging import BaseDashboardLogger
from trainer.settings.privacy import REMOVED, TEXT_ARGUMENTS, without_secrets

JOB = {"task": Classifier(), "train_dataset": data()}


def files_under(*folders):
    return {str(path): path.read_bytes() for each in folders for path in Path(each).rglob("*") if path.is_file()}


def leaks(files, secrets):
    assert files
    return [(name, each) for name, content in files.items() for each in secrets if each.encode() in content]


@dataclass
class Service:
    login: str
    retries: int = 3
    region: str = field(default="north", metadata={"publish": True})


class Keeping(BaseDashboardLogger):
    """Keeps what it is sent in the folder `sent`."""

    def add_config(self, config):
        Path("sent").mkdir(exist_ok=True)
        Path("sent/config.txt").write_text(repr(vars(config)))

    def add_artifact(self, file_or_dir, name, artifact_type, aliases=None):
        shutil.copy(file_or_dir, "sent")


@pytest.mark.parametrize("seed", range(3))
def test_text_under_any_name_stays_in_the_run_folder(seed, hub, monkeypatch):
    draw, secrets = random.Random(seed), []

    def word():
        return "".join(draw.choices(string.ascii_lowercase, k=9))

    def secret():
        secrets.append(word())
        return secrets[-1]

    values = [secret(), [secret()], (1, secret()), {word(): {word(): secret()}}, [{word(): secret()}], Path(secret())]
    values += [Service(secret()), [Service(secret())], {f"https://me:{secret()}@host/set": 0.5}]
    own = [(word(), object, field(default_factory=lambda each=each: each)) for each in values]
    service = Service(secret())
    own += [("service", Service, field(default_factory=lambda: service)), ("width", int, 8)]
    own += [("source", str, field(default=f"s3://me:{secret()}@set/a?sig={secret()}", metadata={"publish": True}))]
    own += [("typed", str, ""), ("optimizer", str, "sgd")]
    cls = dataclasses.make_dataclass("Config", own, bases=(TrainerConfig,))
    arguments = {"lr_scheduler_params": {"mode": "max", word(): secret(), "patience": 2}}
    command = [secret(), "--config.typed", secret(), f"--{word()}={secret()}", f"-p{secret()}", f"a.b={secret()}"]
    monkeypatch.setattr("sys.argv", ["train.py", *command])
    dataset = data()
    dataset.config = {word(): secret(), "size": 22}

    def job(config, **args):
        given = JOB | {"train_dataset": dataset, "dashboard_logger": ["tensorboard", Keeping()]}
        return Trainer(TrainerArgs(**args), config, model=net(), **given)

    trainer = job(cls(epochs=1, log_model_step=1, **arguments))
    trainer.fit()
    trainer.save("saved")
    trainer.push_to_hub("m")
    assert cli.main(["export", str(trainer.output_path), "by-command"]) == 0

    events = {name: each for name, each in files_under(trainer.output_path).items() if "tfevents" in name}
    for files in (files_under("saved", "by-command", "sent"), hub.repositories["tester/m"].files, events):
        assert leaks(files, secrets) == []
    shared = yaml.safe_load(Path("saved/train/train_config.yaml").read_text())
    assert (shared["width"], shared["source"], shared["optimizer"]) == (8, "s3://set/a", "sgd")
    assert shared["service"] == {"retries": 3, "region": "north"}
    assert shared["lr_scheduler_params"] == {"mode": "max", "patience": 2}

    monkeypatch.setattr("sys.argv", ["train.py"])
    assert job(cls(epochs=1, **arguments), continue_path=str(trainer.output_path)).config.typed == command[2]
    same(job(cls(epochs=1, **arguments), continue_path="sent/checkpoint_1.pth").model, trainer.model)


SECRETS = {
    **dict.fromkeys(["token", "hf_token", "apiKey", "db-password", "client_secret", "aws_access_key_id"], "sesame"),
    **dict.fromkeys(["wandb_key", "slack_token", "comet_key", "db_pass", "github_pat"], "0f3A9c71b2D4"),
    "credentials": {"id": "sesame"},
    "headers": {"Authorization": "sesame"},
    "note": "with hf_" + "sesameA1" * 4,
    "database": "Server=db;Password=sesame;",
    "alerts": "https://hooks.slack.com/services/T0/B0/sesame",
    "mirror": "https://me:sesame@host/a",
}
NEEDED = {
    "model": "vits",
    "text_key": "normalized_text",
    "image_token": "<image_soft_token>",
    "pad_token": "endoftext",
    "word_delimiter_token": "|",
    "low_pass": "butterworth",
    "tokenizer": "sk-learn-compatible-tokenizer",
    "id2label": {"0": "password", "secret": "a"},
    "characters": {"characters": "abc?://@", "pad": "_"},
}


def test_a_config_that_is_also_the_models_still_loads(hub):
    own = [(name, dict, field(default_factory=dict)) for name in ("hidden", "needed")] + [("copied", str, "")]
    cls = dataclasses.make_dataclass("Config", own, bases=(TrainerConfig,))
    model = net()
    model.config = cls(epochs=1, dashboard_logger="none", hidden=SECRETS, needed=NEEDED, copied=TOKEN)
    trainer = Trainer(None, model.config, model=model, **JOB)
    trainer.save("saved")
    trainer.push_to_hub("m", token=TOKEN)

    pushed = hub.repositories["tester/m"].files
    assert leaks(files_under("saved") | pushed, ["sesame", "0f3A9c71b2D4"]) == leaks(pushed, [TOKEN]) == []
    for name in ("config.json", "train/train_config.yaml"):
        assert cls.load(yaml.safe_load(pushed[name])).needed == NEEDED


def test_every_text_argument_of_torchs_optimizers_and_schedules_is_known():
    classes = [*vars(torch.optim).values(), *vars(torch.optim.lr_scheduler).values()]
    classes = [each for each in classes if inspect.isclass(each) and each.__module__.startswith("torch.optim")]
    arguments = [each for cls in classes for each in inspect.signature(cls.__init__).parameters.values()]
    texts = {each.name for each in arguments if isinstance(each.default, str) or str(each.annotation)[:3] == "str"}
    assert "mode" in texts and texts <= set(TEXT_ARGUMENTS)


def test_a_command_keeps_what_is_no_secret():
    Path("data").mkdir()
    kept = [
        "train.py",
        "--data",
        "data",
        "--layers",
        "2",
        "-3",
        "--fast",
        "--config.run_name",
        "a",
        "--amp=true",
        "n=1",
    ]
    assert without_private_words(kept) == kept
    given = ["train.py", "--password", "1234", "--config.optimizer_params", '{"a": "b"}', "YWJj==", "--key=abc"]
    expected = ["train.py", "--password", REMOVED, "--config.optimizer_params", REMOVED, REMOVED, f"--key={REMOVED}"]
    assert without_private_words(given) == expected
    earlier = Provenance()
    earlier.load_state_dict([{"command_line": given}])
    assert earlier.state_dict() == [{"command_line": expected}]


def test_a_token_on_the_command_line_is_in_no_file_of_the_run_and_no_warning(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["train.py", "--login", "sesame"])
    spoil = LambdaHook(after_backward=lambda t: t.total_steps_done == 2 and t.model[0].weight.grad.fill_(torch.nan))
    trainer = fit(net(), **JOB, hooks=[spoil])
    printed = "".join(capsys.readouterr())
    assert "trainer replay" in printed and "sesame" not in printed
    assert leaks(files_under(trainer.output_path), ["sesame"]) == []


def test_a_checkpoint_with_nothing_to_hold_back_is_sent_as_it_is():
    trainer = fit(net(), **JOB, log_model_step=1, dashboard_logger=Keeping())
    assert Path("sent/checkpoint_6.pth").read_bytes() == Path(trainer.last_checkpoint).read_bytes()


def test_an_optimizers_own_settings_lose_their_secrets():
    trainer = fit(net(), **JOB)
    trainer.optimizer.param_groups[0] |= {"api_key": "sesame", "name": "body"}
    trainer.save("saved")
    [group] = torch.load("saved/train/optimizer.pt")["param_groups"]
    assert (group["api_key"], group["name"]) == (REMOVED, "body")
    assert without_secrets(NEEDED) == NEEDED
