"""Fine-tune Whisper on your recordings. The word error rate of what it writes picks the best model."""

import argparse
from pathlib import Path

import soundfile
import torch
from torch.nn.utils.rnn import pad_sequence
from torchmetrics.text import WordErrorRate
from transformers import AutoProcessor, WhisperForConditionalGeneration

from trainer import Seq2Seq, Trainer, TrainerArgs, TrainerConfig

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("folder", type=Path, help="English WAV files, mono at 16 kHz, each with its text in a .txt file.")
parser.add_argument("--model", default="openai/whisper-tiny")
options, _ = parser.parse_known_args()  # the other flags are the trainer's

processor = AutoProcessor.from_pretrained(options.model, language="en", task="transcribe")
extractor, tokenizer = processor.feature_extractor, processor.tokenizer
model = WhisperForConditionalGeneration.from_pretrained(options.model, dtype=torch.float32)
language = {"language": "en"} if getattr(model.generation_config, "is_multilingual", False) else {}


def collate(files):
    sounds = (soundfile.read(each) for each in files)
    features = [extractor(sound, sampling_rate=rate, return_tensors="pt").input_features for sound, rate in sounds]
    texts = [each.with_suffix(".txt").read_text("utf-8-sig").strip() for each in files]
    labels = [torch.tensor(tokenizer(each).input_ids[1:]) for each in texts]  # the model adds the start token itself
    return {"input_features": torch.cat(features), "labels": pad_sequence(labels, True, -100)}


files = sorted(options.folder.expanduser().glob("*.wav"))
config = TrainerConfig(run_name="whisper", epochs=2, batch_size=4, optimizer="AdamW", lr=2e-5, target_loss="wer")
trainer = Trainer(
    TrainerArgs(auto_resume=True, grad_accum_steps=2),
    config,
    model=model,
    task=Seq2Seq(tokenizer, max_new_tokens=64, **language),
    metrics={"wer": WordErrorRate()},
    train_dataset=[each for number, each in enumerate(files) if number % 10],
    eval_dataset=files[::10],
    data_collator=collate,
    preprocessor=processor,  # so an export can transcribe
)
trainer.fit()
