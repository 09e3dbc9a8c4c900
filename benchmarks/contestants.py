"""Each contestant, with its defaults. Run as a script, it does the jobs that `run.py` sends."""

import gc
import itertools
import os
import sys
import tempfile

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", TRAINER_TELEMETRY="0", DO_NOT_TRACK="true")

import padded
import torch
from torch.utils.data import DistributedSampler, TensorDataset
from workloads import make_job


def step_by_hand(job, optimizers, batch):
    batch = [each.to(job.device) for each in batch]
    for index, optimizer in enumerate(optimizers):
        optimizer.zero_grad()
        job.loss(batch, index).backward()
        optimizer.step()


def plain(job, folder, **loader_options):
    optimizers, loader = job.optimizers(), job.loader(**loader_options)
    for _ in range(job.epochs):
        for batch in loader:
            step_by_hand(job, optimizers, batch)


plain_again = plain  # its ratio shows the noise


def plain_ddp(job, folder):
    job.model = torch.nn.parallel.DistributedDataParallel(job.model)
    plain(job, folder, sampler=DistributedSampler(job.data))


def steady_trainer(job, folder, own_parts=False, task=False, hooks=(), **settings):
    from trainer import Classifier, Trainer, TrainerConfig

    config = TrainerConfig(epochs=job.epochs, batch_size=job.batch_size, device=job.device, **settings)
    given = {"train_loader": job.loader()} if own_parts else {"train_dataset": job.data}
    if own_parts or job.is_gan:
        given["optimizer"] = job.optimizers()
    if job.is_gan:
        given["train_step"] = lambda batch, trainer: {"loss": job.loss(batch, trainer.optimizer_idx)}
    else:
        given |= {"task": Classifier()} if task else {"criterion": torch.nn.functional.cross_entropy}
    return Trainer(None, config, folder, model=job.model, hooks=hooks, parse_command_line_args=False, **given)


def steady(job, folder):
    steady_trainer(job, folder).fit()


def steady_own_parts(job, folder):
    steady_trainer(job, folder, own_parts=True).fit()


def steady_with_accuracy(job, folder):
    steady_trainer(job, folder, task=True).fit()


def steady_channels_last(job, folder):
    steady_trainer(job, folder, channels_last=True).fit()


def steady_ten_times_the_epochs(job, folder):
    job.epochs *= 10
    steady(job, folder)


def steady_ten_times_the_data(job, folder):
    job.data = TensorDataset(*(torch.cat([each] * 10) for each in job.data.tensors))
    steady(job, folder)


def ignite(job, folder):
    from ignite.engine import Engine

    optimizers = job.optimizers()
    Engine(lambda _, batch: step_by_hand(job, optimizers, batch)).run(job.loader(), max_epochs=job.epochs)


def coqui(job, folder):
    from trainer import Trainer, TrainerArgs, TrainerConfig, TrainerModel

    class Model(TrainerModel):
        def __init__(self):
            super().__init__()
            self.inner = job.model

        def forward(self, x):
            return self.inner(x)

        def format_batch(self, batch):
            return {"x": batch[0], "y": batch[1]}

        def train_step(self, batch, criterion, optimizer_idx=None):
            return {}, {"loss": job.loss((batch["x"], batch["y"]), optimizer_idx or 0)}

        def get_criterion(self):
            return torch.nn.Identity()

        def get_optimizer(self):
            return job.optimizers()

        def get_data_loader(self, config, **_):
            return job.loader()

    config = TrainerConfig(epochs=job.epochs, run_eval=False, grad_clip=[0.0, 0.0] if job.is_gan else 0.0)
    Trainer(TrainerArgs(), config, folder, model=Model(), parse_command_line_args=False).fit()


def lightning(job, folder):
    from lightning.pytorch import LightningModule, Trainer

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.inner, self.automatic_optimization = job.model, not job.is_gan

        def training_step(self, batch):
            if job.is_gan:
                return step_by_hand(job, self.optimizers(), batch)
            self.log("loss", loss := job.loss(batch))
            return loss

        def configure_optimizers(self):
            return job.optimizers()

    Trainer(max_epochs=job.epochs, default_root_dir=folder, accelerator=job.device, devices=1).fit(
        Model(), job.loader()
    )


