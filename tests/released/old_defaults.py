"""Jobs whose maths has changed since 0dc2b43, in public names only. A run that began there must go on as it began.

old_defaults.py STEP FILE     run or continue each job in `output`, to STEP or with 0 to its end, and write its outcome
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from trainer import Classifier, LanguageModel, Regressor, Trainer, TrainerArgs, TrainerConfig
from trainer.hooks import LambdaHook


def pairs(size=16, dtype=torch.float32):
    return TensorDataset(torch.randn(size, 4).to(dtype), torch.randint(3, (size,)))


def cycle():
    settings = {"epochs": 4, "lr_scheduler": "OneCycleLR", "lr_scheduler_params": {"max_lr": 0.1, "total_steps": 16}}
    return settings, {"model": nn.Linear(4, 3), "task": Classifier(), "train_dataset": pairs()}


def spike():
    batches = list(zip(torch.randn(80, 4, 4), torch.randn(80, 4, 1), strict=True))
    batches[70][1][0] = 999
    return {"epochs": 1}, {"model": nn.Linear(4, 1), "task": Regressor(), "train_loader": batches}


def bf16_weights():
    job = {"model": nn.Linear(4, 3).bfloat16(), "task": Classifier(), "train_dataset": pairs(dtype=torch.bfloat16)}
    return {"epochs": 9, "lr": 1e-4}, job


def bf16_without_mixed_precision():
    return {"epochs": 4, "precision": "bf16"}, {
        "model": nn.Linear(4, 3),
        "task": Classifier(),
        "train_dataset": pairs(),
    }


def default_epochs():
    settings = {"max_updates": 5000, "lr_scheduler": "WarmupLinear", "lr": 0.01}
    job = {"model": nn.Linear(4, 3), "task": Classifier(), "train_dataset": pairs(4)}
    return settings, job | {"callbacks": {"after_step": lambda t: t.total_steps_done == 40 and t.request_stop()}}


class Centres(nn.Linear):
    def forward(self, embeddings, labels):
        return F.cross_entropy(super().forward(embeddings), labels)


def criterion_with_parameters():
    return {"epochs": 4}, {"model": nn.Linear(4, 3), "criterion": Centres(3, 3), "train_dataset": pairs()}


def target_without_direction():
    def step(batch, trainer):
        return dict.fromkeys(["loss", "gap"], F.cross_entropy(trainer.model(batch[0]), batch[1]))

    return {"epochs": 4, "target_loss": "gap"}, {"model": nn.Linear(4, 3), "train_step": step, "train_dataset": pairs()}


def labels_of_another_text():
    samples = TensorDataset(torch.randint(5, (16, 6)), torch.randint(5, (16, 6)))
    return {"epochs": 4}, {"model": nn.Embedding(5, 5), "task": LanguageModel(), "train_dataset": samples}


JOBS = [
    *(cycle, spike, bf16_weights, bf16_without_mixed_precision, default_epochs),
    *(criterion_with_parameters, target_without_direction, labels_of_another_text),
]


def outcome(job, last_step):
    torch.manual_seed(0)
    settings, given = job()
    usual = {"run_name": job.__name__, "batch_size": 4, "optimizer": "sgd", "lr": 0.05, "dashboard_logger": "none"}
    config = TrainerConfig(**usual | settings, save_n_checkpoints=1, save_best_after=999)
    stop = LambdaHook(after_step=lambda trainer: trainer.total_steps_done == last_step and trainer.request_stop())
    trainer = Trainer(TrainerArgs(auto_resume=True), config, hooks=[stop], parse_command_line_args=False, **given)
    start = trainer.total_steps_done
    trainer.fit()
    weights = torch.cat([each.flatten() for each in trainer.model.parameters()]).tolist()
    return {"from": start, "to": trainer.total_steps_done, "rates": trainer.learning_rates, "weights": weights}


if __name__ == "__main__":
    lines = [f' "{job.__name__}": {json.dumps(outcome(job, int(sys.argv[1])))}' for job in JOBS]
    Path(sys.argv[2]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
