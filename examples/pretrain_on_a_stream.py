"""Pre-train a small Llama on bytes, to a budget in tokens. Kill it at any time, and run it again to go on."""

import argparse

import datasets
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from trainer import LanguageModel, Trainer, TrainerArgs, TrainerConfig

LENGTH = 128

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("held_out", help="A UTF-8 file to evaluate on.")
parser.add_argument("files", nargs="+", help="Those to train on. They are read as they are needed.")
options, _ = parser.parse_known_args()  # the other flags are the trainer's


def packed(lines):
    content = "\n".join(lines["text"]).encode()
    return {"input_ids": [list(content[end - LENGTH : end]) for end in range(LENGTH, len(content) + 1, LENGTH)]}


def stream(files):
    lines = datasets.load_dataset("text", data_files=files, split="train", streaming=True, encoding="utf-8-sig")
    return lines.map(packed, batched=True, remove_columns=["text"])


torch.manual_seed(0)
sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
config = TrainerConfig(
    run_name="bytes",
    train_for="1M tokens",
    evaluate_every="250k tokens",
    checkpoint_every="50k tokens",
    max_eval_batches=8,
    batch_size=8,
    optimizer="AdamW",
    lr=3e-3,
    weight_decay_on="matrices",
    lr_scheduler="WarmupStableDecay",
    lr_scheduler_params={"warmup_steps": 0.05, "decay_steps": 0.2},
    grad_clip=1.0,
)
trainer = Trainer(
    TrainerArgs(auto_resume=True),
    config,
    model=LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes)),
    task=LanguageModel(),
    train_dataset=stream(options.files).shuffle(seed=0, buffer_size=1000),
    eval_dataset=stream([options.held_out]),
)
trainer.fit()
