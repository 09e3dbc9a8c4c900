"""Classify scikit-learn's 8x8 digits. Nothing is downloaded."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

from trainer import Classifier, Trainer, TrainerArgs, TrainerConfig

torch.manual_seed(0)
images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
train, held_out = random_split(digits, [0.8, 0.2])
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))

config = TrainerConfig(run_name="digits", epochs=20, lr=0.01, lr_scheduler="WarmupCosine", print_step=100)
trainer = Trainer(TrainerArgs(), config, model=model, task=Classifier(), train_dataset=train, eval_dataset=held_out)
trainer.fit()
print(f"Held-out accuracy: {trainer.evaluate()['accuracy']:.1%}")
