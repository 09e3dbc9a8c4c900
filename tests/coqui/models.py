"""Small models written as Coqui's users write theirs. Ten samples in batches of four make three steps an epoch."""

from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader

from trainer import Trainer, TrainerArgs, TrainerConfig, TrainerModel

_values = torch.randn(14, 5, generator=torch.Generator().manual_seed(3))
SAMPLES = [{"x": row[:4], "y": row[4:]} for row in _values]
TRAIN, HELD_OUT = SAMPLES[:10], SAMPLES[10:]


def batches(samples=TRAIN, size=4):
    return list(DataLoader(samples, batch_size=size, generator=torch.Generator()))


def layers(*sizes, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(*sizes[:2]), nn.Tanh(), nn.Linear(*sizes[1:]))


def settings(cls=TrainerConfig, **changes):
    usual = {"epochs": 1, "batch_size": 4, "eval_batch_size": 4, "optimizer": "SGD", "lr": 0.1}
    return cls(**{**usual, "dashboard_logger": "none", "progress": False, **changes})


def job(model, config=None, args=(), **given):
    data = {"train_samples": TRAIN, "eval_samples": HELD_OUT}
    return Trainer(TrainerArgs(**dict(args)), config or settings(), "runs", model=model, **{**data, **given})


def fitted(model, config=None, args=(), **given):
    trainer = job(model, config, args, **given)
    trainer.fit()
    return trainer


def stop_at(step):
    """Keywords for a job that stops with a checkpoint after this step."""
    return {"callbacks": {"on_train_step_end": lambda t: t.request_stop() if t.total_steps_done == step else None}}


def same(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=tolerance, atol=tolerance)


def tags(folder, kind):
    return set(EventAccumulator(str(Path(folder))).Reload().Tags()[kind])


class Voice(TrainerModel):
    """In the 0.4 style. As in TTS, training never goes through `forward`."""

    def __init__(self):
        super().__init__()
        self.net = layers(4, 6, 1)

    def forward(self, x):
        raise AssertionError("the trainer must not call forward")

    def get_data_loader(self, config, *, is_eval=True, samples=None, verbose=False):
        return DataLoader(samples, batch_size=config.eval_batch_size if is_eval else config.batch_size)

    def get_criterion(self):
        return nn.MSELoss()

    def train_step(self, batch, criterion):
        predicted = self.net(batch["x"])
        return {"predicted": predicted}, {"loss": criterion(predicted, batch["y"])}


def by_hand(model, data, optimizer=None, after_step=lambda: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in data:
        Voice.train_step(model, batch, nn.MSELoss())[1]["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()
    return model


class Adversarial(Voice):
    """Like TTS's GAN: the critic's step runs the generator and keeps the graph, and the critic may start late."""

    def __init__(self, critic_starts=0):
        super().__init__()
        self.critic, self.critic_starts, self.step = layers(1, 3, 1, seed=1), critic_starts, 0

    def get_criterion(self):
        return [nn.MSELoss(), nn.L1Loss()]

    def get_optimizer(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1, momentum=0.5) for part in (self.critic, self.net)]

    def on_train_step_start(self, trainer):
        self.step = trainer.total_steps_done

    def train_step(self, batch, criterion, optimizer_idx):
        if optimizer_idx == 1:
            return {"fake": self.fake}, {"loss": criterion(self.critic(self.fake), batch["y"])}
        self.fake = self.net(batch["x"])
        if self.step < self.critic_starts:
            return {}, {}
        score = self.critic(self.fake.detach())
        return {"score": score}, {"loss": criterion(score, batch["y"])}


def adversarial_by_hand(model, windows):
    """Each optimizer sees only its own loss, and steps as soon as it has had a window's last batch."""
    optimizers, criteria = model.get_optimizer(), Adversarial.get_criterion(model)
    for window in windows:
        for batch in window:
            share = len(batch["x"]) / sum(len(each["x"]) for each in window)
            for index, optimizer in enumerate(optimizers):
                if losses := Adversarial.train_step(model, batch, criteria[index], index)[1]:
                    (losses["loss"] * share).backward(inputs=optimizer.param_groups[0]["params"])
                if batch is window[-1]:
                    optimizer.step()
                    optimizer.zero_grad()
            model.step += 1
    return model