def transformers(job, folder):
    from transformers import Trainer, TrainingArguments

    class Own(Trainer):
        def compute_loss(self, model, inputs, **_):
            return job.loss((inputs["x"], inputs["y"]))

    def collate(samples):
        return dict(zip("xy", torch.utils.data.default_collate(samples), strict=True))

    settings = {"per_device_train_batch_size": job.batch_size, "learning_rate": 1e-3, "lr_scheduler_type": "constant"}
    settings |= {
        "max_grad_norm": 0,
        "remove_unused_columns": False,
        "use_cpu": job.device == "cpu",
        "report_to": "none",
    }
    args = TrainingArguments(folder, num_train_epochs=job.epochs, **settings)
    Own(job.model, args, train_dataset=job.data, data_collator=collate).train()


def as_tokens(samples):
    tokens = torch.stack([sample[0] for sample in samples])
    return {"input_ids": tokens, "labels": tokens}


def steady_lora(job, folder):
    """With the settings that are the defaults of Transformers' trainer, so that both do the same work."""
    from trainer import LanguageModel, Trainer, TrainerConfig

    job.model.config.use_cache = False
    settings = {"optimizer": "AdamW", "grad_clip": 1.0, "lr_scheduler": "WarmupLinear", "save_frozen": False}
    config = TrainerConfig(epochs=1, batch_size=job.batch_size, device=job.device, save_step=10, **settings)
    given = {"task": LanguageModel(), "train_dataset": job.data, "data_collator": as_tokens}
    Trainer(None, config, folder, model=job.model, parse_command_line_args=False, **given).fit()


def transformers_lora(job, folder):
    from transformers import Trainer, TrainingArguments

    settings = {"per_device_train_batch_size": job.batch_size, "save_steps": 10, "remove_unused_columns": False}
    args = TrainingArguments(folder, num_train_epochs=1, use_cpu=job.device == "cpu", report_to="none", **settings)
    Trainer(job.model, args, train_dataset=job.data, data_collator=as_tokens).train()


def plain_padded(job, folder):
    optimizer = torch.optim.SGD([each for each in job.model.parameters() if each.requires_grad], padded.RATE)
    loader = iter(torch.utils.data.DataLoader(job.rows, job.batch_size, collate_fn=padded.collate))
    while window := list(itertools.islice(loader, job.accumulation)):
        counts = [int(batch["labels"].ne(-100).sum()) for batch in window]
        for batch, count in zip(window, counts, strict=True):
            loss = job.model(**{name: each.to(job.device) for name, each in batch.items()}).loss
            (loss * count / sum(counts)).backward()
        optimizer.step()
        optimizer.zero_grad()


def steady_padded(job, folder):
    from trainer import Classifier, LanguageModel, Trainer, TrainerArgs, TrainerConfig

    args = TrainerArgs(grad_accum_steps=job.accumulation)
    settings = {"batch_size": job.batch_size, "optimizer": "sgd", "lr": padded.RATE, "shuffle": False}
    config = TrainerConfig(epochs=1, device=job.device, **settings)
    task = {"chat": LanguageModel(), "classes": Classifier()}.get(job.name)
    given = {"task": task, "train_dataset": job.rows, "data_collator": padded.collate}
    Trainer(args, config, folder, model=job.model, parse_command_line_args=False, **given).fit()


def transformers_padded(job, folder, order="sequential"):
    from transformers import Trainer, TrainingArguments

    settings = {"per_device_train_batch_size": job.batch_size, "gradient_accumulation_steps": job.accumulation}
    settings |= {"optim": "sgd", "learning_rate": padded.RATE, "train_sampling_strategy": order}
    args = TrainingArguments(folder, num_train_epochs=1, use_cpu=job.device == "cpu", report_to="none", **settings)
    Trainer(job.model, args, train_dataset=job.rows, data_collator=padded.collate).train()


def transformers_rebalanced(job, folder):
    transformers_padded(job, folder, order="batch_rebalance")


def serve(contestant, device, folder):
    torch.set_num_threads(1)
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what the contestants print goes to the log
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    for line in sys.stdin:
        workload, scale = line.split()
        job, output_path = make_job(workload, device, float(scale)), tempfile.mkdtemp(dir=folder)
        gc.collect()
        print("ready", file=answers)
        sys.stdin.readline()
        globals()[contestant](job, output_path)
        if device == "cuda":
            torch.cuda.synchronize()
        print("done", file=answers)


if __name__ == "__main__":
    serve(*sys.argv[1:])
