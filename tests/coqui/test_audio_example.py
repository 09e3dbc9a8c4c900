import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from tests.coqui.models import tags

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "train_audio.py")


@pytest.fixture
def run_example(monkeypatch):
    def run(*words):
        monkeypatch.setattr(sys, "argv", [EXAMPLE, *words])
        runpy.run_path(EXAMPLE)["main"]()

    return run


def write_clips(lengths, rates=(16000,)):
    Path("clips").mkdir()
    for number, length in enumerate(lengths):
        wave = 0.3 * np.sin(np.arange(length) * (0.1 + 0.02 * number))
        stereo = np.stack([wave, wave], axis=1)
        soundfile.write(f"clips/{number}.wav", stereo if number % 2 else wave, rates[number % len(rates)])


def test_it_learns_and_logs_spectrograms_and_audio(run_example):
    run_example("--config.epochs", "3")
    [run] = Path("output").iterdir()
    history = torch.load(run / "best_model.pth", weights_only=True)["state"]["history"]
    assert history[-1]["train"]["loss"] < 0.7 * history[0]["train"]["loss"]
    assert tags(run, "images") == {"eval/spectrograms"}
    assert tags(run, "audio") == {"eval/noisy", "eval/cleaned", "eval/clean"}


def test_padding_changes_nothing_so_accumulation_equals_the_large_batch(run_example):
    write_clips([900, 4000, 300, 0, 2500, 1200, 700, 5000])
    weights = []
    for name, size, steps in [("whole", "6", "1"), ("cut", "2", "3")]:
        flags = ["--config.epochs", "2", "--config.optimizer", "sgd", "--config.lr", "1", "--config.output_path", name]
        run_example("--wavs", "clips", *flags, "--config.batch_size", size, "--grad_accum_steps", steps)
        [last] = Path(name).glob("*/checkpoint_*.pth")
        weights.append(torch.load(last, weights_only=True)["model"])
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize(
    ("lengths", "rates", "message"), [([900], [8000], "It takes two"), ([900, 900], [8000, 16000], "Resample")]
)
def test_unusable_folders_are_explained(run_example, capsys, lengths, rates, message):
    write_clips(lengths, rates)
    with pytest.raises(SystemExit):
        run_example("--wavs", "clips")
    assert message in capsys.readouterr().err
