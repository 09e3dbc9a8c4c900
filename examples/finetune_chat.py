"""Teach a chat model to answer in your manner, with a LoRA adapter. Run it again to go on after a kill."""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainer import Chat, LanguageModel, Trainer, TrainerArgs, TrainerConfig

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("chats", help='A JSONL file with {"messages": [...]} or {"prompt": ..., "completion": ...} a line.')
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
options, _ = parser.parse_known_args()  # the other flags are the trainer's

torch.manual_seed(0)
chats = Dataset.from_json(options.chats).train_test_split(0.1, seed=0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

config = TrainerConfig(run_name="chat", epochs=2, batch_size=4, optimizer="AdamW", lr=1e-3, save_frozen=False)
trainer = Trainer(
    TrainerArgs(auto_resume=True, grad_accum_steps=2),
    config,
    model=get_peft_model(base, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")),
    task=LanguageModel(),
    train_dataset=chats["train"],
    eval_dataset=chats["test"],
    data_collator=Chat(tokenizer, max_length=1024),
)
trainer.fit()
trainer.save(trainer.output_path / "adapter")  # for AutoPeftModelForCausalLM.from_pretrained
