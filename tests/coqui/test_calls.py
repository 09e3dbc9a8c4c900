"""What a model's methods are given, and in which order: in the style of Coqui's trainer 0.4, and in that of 0.3."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.coqui.models import (
    HELD_OUT,
    TRAIN,
    Adversarial,
    Voice,
    adversarial_by_hand,
    batches,
    by_hand,
    fitted,
    job,
    same,
    settings,
)
from trainer import Trainer, TrainerArgs, TrainerConfig
from trainer.callbacks import CALLBACK_NAMES
from trainer.logging import BaseDashboardLogger


def recording(base, names):
    """A subclass that notes each call of these methods in `calls`, and its last arguments in `given`."""

    def noted(name):
        def method(self, *args, **kwargs):
            self.calls.append(name)
            self.given[name] = args or kwargs
            return getattr(base, name)(self, *args, **kwargs)

        return method

    return type("Recording", (base,), {"calls": [], "given": {}, **{name: noted(name) for name in names}})


def test_the_order_of_calls():
    start = ["get_criterion", "get_optimizer", "get_scheduler", "on_init_start", "on_init_end"]
    formats = ["format_batch", "format_batch_on_device"]
    step = ["on_train_step_start", *formats, "train_step", "before_backward_pass", "before_gradient_clipping"]
    evaluation = [*formats, "eval_step", "train_step", "eval_log", "test_run", "test_log", "on_epoch_end"]
    first_epoch = [
        *("on_epoch_start", "get_data_loader", "on_train_epoch_start"),
        *(*step, "train_log", "on_train_step_end", *step, "on_train_step_end"),
        *("on_train_epoch_end", "get_data_loader", *evaluation),
    ]
    second_epoch = [name for name in first_epoch if name not in ("get_data_loader", "train_log")]
    model = recording(Voice, {*start, *first_epoch})()
    trainer = fitted(model, settings(epochs=2, batch_size=5))
    assert model.calls == start + first_epoch + second_epoch
    assert model.given["get_data_loader"] == {
        **{"config": trainer.config, "is_eval": True},
        **{"samples": HELD_OUT, "verbose": True},
    }
    assert model.given["get_scheduler"] == ([trainer.optimizer[0]],) and model.given["test_run"] == (trainer,)
    assert model.given["before_backward_pass"][1] == [trainer.optimizer[0]]
    assert [model.given[name][-1] for name in ("train_log", "eval_log", "test_log")] == [0, 4, 4]
    assert isinstance(model.given["eval_log"][2], BaseDashboardLogger)
    same(model, by_hand(Voice(), batches(size=5) * 2))


def test_events_go_to_the_model_then_criteria_optimizers_and_callbacks():
    heard = []

    def listening(base):
        return type("Listening", (base,), {"on_epoch_start": lambda self, trainer: heard.append(base.__name__)})

    model = listening(Voice)()
    parts = {"criterion": listening(nn.MSELoss)(), "optimizer": listening(torch.optim.SGD)(model.parameters())}
    fitted(model, **parts, callbacks={"on_epoch_start": lambda trainer: heard.append("callback")})
    assert heard == ["Voice", "MSELoss", "SGD", "callback"]


def test_counters_modes_and_the_best_model_as_hooks_see_them():
    seen = []

    def note(name):
        def listener(trainer):
            saved = trainer.best is not None
            seen.append((name, trainer.total_steps_done, trainer.epochs_done, saved))

        return listener

    class Modal(Voice):
        def eval_step(self, batch, criterion):
            assert not self.training and not torch.is_grad_enabled()
            return self.train_step(batch, criterion)

        def test_run(self, trainer):
            seen.append(("test_run", self.training, trainer.epochs_done))

    names = ("on_train_step_start", "on_train_step_end", "on_epoch_end")
    fitted(Modal(), settings(epochs=2, batch_size=10, test_delay_epochs=1), callbacks={n: note(n) for n in names})
    assert seen == [
        *((names[0], 0, 0, False), (names[1], 1, 0, False), (names[2], 1, 0, True)),
        *((names[0], 1, 1, True), (names[1], 2, 1, True), ("test_run", False, 1), (names[2], 2, 1, True)),
    ]


def test_an_interrupt_reaches_the_model_and_leaves_a_checkpoint():
    model = recording(Voice, CALLBACK_NAMES)()
    trainer = job(model, callbacks={"on_train_step_end": lambda trainer: os.kill(os.getpid(), signal.SIGINT)})
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        trainer.fit()
    assert model.calls[-1] == "on_keyboard_interrupt" and (Path(trainer.output_path) / "checkpoint_1.pth").exists()


def test_formatting_is_outside_autocast_and_the_step_inside():
    class Formatting(Voice):
        def get_data_loader(self, config, *, is_eval, samples, verbose):
            return DataLoader([[each["x"], each["y"]] for each in samples], batch_size=4)

        def format_batch(self, batch):
            return {"x": batch[0], "y": batch[1], "names": ["a"], "speaker": None, "scale": 0.5}

        def format_batch_on_device(self, batch):
            return {**batch, "autocast": torch.is_autocast_enabled(batch["x"].device.type)}

        def train_step(self, batch, criterion):
            assert [batch[key] for key in ("names", "speaker", "scale", "autocast")] == [["a"], None, 0.5, False]
            assert torch.is_autocast_enabled(batch["x"].device.type)
            return {"nothing": None}, {**super().train_step(batch, criterion)[1], "plain": 0.25}

    [entry] = fitted(Formatting(), settings(mixed_precision=True, precision="bf16")).history
    assert entry["train"]["plain"] == entry["eval"]["plain"] == 0.25


def test_not_implemented_from_any_depth_means_skip():
    def absent(self, *args):
        raise NotImplementedError

    names = ("get_optimizer", "get_lr", "get_scheduler", "train_log", "eval_log", "test_run", "test_log")
    model = type("Unfinished", (Voice,), {name: lambda self, *args: absent(self) for name in names})()
    fitted(model)
    same(model, by_hand(Voice(), batches()))


def test_several_optimizers_get_their_own_criterion_and_merged_outputs():
    class Logging(Adversarial):
        def get_scheduler(self, optimizer):
            return [None, torch.optim.lr_scheduler.ExponentialLR(optimizer[1], 0.5)]

        def eval_log(self, batch, outputs, logger, steps):
            self.logged = set(outputs)

    trainer = fitted(Logging())
    means = trainer.history[0]["eval"]
    assert trainer.model.logged == {"score_0", "fake_1"} and trainer.learning_rates == [0.1, 0.05]
    assert trainer.best["value"] == pytest.approx((means["loss_0"] + means["loss_1"]) / 2)
    same(trainer.model, adversarial_by_hand(Adversarial(), [[batch] for batch in batches()]))


def test_a_single_criterion_is_shared_by_the_optimizers():
    model = recording(Adversarial, [])()
    criterion, callers = nn.MSELoss(), []
    criterion.register_forward_hook(lambda module, inputs, output: callers.append(module))
    fitted(model, settings(run_eval=False), criterion=criterion)
    assert callers == [criterion] * 6


def test_one_optimizers_schedule_advances_after_each_epoch():
    config = settings(epochs=3, lr_scheduler="ExponentialLR", lr_scheduler_params={"gamma": 0.5})
    expected = Voice()
    for rate in (0.1, 0.05, 0.025):
        by_hand(expected, batches(), torch.optim.SGD(expected.parameters(), lr=rate))
    same(fitted(Voice(), config).model, expected)


def test_start_with_eval_uses_up_no_epoch_and_skip_train_epoch_evaluates_once():
    model = recording(Voice, ["eval_step"])()
    assert fitted(model, args={"start_with_eval": True}).total_steps_done == 3 and len(model.calls) == 2
    model = recording(Voice, ["eval_step"])()
    assert fitted(model, settings(epochs=5), {"skip_train_epoch": True}).total_steps_done == 0
    assert len(model.calls) == 1


def test_a_model_may_copy_every_setting_onto_itself():
    class Copying(Voice):
        @property
        def device(self):
            return self.net[0].weight.device

        def __init__(self, config):
            super().__init__()
            for key in config:
                setattr(self, key, config[key])

    config = settings()
    model = fitted(Copying(config), config).model
    assert isinstance(model.device, torch.device) and callable(model.compile) and model.batch_size == 4


def test_hooks_reach_loaders_the_folder_and_the_very_config():
    @dataclass
    class Speakers(TrainerConfig):
        speakers_file: str | None = None

    class Reaching(Voice):
        def on_init_start(self, trainer):
            self.first = len(trainer.get_train_dataloader(samples=trainer.train_samples, verbose=False))
            trainer.config.speakers_file = os.path.join(trainer.output_path, "speakers.pth")
            torch.save({"ann": 0}, trainer.config.speakers_file)
            trainer.config.save_json(os.path.join(trainer.output_path, "config.json"))

        def test_run(self, trainer):
            self.tested = trainer.get_eval_dataloader(trainer.eval_samples).dataset

    run = fitted(Reaching(), settings(Speakers)).output_path
    model, config = Reaching(), settings(Speakers, epochs=2)
    trainer = fitted(model, config, {"continue_path": str(run)})
    assert trainer.config is config and trainer.model is model and trainer.total_steps_done == 6
    assert (model.first, model.tested, config.speakers_file) == (3, HELD_OUT, str(run / "speakers.pth"))
    assert list(Path("runs").iterdir()) == [Path("runs", run.name)]


class Voice03(Voice):
    def __init__(self):
        super().__init__()
        self.given = {}

    def init_for_training(self):
        self.given["init_for_training"] = True

    def get_data_loader(self, config, assets, is_eval, samples, verbose, num_gpus, rank=None):
        self.given["get_data_loader"] = (assets, num_gpus, rank)
        return DataLoader(samples, batch_size=config.batch_size)

    def get_optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def get_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0)

    def before_backward_pass(self, loss_dict, optimizer):
        self.given["before_backward_pass"] = type(optimizer)

    def train_log(self, batch, outputs, logger, assets, steps):
        self.given["train_log"] = (assets, steps)

    def test_log(self, outputs, logger, assets, steps):
        self.given["test_log"] = (outputs, assets, steps)


def test_a_model_of_03_gets_assets_and_bare_objects():
    class Testing(Voice03):
        def test_run(self, assets):
            return assets["ap"]

        def on_init_start(self, trainer):
            by_name = trainer.get_train_dataloader(training_assets=None, samples=TRAIN[:4], verbose=False)
            self.given["lengths"] = len(by_name), len(trainer.get_eval_dataloader(assets, TRAIN, verbose=False))

    assets = {"ap": "audio processor"}
    model = fitted(Testing(), training_assets=assets).model
    assert model.given == {
        "init_for_training": True,
        "lengths": (1, 3),
        "get_data_loader": (assets, 1, 0),
        "before_backward_pass": torch.optim.SGD,
        "train_log": (assets, 0),
        "test_log": ("audio processor", assets, 3),
    }
    same(model, by_hand(Voice(), batches()))


@pytest.mark.parametrize(("test_samples", "expected"), [(None, HELD_OUT), (TRAIN[:2], TRAIN[:2])])
def test_03_falls_back_on_test_with_a_loader(test_samples, expected):
    class Testing(Voice03):
        def test_run(self, assets):
            raise NotImplementedError

        def test(self, assets, loader, outputs):
            return loader.dataset

    assert fitted(Testing(), test_samples=test_samples).model.given["test_log"][0] == expected


def test_03_loaders_for_each_purpose():
    class Separate(Voice03):
        def get_train_data_loader(self, config, assets, samples, verbose, num_gpus, rank):
            return DataLoader(samples, batch_size=5)

        def get_eval_data_loader(self, config, assets, samples, verbose, num_gpus):
            return DataLoader(samples, batch_size=1)

        def get_test_data_loader(self, config, assets, samples, verbose, num_gpus):
            return DataLoader(samples, batch_size=3)

        def test(self, assets, loader, outputs):
            return loader.batch_size

    trainer = fitted(Separate())
    assert (len(trainer.train_loader), len(trainer.eval_loader), trainer.model.given["test_log"][0]) == (2, 4, 3)


def test_03_gets_the_whole_list_of_criteria_and_a_list_of_outputs():
    class Adversarial03(Adversarial):
        def train_step(self, batch, criterion, optimizer_idx):
            return super().train_step(batch, criterion[optimizer_idx], optimizer_idx)

        def eval_log(self, batch, outputs, logger, assets, steps):
            self.logged = [set(each) for each in outputs]

    model = fitted(Adversarial03()).model
    assert model.logged == [{"score"}, {"fake"}]
    same(model, adversarial_by_hand(Adversarial(), [[batch] for batch in batches()]))


def test_training_assets_mark_03_only_where_no_signature_tells():
    class Unmarked(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = Voice().net

        def train_step(self, batch, criterion):
            return Voice.train_step(self, batch, criterion)

        def test_run(self, given):
            self.given = given

    class Ported(Unmarked):
        def eval_log(self, batch, outputs, logger, steps, prefix=""):
            self.steps = steps

    def given_to(model):
        parts = {"train_loader": batches(), "criterion": nn.MSELoss(), "training_assets": {"ap": 1}}
        Trainer(TrainerArgs(), settings(), model=model, **parts).fit()
        return model.given

    assert given_to(Unmarked()) == {"ap": 1} and isinstance(given_to(Ported()), Trainer)


@pytest.mark.parametrize("form", [lambda t: (t,), lambda t: (None, t), lambda t: (None, t, t.optimizer)])
def test_optimize_as_coquis_readme_writes_it(form):
    class Optimizing(Voice03):
        def optimize(self, batch, trainer):
            loss = trainer.criterion(self.net(batch["x"]), batch["y"])
            self.scaled_backward(loss, *form(trainer))
            trainer.optimizer.step()
            trainer.optimizer.zero_grad()
            return {}, {"loss": loss}

    same(fitted(Optimizing()).model, by_hand(Voice(), batches()))
