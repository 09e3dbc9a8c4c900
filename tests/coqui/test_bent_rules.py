"""What TTS's models do that a stricter trainer would break."""

import copy
import importlib
import json
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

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
    stop_at,
)
from trainer import TrainerConfig
from trainer.hooks import EMAHook


def continued(make_model, make_config, step, **given):
    """A run that was stopped and continued, after checking that it equals an unbroken one."""
    unbroken = fitted(make_model(), make_config(), **given)
    run = fitted(make_model(), make_config(), **given, **stop_at(step)).output_path
    trainer = fitted(make_model(), make_config(), {"continue_path": str(run)}, **given)
    same(trainer.model, unbroken.model)
    assert trainer.history == unbroken.history
    return trainer


class Initialising(Voice):
    """Like GlowTTS: the first batches set a parameter from the data, and give no loss."""

    def on_train_step_start(self, trainer):
        self.is_initialising = trainer.total_steps_done < 4

    def train_step(self, batch, criterion):
        if self.is_initialising and self.training:
            self.net[2].bias.data.copy_(batch["y"].mean(0))
            return None, None
        return super().train_step(batch, criterion)


@pytest.mark.parametrize("stop", [2, 5])
def test_steps_without_a_loss_are_counted_even_for_a_whole_epoch(stop):
    trainer = continued(Initialising, lambda: settings(epochs=2), stop)
    expected = Voice()
    expected.net[2].bias.data.copy_(batches()[0]["y"].mean(0))
    same(trainer.model, by_hand(expected, batches()[1:]))
    assert trainer.total_steps_done == 6 and "loss" not in trainer.history[0]["train"]


def test_an_optimizer_that_sits_out_is_still_called():
    trainer = continued(lambda: Adversarial(critic_starts=4), lambda: settings(epochs=2), 2)
    same(trainer.model, adversarial_by_hand(Adversarial(critic_starts=4), [[batch] for batch in batches() * 2]))
    assert ["loss_0" in entry["train"] for entry in trainer.history] == [False, True]


def test_accumulation_keeps_the_generators_gradients_out_of_the_critic():
    model = fitted(Adversarial(), settings(epochs=2), {"grad_accum_steps": 2}).model
    same(model, adversarial_by_hand(Adversarial(), [batches()[:2], batches()[2:]] * 2))


def test_weights_are_averaged_although_the_model_cannot_be_copied():
    trainer = fitted(Adversarial(), settings(run_eval=False), hooks=[EMAHook(0.5)])
    with pytest.raises(RuntimeError, match="deepcopy"):
        copy.deepcopy(trainer.model)
    reference = Adversarial()
    average = {name: each.detach().clone() for name, each in reference.named_parameters()}
    for count in (1, 2, 3):
        after = adversarial_by_hand(Adversarial(), [[batch] for batch in batches()[:count]])
        average = {name: (average[name] + each.detach()) / 2 for name, each in after.named_parameters()}
    torch.testing.assert_close(torch.load(trainer.output_path / "best_model.pth", weights_only=True)["model"], average)


def test_layers_may_be_frozen_after_the_start():
    class Freezing(Voice):
        def on_epoch_start(self, trainer):
            self.net[0].requires_grad_(trainer.epochs_done != 1)

    expected = Voice()
    for epoch in range(3):
        expected.net[0].requires_grad_(epoch != 1)
        by_hand(expected, batches())
    same(continued(Freezing, lambda: settings(epochs=3, grad_clip=1e6), 4).model, expected)


class TwoInOne:
    """Like Capacitron's: not a torch optimizer, and its state is a list."""

    def __init__(self, model):
        self.main, self.side = torch.optim.Adam(model.net.parameters(), 0.1), torch.optim.SGD([model.beta], 0.1, 0.9)
        self.param_groups = self.main.param_groups

    def step(self):
        self.param_groups = self.main.param_groups
        self.main.step()

    def zero_grad(self):
        self.main.zero_grad(set_to_none=False)
        self.side.zero_grad(set_to_none=False)

    def state_dict(self):
        return [self.main.state_dict(), self.side.state_dict()]

    def load_state_dict(self, states):
        self.main.load_state_dict(states[0])
        self.side.load_state_dict(states[1])


