"""Fine-tune gpt2 without any process holding all of it: `torchrun --nproc_per_node 2 finetune_sharded.py FILE`."""

import argparse
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from trainer import LanguageModel, Trainer, TrainerArgs, TrainerConfig

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("text", type=Path, help="A UTF-8 file. Each line is a sample, and every tenth is held out.")
parser.add_argument("--model", default="openai-community/gpt2", help="A name on the Hub, or a folder.")
options, _ = parser.parse_known_args()  # the other flags are the trainer's

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
lines = [line.strip() for line in options.text.expanduser().read_text("utf-8-sig").splitlines() if line.strip()]
with torch.device("meta"):  # shapes only: each process reads its own part of the weights
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model), dtype=torch.float32)
weights = options.model if Path(options.model).is_dir() else f"hf://{options.model}"

config = TrainerConfig(
    run_name="sharded",
    epochs=1,
    batch_size=4,
    optimizer="AdamW",
    lr=1e-4,
    weight_decay_on="matrices",
    sharding="fsdp",
    activation_checkpointing=True,
)
trainer = Trainer(
    TrainerArgs(restore_path=weights, auto_resume=True, start_with_eval=True),
    config,
    model=model,
    task=LanguageModel(),
    train_dataset=[line for number, line in enumerate(lines) if number % 10],
    eval_dataset=lines[::10],
    data_collator=lambda batch: tokenizer(batch, padding=True, truncation=True, max_length=128, return_tensors="pt"),
    preprocessor=tokenizer,
)
trainer.fit()
trainer.save("output/sharded-model")  # several safetensors files, which from_pretrained opens
