"""Direct preference optimization. The reference model is the same one, with its adapter switched off."""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainer import Chat, Trainer, TrainerArgs, TrainerConfig

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("pairs", help='A JSONL file with {"prompt": ..., "chosen": ..., "rejected": ...} a line.')
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
options, _ = parser.parse_known_args()  # the other flags are the trainer's

BETA = 0.1
chat = Chat(AutoTokenizer.from_pretrained(options.model), max_length=1024)


def collate(pairs):
    """The chosen answers, and below them the rejected ones."""
    return chat([{"prompt": x["prompt"], "completion": x[side]} for side in ("chosen", "rejected") for x in pairs])


def log_probabilities(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1]
    losses = F.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten(), reduction="none")
    return -losses.view(len(logits), -1).sum(1)


def step(batch, trainer):
    with torch.no_grad(), trainer.model.disable_adapter():
        reference = log_probabilities(trainer.model, batch)
    chosen, rejected = (BETA * (log_probabilities(trainer.model, batch) - reference)).chunk(2)
    return {"loss": -F.logsigmoid(chosen - rejected).mean(), "preferred": (chosen > rejected).float().mean()}


torch.manual_seed(0)
pairs = Dataset.from_json(options.pairs).train_test_split(0.1, seed=0)
base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

config = TrainerConfig(run_name="dpo", epochs=1, batch_size=4, optimizer="AdamW", lr=1e-4, save_frozen=False)
trainer = Trainer(
    TrainerArgs(auto_resume=True, grad_accum_steps=2),
    config,
    model=get_peft_model(base, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")),
    train_step=step,
    train_dataset=pairs["train"],
    eval_dataset=pairs["test"],
    data_collator=collate,
    preprocessor=chat.tokenizer,
)
trainer.fit()
