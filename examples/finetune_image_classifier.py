"""Fine-tune a pretrained ResNet on a folder with a subfolder of images per class: first the head, then all of it."""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchmetrics.classification import MulticlassF1Score
from transformers import AutoModelForImageClassification

from trainer import Classifier, Trainer, TrainerArgs, TrainerConfig
from trainer.hooks import BaseHook, EarlyStoppingHook, EMAHook

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])  # of ImageNet


class Images(Dataset):
    def __init__(self, paths, classes, size, flip):
        self.paths, self.classes, self.size, self.flip = paths, classes, size, flip

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB").resize((self.size, self.size))
        pixels = ((torch.tensor(np.array(image)) / 255 - MEAN) / STD).permute(2, 0, 1)
        pixels = pixels.flip(-1) if self.flip and torch.rand(()) < 0.5 else pixels
        return {"pixel_values": pixels, "labels": self.classes.index(self.paths[index].parent.name)}


class HeadFirst(BaseHook):
    def before_epoch(self, trainer):
        trainer.model.base_model.requires_grad_(trainer.state.epoch >= 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="Holds CLASS/IMAGE files. Every fifth image is held out.")
    parser.add_argument("--model", default="microsoft/resnet-50")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--export", default="output/image-classifier")
    options, _ = parser.parse_known_args()  # the other flags are the trainer's

    found = options.folder.expanduser().glob("*/[!.]*")
    paths = sorted(path for path in found if path.suffix.lower() in Image.registered_extensions())
    classes = sorted({path.parent.name for path in paths})
    torch.manual_seed(0)
    model = AutoModelForImageClassification.from_pretrained(
        options.model, id2label=dict(enumerate(classes)), ignore_mismatched_sizes=True
    )
    trainer = Trainer(
        TrainerArgs(),
        TrainerConfig(run_name="images", epochs=10, optimizer="AdamW", lr=5e-4, target_loss="f1", channels_last=True),
        model=model,
        task=Classifier(),
        train_dataset=Images([path for n, path in enumerate(paths) if n % 5], classes, options.size, flip=True),
        eval_dataset=Images(paths[::5], classes, options.size, flip=False),
        metrics={"f1": MulticlassF1Score(len(classes))},
        hooks=[HeadFirst(), EMAHook(decay=0.9), EarlyStoppingHook(patience=2)],
    )
    trainer.fit()
    trainer.restore_best()
    trainer.save(options.export)
