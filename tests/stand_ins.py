"""Small things with the interfaces of timm and torchvision, which do not import beside the CPU build of torch."""

import math
import sys
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


class CosineLRScheduler:
    """As all of timm's, it is told its position, and applies each group's `lr_scale`."""

    def __init__(self, optimizer, t_initial, warmup_t=0, warmup_lr_init=0.0, t_in_epochs=True):
        self.optimizer, self.t_initial, self.t_in_epochs = optimizer, t_initial, t_in_epochs
        self.warmup_t, self.warmup_lr_init = warmup_t, warmup_lr_init
        self.base_values = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.go_to(0)

    def go_to(self, position):
        for group, base in zip(self.optimizer.param_groups, self.base_values, strict=True):
            rate = base * (1 + math.cos(math.pi * position / self.t_initial)) / 2
            if position < self.warmup_t:
                rate = self.warmup_lr_init + (base - self.warmup_lr_init) * position / self.warmup_t
            group["lr"] = rate * group.get("lr_scale", 1)

    def step(self, epoch, metric=None):
        if self.t_in_epochs:
            self.go_to(epoch)

    def step_update(self, num_updates, metric=None):
        if not self.t_in_epochs:
            self.go_to(num_updates)

    def state_dict(self):
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state):
        vars(self).update(state)


class PlateauLRScheduler(CosineLRScheduler):
    """Its own state leaves out how long it has waited."""

    def __init__(self, optimizer, patience_t):
        self.optimizer, self.t_in_epochs = optimizer, True
        self.lr_scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=patience_t, threshold=0.9)

    def step(self, epoch, metric=None):
        self.lr_scheduler.step(metric)

    def state_dict(self):
        return {}


def layer_groups(model, layer_decay):
    layers = [each for each in model.children() if list(each.parameters())]
    return [
        {"params": list(each.parameters()), "lr_scale": layer_decay ** (len(layers) - 1 - place)}
        for place, each in enumerate(layers)
    ]


def create_optimizer_v2(model, name, layer_decay, **settings):
    return torch.optim.AdamW(layer_groups(model, layer_decay), **settings)


def create_model(name, num_classes, img_size, embed_dim, **others):
    return nn.Sequential(nn.Flatten(), nn.Linear(img_size**2, embed_dim), nn.GELU(), nn.Linear(embed_dim, num_classes))


def mixup(mixup_alpha, num_classes):
    def mix(images, labels):
        assert len(images) % 2 == 0
        share, targets = np.random.beta(mixup_alpha, mixup_alpha), F.one_hot(labels, num_classes).float()
        return images.lerp_(images.flip(0), share), targets.lerp(targets.flip(0), share)

    return mix


class Detector(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.layers = nn.Sequential(nn.AdaptiveAvgPool2d(8), nn.Flatten(0), nn.Linear(192, 5))

    def forward(self, images, targets=None):
        outputs = torch.stack([self.layers(each) for each in images])
        corners, scores = outputs[:, :4] * 64, outputs[:, 4]
        if not self.training:
            pairs = zip(corners, scores.sigmoid(), strict=True)
            return [{"boxes": box[None], "scores": score[None], "labels": torch.tensor([1])} for box, score in pairs]
        boxes = torch.cat([each["boxes"] for each in targets])
        return {"loss_classifier": F.softplus(-scores).mean(), "loss_box_reg": F.l1_loss(corners, boxes) / 64}


def box_iou(first, second):
    sides = torch.minimum(first[:, None, 2:], second[:, 2:]) - torch.maximum(first[:, None, :2], second[:, :2])
    common, areas = sides.clamp(0).prod(2), [(each[:, 2:] - each[:, :2]).prod(1) for each in (first, second)]
    return common / (areas[0][:, None] + areas[1] - common)


def install(monkeypatch):
    modules = {
        "timm": {"create_model": create_model},
        "timm.data": {"Mixup": mixup},
        "timm.optim": {"create_optimizer_v2": create_optimizer_v2},
        "timm.scheduler": {"CosineLRScheduler": CosineLRScheduler},
        "torchvision.models.detection": {"fasterrcnn_mobilenet_v3_large_320_fpn": Detector},
        "torchvision.ops": {"box_iou": box_iou},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
