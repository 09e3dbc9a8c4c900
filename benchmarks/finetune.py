"""Fine-tune distilbert with and without `skip_padding`, to tell which package of Python's a docstring is from."""

import ast
import random
import sysconfig
import tempfile
import time
from pathlib import Path

from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

from trainer import Classifier, Trainer, TrainerArgs, TrainerConfig

MODEL = "distilbert/distilbert-base-uncased"
PACKAGES = ["asyncio", "email", "logging", "unittest"]
DOCUMENTED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def docstrings_of(package):
    files = sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py"))
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, DOCUMENTED))
    return sorted(set(filter(None, map(ast.get_docstring, nodes))))


def finetune(tokenizer, train, held_out, skip_padding):
    set_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(PACKAGES))
    settings = {"epochs": 2, "batch_size": 16, "lr": 5e-5, "lr_scheduler": "WarmupCosine", "run_eval": False}
    with tempfile.TemporaryDirectory() as folder:
        config = TrainerConfig(output_path=folder, skip_padding=skip_padding, **settings)
        began = time.perf_counter()
        trainer = Trainer(
            TrainerArgs(), config, model=model, task=Classifier(), train_dataset=train, preprocessor=tokenizer
        )
        trainer.fit()
        return time.perf_counter() - began, trainer.evaluate(held_out)["accuracy"]


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rows = [
        {**tokenizer(text, truncation=True, max_length=128), "labels": label}
        for label, package in enumerate(PACKAGES)
        for text in docstrings_of(package)
    ]
    random.Random(0).shuffle(rows)
    held_out, train = rows[: len(rows) // 4], rows[len(rows) // 4 :]
    results = {skips: finetune(tokenizer, train, held_out, skips) for skips in (True, False)}

    print(f"{len(train)} docstrings to train on, {len(held_out)} held out.")
    print("| skip_padding | Time | Accuracy |\n|---|---|---|")
    for skips, (seconds, accuracy) in results.items():
        print(f"| {skips} | {seconds:.0f} s | {accuracy:.1%} |")


if __name__ == "__main__":
    main()
