"""A `TrainerModel` with two convolutions, on Fashion-MNIST (or on MNIST, with --kind digits)."""

import argparse

import torch
from idx_images import load
from torch import nn

from trainer import Trainer, TrainerArgs, TrainerConfig, TrainerModel


class ConvNet(TrainerModel):
    def __init__(self, width: int = 32):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, width, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(width), nn.ReLU()),
            *(nn.Conv2d(width, 2 * width, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(2 * width), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(2 * width * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10)),
        )

    def forward(self, images):
        return self.layers(images)

    def get_criterion(self):
        return nn.CrossEntropyLoss()

    def train_step(self, batch, criterion):  # used for evaluation too
        images, labels = batch
        logits = self(images)
        return {"logits": logits}, {"loss": criterion(logits, labels)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", help="Folder of the IDX files. They are downloaded into it if absent.")
    parser.add_argument("--kind", choices=["fashion", "digits"], default="fashion")
    options, _ = parser.parse_known_args()  # the other flags are the trainer's

    torch.manual_seed(0)
    config = TrainerConfig(
        run_name=options.kind,
        epochs=5,
        batch_size=128,
        eval_batch_size=500,
        lr=2e-3,
        lr_scheduler="WarmupCosine",
        lr_scheduler_params={"warmup_steps": 0.05},
        channels_last=True,
        print_step=100,
    )
    train, test = (load(split, options.data, options.kind) for split in ("train", "t10k"))
    trainer = Trainer(
        TrainerArgs(), config, model=ConvNet(), train_dataset=train, eval_dataset=test, metrics=["accuracy"]
    )
    trainer.fit()
    print(f"Test accuracy of the final weights: {trainer.evaluate()['accuracy']:.2%}")
