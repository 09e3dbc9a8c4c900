"""Train a language model on a weighted mixture of text files, and follow the loss of each."""

import argparse
from pathlib import Path

import torch
from datasets import Dataset, interleave_datasets
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainer import Mean, Trainer, TrainerArgs, TrainerConfig

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("files", type=Path, nargs="+", help="UTF-8 files with a sample on each line.")
parser.add_argument("--shares", type=float, nargs="+", required=True, help="Of the samples, one for each file.")
parser.add_argument("--model", default="distilbert/distilgpt2")
options, _ = parser.parse_known_args()  # the other flags are the trainer's

tokenizer = AutoTokenizer.from_pretrained(options.model)


def rows_of(source, path):
    lines = [line for line in path.expanduser().read_text("utf-8-sig").splitlines() if line.strip()]
    tokens = tokenizer([line + tokenizer.eos_token for line in lines], truncation=True, max_length=128)
    return Dataset.from_dict({**tokens, "source": [source] * len(lines)})


def step(batch, trainer):
    tokens, counts = batch["input_ids"], batch["attention_mask"][:, 1:]
    logits = trainer.model(tokens, attention_mask=batch["attention_mask"]).logits[:, :-1]
    losses = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none").view_as(counts)

    def mean_over(counted):
        return Mean((losses * counted).sum() / counted.sum().clamp(1), counted.sum())

    of_each = {path.stem: counts * (batch["source"] == source)[:, None] for source, path in enumerate(options.files)}
    return {"loss": mean_over(counts)} | {f"{name}_loss": mean_over(counted) for name, counted in of_each.items()}


sources = [rows_of(source, path) for source, path in enumerate(options.files)]
shares = [each / sum(options.shares) for each in options.shares]
trainer = Trainer(
    TrainerArgs(auto_resume=True, grad_accum_steps=2),
    TrainerConfig(run_name="mixture", epochs=1, batch_size=4, optimizer="AdamW", lr=1e-4),
    model=AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
    train_step=step,
    train_dataset=interleave_datasets(sources, shares, seed=0, stopping_strategy="all_exhausted"),
    preprocessor=tokenizer,  # so the rows are padded
)
trainer.fit()
