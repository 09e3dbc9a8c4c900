"""A GAN on scikit-learn's digits: a custom `optimize` with accumulation, and sample images in TensorBoard."""

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import TensorDataset

from trainer import Trainer, TrainerArgs, TrainerConfig, TrainerModel


class Gan(TrainerModel):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 64), nn.Sigmoid())
        self.critic = nn.Sequential(nn.Linear(64, 256), nn.LeakyReLU(0.2), nn.Linear(256, 1))

    def get_optimizer(self):
        return [torch.optim.Adam(part.parameters(), 1e-3, (0.5, 0.999)) for part in (self.critic, self.generator)]

    def optimize(self, batch, trainer):
        real, steps = batch[0], trainer.grad_accum_steps
        fake = self.generator(torch.randn(len(real), 16, device=self.device))

        critic_loss = softplus(-self.critic(real)).mean() + softplus(self.critic(fake.detach())).mean()
        self.scaled_backward(critic_loss / steps, trainer)

        self.critic.requires_grad_(False)  # or this loss would add to the critic's pending gradients
        generator_loss = softplus(-self.critic(fake)).mean()
        self.scaled_backward(generator_loss / steps, trainer)
        self.critic.requires_grad_(True)

        if (trainer.total_steps_done + 1) % steps == 0:
            for optimizer in trainer.optimizer:
                optimizer.step()
                optimizer.zero_grad()
        return {"fake": fake}, {"loss_critic": critic_loss, "loss_generator": generator_loss}

    def train_log(self, batch, outputs, logger, steps):
        figure = Figure(figsize=(8, 1.2))
        figure.add_subplot(xticks=[], yticks=[]).imshow(
            torch.hstack([*outputs["fake"][:8].detach().view(-1, 8, 8)]).cpu()
        )
        logger.train_figures(steps, {"samples": figure})


torch.manual_seed(0)
digits = TensorDataset(torch.tensor(load_digits().data / 16, dtype=torch.float32))
config = TrainerConfig(run_name="gan", epochs=100, log_model_step=500, print_step=500)
Trainer(TrainerArgs(grad_accum_steps=2), config, model=Gan(), train_dataset=digits).fit()
