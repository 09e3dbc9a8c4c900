"""Teach T5 to restore capitals and punctuation. The word error rate of what it generates picks the best model."""

import argparse
import re
from pathlib import Path

from torchmetrics.text import WordErrorRate
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq

from trainer import Seq2Seq, Trainer, TrainerArgs, TrainerConfig

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("text", type=Path, help="A UTF-8 file. Each line is a sample, and every tenth is held out.")
parser.add_argument("--model", default="google-t5/t5-small")
options, _ = parser.parse_known_args()  # the other flags are the trainer's

tokenizer = AutoTokenizer.from_pretrained(options.model)
lines = [line.strip() for line in options.text.expanduser().read_text("utf-8-sig").splitlines() if line.strip()]
plain = [re.sub(r"[^\w ]", "", line.lower()) for line in lines]
pairs = [
    tokenizer(source, text_target=target, truncation=True, max_length=64)
    for source, target in zip(plain, lines, strict=True)
]

config = TrainerConfig(
    run_name="punctuation",
    epochs=2,
    batch_size=8,
    optimizer="AdamW",
    lr=5e-4,
    optimizer_params={"weight_decay": 0.01},
    weight_decay_on="matrices",
    target_loss="wer",
)
trainer = Trainer(
    TrainerArgs(auto_resume=True, start_with_eval=True),
    config,
    model=AutoModelForSeq2SeqLM.from_pretrained(options.model),
    task=Seq2Seq(tokenizer, max_new_tokens=64),  # a few generations go to TensorBoard
    metrics={"wer": WordErrorRate()},
    train_dataset=[pair for number, pair in enumerate(pairs) if number % 10],
    eval_dataset=pairs[::10],
    data_collator=DataCollatorForSeq2Seq(tokenizer),
)
trainer.fit()
