"""Train a LoRA adapter on prose, and watch what that does to code. Kill it at any time, and run it again to go on."""

import argparse
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainer import LanguageModel, Trainer, TrainerArgs, TrainerConfig

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("prose", type=Path, help="A UTF-8 file. Each line is a sample, and every tenth is held out.")
parser.add_argument("code", type=Path, help="Another one, which is only evaluated on.")
parser.add_argument("--model", default="distilbert/distilgpt2")
options, _ = parser.parse_known_args()  # the other flags are the trainer's


def lines_of(path):
    return [line for line in path.expanduser().read_text("utf-8-sig").splitlines() if line.strip()]


tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
adapter = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
prose = lines_of(options.prose)

config = TrainerConfig(
    run_name="lora",
    train_for="2 epochs",
    evaluate_every="25 updates",
    max_eval_batches=4,
    batch_size=8,
    optimizer="AdamW",
    lr=2e-3,
    lr_scheduler="WarmupLinear",
    target_loss="prose/perplexity",
    save_frozen=False,  # a checkpoint holds the adapter, and checksums of the rest
    checkpoint_every="1 min",
)
trainer = Trainer(
    TrainerArgs(auto_resume=True),
    config,
    model=get_peft_model(AutoModelForCausalLM.from_pretrained(options.model), adapter),
    task=LanguageModel(),
    train_dataset=[line for number, line in enumerate(prose) if number % 10],
    eval_dataset={"prose": prose[::10], "code": lines_of(options.code)},
    data_collator=lambda batch: tokenizer(batch, padding=True, truncation=True, max_length=128, return_tensors="pt"),
    preprocessor=tokenizer,
)
print("Before:", trainer.evaluate())
trainer.fit()
print(f"For PeftModel.from_pretrained: trainer export --best {trainer.output_path} adapter")