class Constrained(Voice):
    def __init__(self):
        super().__init__()
        self.beta = nn.Parameter(torch.ones(()))

    def get_optimizer(self):
        return TwoInOne(self)

    def train_step(self, batch, criterion):
        outputs, losses = super().train_step(batch, criterion)
        side = (self.beta - losses["loss"].detach()).square()
        return outputs, {"loss": losses["loss"] * self.beta.item(), "side": side}

    def before_backward_pass(self, loss_dict, optimizer):
        loss_dict["side"].backward()
        optimizer[0].side.step()
        optimizer[0].zero_grad()

    def before_gradient_clipping(self):
        nn.utils.clip_grad_norm_(self.net.parameters(), 0.1)


def test_an_optimizer_of_the_models_own_steps_inside_before_backward_pass():
    expected = Constrained()
    optimizer = expected.get_optimizer()
    for batch in batches() * 2:
        losses = expected.train_step(batch, nn.MSELoss())[1]
        expected.before_backward_pass(losses, [optimizer])
        losses["loss"].backward()
        expected.before_gradient_clipping()
        optimizer.step()
    same(continued(Constrained, lambda: settings(epochs=2), 2).model, expected)


def test_a_cache_in_an_optimizers_group_is_no_change_of_settings():
    class Caching(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["cache"].append(1)
            super().step()

    class Model(Voice):
        def get_optimizer(self):
            return Caching([{"params": self.parameters(), "cache": []}], lr=0.1)

    assert continued(Model, settings, 2).optimizer[0].param_groups[0]["cache"] == [1, 1, 1]


@dataclass
class GradualConfig(TrainerConfig):
    r: int = 3


class Gradual(Voice):
    """Like Tacotron: `config.r` sizes a layer, and each epoch then lowers it and the batch size by the step count."""

    def __init__(self):
        super().__init__()
        self.r, self.sizes = 3, []

    def on_epoch_start(self, trainer):
        steps = trainer.total_steps_done
        self.r, trainer.config.batch_size = (3, 4) if steps < 3 else (2, 3) if steps < 4 else (1, 5)
        trainer.config.r = self.r

    def get_data_loader(self, config, *, is_eval, samples, verbose):
        tagged = [{**each, "r": config.r} for each in samples]
        return super().get_data_loader(config, is_eval=is_eval, samples=tagged)

    def train_step(self, batch, criterion):
        assert batch["r"][0] == self.r, "the loader is stale"
        outputs, losses = super().train_step(batch, criterion)
        return outputs, {"loss": losses["loss"] * self.r}


def gradual_by_hand():
    model = Voice()
    for r, size in [(3, 4), (2, 3), (1, 5)]:
        by_hand(model, batches(size=size), torch.optim.SGD(model.parameters(), lr=0.1 * r))
    return model


@pytest.mark.parametrize("stop", [3, 5, 7])
def test_loaders_are_rebuilt_and_a_continued_epoch_keeps_its_stage(stop):
    trainer = continued(Gradual, lambda: settings(GradualConfig, epochs=3), stop)
    same(trainer.model, gradual_by_hand(), tolerance=1e-5)


def test_a_run_that_failed_in_its_evaluation_finds_the_epochs_stage_again():
    def fail(trainer):
        if trainer.epochs_done == 1:
            raise OSError("the disk with the evaluation data is gone")

    trainer = job(Gradual(), settings(GradualConfig, epochs=3), callbacks={"before_valid": fail})
    with pytest.raises(OSError, match="is gone"):
        trainer.fit()
    again = fitted(Gradual(), settings(GradualConfig, epochs=3), {"continue_path": str(trainer.output_path)})
    assert again.history == fitted(Gradual(), settings(GradualConfig, epochs=3)).history


def test_config_json_still_builds_the_model_and_the_checkpoint_has_the_current_value():
    run = fitted(Gradual(), settings(GradualConfig, epochs=3)).output_path
    assert json.loads((run / "config.json").read_text())["r"] == 3
    assert torch.load(run / "checkpoint_9.pth", weights_only=True)["config"]["r"] == 1


def test_each_modules_own_mode_survives_an_evaluation_within_the_epoch():
    modes = []

    class PartlyFrozen(Voice):
        def on_train_epoch_start(self, trainer):
            assert self.training
            self.eval()
            self.net[2].train()

        def on_train_step_start(self, trainer):
            modes.append((self.net[0].training, self.net[2].training))

    fitted(PartlyFrozen(), settings(epochs=2, run_eval_steps=1))
    assert modes == [(False, True)] * 6


def test_weights_are_restored_between_the_two_init_events():
    class Reinitialising(Voice):
        def on_init_start(self, trainer):
            nn.init.zeros_(self.net[0].weight)

        def on_init_end(self, trainer):
            nn.init.zeros_(self.net[2].weight)

    source = fitted(Voice())
    trainer = job(Reinitialising(), args={"restore_path": source.last_checkpoint})
    assert trainer.model.net[0].weight.equal(source.model.net[0].weight) and not trainer.model.net[2].weight.any()
    assert trainer.total_steps_done == 0


def test_a_test_run_may_add_and_remove_submodules():
    class Growing(Voice):
        def test_run(self, trainer):
            self.decoder = nn.Linear(1, 1)
            self.output = self.decoder(self.net(HELD_OUT[0]["x"]))
            del self.decoder

    same(fitted(Growing(), settings(epochs=2), hooks=[EMAHook(0.5)]).model, by_hand(Voice(), batches() * 2))


def test_a_late_import_that_draws_a_number_does_not_shift_a_continued_run(monkeypatch, tmp_path):
    # librosa imports rich when it loads its first clip, and rich then draws from `random`.
    Path("rich").mkdir()
    Path("rich/__init__.py").touch()
    Path("rich/style.py").write_text("import random\nrandom.getrandbits(24)\n")
    monkeypatch.syspath_prepend(tmp_path)

    class Cropping(Voice):
        def __init__(self):
            super().__init__()
            for name in ("rich", "rich.style"):  # as in a new process
                sys.modules.pop(name, None)

        def format_batch(self, batch):
            importlib.import_module("rich.style")
            return {**batch, "x": batch["x"] * random.random()}

    real = {name: sys.modules[name] for name in ("rich", "rich.style") if name in sys.modules}
    try:
        assert continued(Cropping, settings, 1).total_steps_done == 3
    finally:
        del sys.modules["rich"], sys.modules["rich.style"]
        sys.modules.update(real)


SHARDING_ITSELF = """
import torch
from torch.utils.data import DataLoader, SequentialSampler
from tests.coqui.models import Adversarial, fitted
from trainer.torch import DistributedSamplerWrapper
from trainer.utils import distributed

class Model(Adversarial):
    def get_data_loader(self, config, *, is_eval, samples, verbose):
        assert distributed.is_dist_avail_and_initialized()
        torch.distributed.barrier()
        return DataLoader(samples, batch_size=2, sampler=DistributedSamplerWrapper(SequentialSampler(samples)))

model, rank = fitted(Model()).model, distributed.get_rank()
torch.save((model.state_dict(), distributed.reduce_tensor(torch.tensor(rank), 2)), f"rank_{rank}.pt")
"""


@pytest.mark.slow
@pytest.mark.preloaded
def test_a_loader_that_shards_itself_is_not_sharded_again():
    Path("train.py").write_text(SHARDING_ITSELF)
    subprocess.run([sys.executable, "-m", "trainer.distribute", "--nproc", "2", "--script", "train.py"], check=True)
    (first, mean_rank), (second, _) = (torch.load(f"rank_{rank}.pt", weights_only=True) for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(
        first, adversarial_by_hand(Adversarial(), [[each] for each in batches(TRAIN)]).state_dict()
    )
    assert mean_rank == 0.5
