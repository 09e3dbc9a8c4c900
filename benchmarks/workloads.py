"""The jobs that every contestant runs. The data is random, in the shape of the real thing."""

from dataclasses import dataclass

import padded
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(1000, 128), nn.Parameter(torch.zeros(64, 128))
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(2))
        self.head = nn.Linear(128, 10)

    def forward(self, tokens):
        hidden = self.tokens(tokens) + self.places
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden.mean(1))


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(64, 256), nn.LeakyReLU(0.2), nn.Linear(256, 1))
        self.generator = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 64))

    def loss(self, real, index):
        if index == 1:
            return F.softplus(-self.critic(self.fake)).mean()
        self.fake = self.generator(torch.randn(len(real), 16, device=real.device))
        return F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(self.fake.detach())).mean()


@dataclass
class Job:
    model: nn.Module
    data: TensorDataset
    batch_size: int
    epochs: int
    device: str

    @property
    def is_gan(self):
        return isinstance(self.model, Gan)

    def loader(self, **options):
        return DataLoader(self.data, self.batch_size, **(options or {"shuffle": True}))

    def optimizers(self):
        parts = [self.model.critic, self.model.generator] if self.is_gan else [self.model]
        return [torch.optim.Adam(part.parameters(), lr=1e-3) for part in parts]

    def loss(self, batch, index=0):
        return self.model.loss(batch[0], index) if self.is_gan else F.cross_entropy(self.model(batch[0]), batch[1])


def gpt2_with_adapter():
    """It has the size of distilgpt2."""
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    adapter = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return get_peft_model(GPT2LMHeadModel(GPT2Config(n_layer=6)), adapter)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.path = nn.Sequential(
            *(normed(inputs, width, 1), nn.ReLU()),
            *(normed(width, width, 3, stride), nn.ReLU()),
            normed(width, 4 * width, 1),
        )
        self.short_cut = nn.Identity() if inputs == 4 * width else normed(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return F.relu(self.path(x) + self.short_cut(x))


def normed(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


def resnet50():
    layers, inputs = [normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if block == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))


def make_job(name, device="cpu", scale=1.0):
    torch.manual_seed(0)
    if name in padded.NAMES:
        return padded.make_padded_job(name, device, scale)
    if name == "lora":
        model, inputs, batch_size, epochs = gpt2_with_adapter(), torch.randint(50257, (int(2 * 30 * scale), 32)), 2, 1
    elif name == "convnet":  # the layers of examples/train_mnist.py
        model = nn.Sequential(
            *(nn.Conv2d(1, 32, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(64), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10)),
        )
        inputs, batch_size, epochs = torch.randn(int(128 * 40 * scale), 1, 28, 28), 128, 1
    elif name == "resnet":
        model, inputs, batch_size, epochs = resnet50(), torch.randn(int(64 * 20 * scale), 3, 224, 224), 64, 5
    elif name == "transformer":
        model, inputs, batch_size, epochs = Transformer(), torch.randint(1000, (int(16 * 60 * scale), 64)), 16, 1
    elif name == "gan":
        model, inputs, batch_size, epochs = Gan(), torch.randn(int(32 * 400 * scale), 64), 32, 2
    else:
        model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
        inputs, batch_size, epochs = torch.randn(int(32 * 2500 * scale), 64), 32, 2
    return Job(model.to(device), TensorDataset(inputs, torch.randint(10, (len(inputs),))), batch_size, epochs, device)
