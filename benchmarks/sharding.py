"""Each process's peak memory, and the pause for a save, with a Llama of 1 GB on one process and sharded over four."""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", DO_NOT_TRACK="true", OMP_NUM_THREADS="1")

import torch

SIZES = {"vocab_size": 8000, "hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 19}
UPDATES = 5


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**SIZES, num_attention_heads=16))


def train(folder, built_whole):
    """Loads, trains, saves after each update, and exports."""
    after_import = peak_mb()
    from trainer import LanguageModel, Trainer, TrainerArgs, TrainerConfig
    from trainer.hooks import LambdaHook

    is_sharded, pauses, ended = "RANK" in os.environ, [], []

    def before_step(trainer):
        pauses.extend(time.perf_counter() - each for each in ended[-1:])
        while ended and not (trainer.output_path / f"checkpoint_{trainer.total_steps_done}.pth").exists():
            time.sleep(0.05)  # stands in for the training between two saves

    with torch.device("meta" if is_sharded and not built_whole else "cpu"):
        model = llama()
    settings = {"sharding": "fsdp" if is_sharded else "none", "save_n_checkpoints": 1, "save_best_after": 99}
    trainer = Trainer(
        TrainerArgs(restore_path=f"{folder}/base"),
        TrainerConfig(epochs=1, batch_size=1, optimizer="AdamW", save_step=1, device="cpu", **settings),
        f"{folder}/runs",
        model=model,
        task=LanguageModel(),
        train_dataset=[{"input_ids": torch.arange(32)}] * UPDATES * int(os.environ.get("WORLD_SIZE", 1)),
        hooks=[LambdaHook(before_step=before_step, after_step=lambda _: ended.append(time.perf_counter()))],
        parse_command_line_args=False,
    )
    trainer.fit()
    trainer.save(f"{folder}/export")
    figures = {"memory": peak_mb() - after_import, "pause": statistics.median(pauses[1:]), "first": pauses[0]}
    Path(folder, f"figures_{os.environ.get('RANK', 0)}").write_text(json.dumps(figures))


def measure(count, built_whole):
    launcher = ["-m", "torch.distributed.run", "--master_addr=127.0.0.1", f"--nproc_per_node={count}"] * (count > 1)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, __file__, "--save-base", folder], check=True, capture_output=True)
        flags = ["--train-in", folder, *["--built-whole"] * built_whole]
        subprocess.run([sys.executable, *launcher, __file__, *flags], check=True, stdout=subprocess.DEVNULL)
        figures = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("figures_*"))]
    memory, pause, first = ([each[key] for each in figures] for key in ("memory", "pause", "first"))
    print(f"{count} process(es): {', '.join(f'{each:,.0f}' for each in memory)} MB above importing torch.", end=" ")
    print(f"A save pauses for {max(pause):.2f} s, and the first for {max(first):.2f} s.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--built-whole", action="store_true", help="Build the model on the CPU before it is sharded.")
    parser.add_argument("--save-base", help=argparse.SUPPRESS)
    parser.add_argument("--train-in", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.save_base:
        llama().save_pretrained(f"{options.save_base}/base", max_shard_size="300MB")
    elif options.train_in:
        train(options.train_in, options.built_whole)
    else:
        for count in options.processes:
            measure(count, options.built_whole)
