"""Fine-tune a causal language model on the lines of a text file. Kill it at any time, and run it again to go on."""

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from trainer import LanguageModel, Trainer, TrainerArgs, TrainerConfig

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("text", type=Path, help="A UTF-8 file. Each line is a sample, and every tenth is held out.")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--export", default="output/language-model", help="Where the best model is exported to.")
options, _ = parser.parse_known_args()  # the other flags are the trainer's

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
lines = [line.strip() for line in options.text.expanduser().read_text("utf-8-sig").splitlines() if line.strip()]

config = TrainerConfig(
    run_name=f"lm-{options.text.stem}",
    epochs=2,
    batch_size=4,
    optimizer="AdamW",
    lr=5e-5,
    lr_scheduler="WarmupLinear",
    lr_scheduler_params={"warmup_steps": 0.1},
    grad_clip=1.0,
    target_loss="perplexity",
    save_minutes=5,
)
trainer = Trainer(
    TrainerArgs(grad_accum_steps=4, auto_resume=True),
    config,
    model=AutoModelForCausalLM.from_pretrained(options.model),
    task=LanguageModel(),  # leaves out the padding, and weights each batch by its tokens
    train_dataset=[line for number, line in enumerate(lines) if number % 10],
    eval_dataset=lines[::10],
    data_collator=lambda batch: tokenizer(batch, padding=True, truncation=True, max_length=128, return_tensors="pt"),
    preprocessor=tokenizer,
)
trainer.fit()
trainer.restore_best()
trainer.save(options.export)  # opens with AutoModelForCausalLM.from_pretrained
