"""The override points, in a trainer that distils a teacher into a smaller student."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, random_split

from trainer import Classifier, Trainer, TrainerConfig


class Distiller(Trainer):
    default_optimizer = "adamw"
    default_lr_scheduler = "WarmupCosine"

    def __init__(self, *args, teacher, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher = teacher.to(self.device).eval()

    def prepare_input_batch(self, input_batch):
        images, labels = super().prepare_input_batch(input_batch)
        return {"images": images + 0.1 * torch.randn_like(images) if self.training else images, "labels": labels}

    def forward(self, input_batch):
        return self.model(input_batch["images"])

    def compute_loss(self, model_outputs, labels, **kwargs):
        return F.cross_entropy(model_outputs, labels)

    def training_step(self, input_batch):
        logits = self.forward(input_batch)
        with torch.no_grad():
            taught = self.teacher(input_batch["images"]).softmax(-1)
        own_loss = self.compute_loss(logits, input_batch["labels"])
        loss = (own_loss + F.cross_entropy(logits, taught)) / 2
        self.backward(loss)
        return {"loss": loss, "own_loss": own_loss, "logits": logits}  # each scalar is averaged and logged

    def optimization_step(self):
        super().optimization_step()
        for parameter in self.model.parameters():
            parameter.detach().clamp_(-2, 2)


torch.manual_seed(0)
images, labels = load_digits(return_X_y=True)
train, held_out = random_split(TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels)), [0.8, 0.2])
data = {"train_dataset": train, "eval_dataset": held_out}

teacher = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
Trainer(None, TrainerConfig(run_name="teacher", epochs=10, lr=0.01), model=teacher, task=Classifier(), **data).fit()

student = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))
config = TrainerConfig(run_name="student", epochs=20, lr=0.02)
Distiller(None, config, model=student, teacher=teacher, metrics=["accuracy"], **data).fit()
