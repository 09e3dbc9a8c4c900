"""Train a small denoiser on a folder of WAV files of any lengths, and log spectrograms and audio to TensorBoard.

    python examples/train_audio.py --wavs path/to/clips --config.epochs 50

Without --wavs it writes some whistles to train on. Nothing is downloaded.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from trainer import Trainer, TrainerArgs, TrainerConfig, TrainerModel

FFT, HOP = 256, 128
WINDOW = torch.hann_window(FFT)
LONGEST_SECONDS = 10


def write_whistles(folder: Path, count: int = 48, rate: int = 8000) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for number in range(count):
        pitch = np.linspace(random.uniform(200, 1200), random.uniform(200, 1200), int(rate * random.uniform(0.4, 1.2)))
        phase = 2 * np.pi * pitch.cumsum() / rate
        wave = sum(0.3 / harmonic * np.sin(harmonic * phase) for harmonic in (1, 2, 3))
        soundfile.write(folder / f"{number:02}.wav", wave, rate)


class NoisyClips(Dataset[dict[str, Tensor]]):
    """Each clip's spectrum, clean and with noise. The trainer seeds the noise, so a continued run draws the same."""

    def __init__(self, files: list[Path], rate: int) -> None:
        self.files, self.rate = files, rate

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        samples, _ = soundfile.read(self.files[index], LONGEST_SECONDS * self.rate, dtype="float32", always_2d=True)
        clean = torch.from_numpy(samples).mean(dim=1)
        waves = torch.stack([clean, clean + 0.1 * torch.randn_like(clean)])
        spectra = torch.stft(waves, FFT, HOP, window=WINDOW, pad_mode="constant", return_complex=True).mT
        return {"clean": spectra[0], "noisy": spectra[1]}

    @staticmethod
    def data_collator(clips: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        batch = {name: pad_sequence([clip[name] for clip in clips], batch_first=True) for name in ("clean", "noisy")}
        return {**batch, "frames": torch.tensor([len(clip["clean"]) for clip in clips])}


class Denoiser(TrainerModel):
    """Predicts how much of each frequency to keep in each frame."""

    def __init__(self, rate: int, width: int = 128) -> None:
        super().__init__()
        self.rate = rate
        # Only the first layer sees neighbouring frames, so padding cannot reach a clip's own.
        self.context = nn.Conv1d(FFT // 2 + 1, width, kernel_size=5, padding=2)
        self.gain = nn.Sequential(nn.GELU(), nn.Linear(width, FFT // 2 + 1), nn.Sigmoid())

    def forward(self, noisy: Tensor) -> Tensor:
        cleaned: Tensor = noisy * self.gain(self.context(noisy.abs().log1p().mT).mT)
        return cleaned

    def batch_weight(self, batch: dict[str, Tensor]) -> int:
        """The loss is a mean over frames. With this, accumulated gradients and reported means are too."""
        return int(batch["frames"].sum())

    def train_step(self, batch: dict[str, Tensor], criterion: Any, optimizer_idx: Any = None) -> tuple[Any, Any]:
        cleaned = self(batch["noisy"])
        errors = (cleaned.abs().log1p() - batch["clean"].abs().log1p()).square().mean(dim=2)
        is_real = torch.arange(errors.shape[1], device=errors.device) < batch["frames"][:, None]
        return {"cleaned": cleaned}, {"loss": errors[is_real].mean()}

    def eval_log(self, batch: dict[str, Tensor], outputs: dict[str, Tensor], logger: Any, steps: int) -> None:
        versions = {"noisy": batch["noisy"], "cleaned": outputs["cleaned"], "clean": batch["clean"]}
        spectra = {name: each[0, : batch["frames"][0]].T.cpu() for name, each in versions.items()}
        figure = Figure(figsize=(9, 3), layout="constrained")
        for place, (name, spectrum) in enumerate(spectra.items(), start=1):
            axes = figure.add_subplot(1, len(spectra), place, title=name, xticks=[], yticks=[])
            axes.imshow(spectrum.abs().log1p().numpy(), origin="lower", aspect="auto", vmin=0, vmax=3)
        logger.eval_figures(steps, {"spectrograms": figure})
        waves = {name: torch.istft(each, FFT, HOP, window=WINDOW).numpy() for name, each in spectra.items()}
        logger.eval_audios(steps, waves, self.rate)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a denoiser. Other flags go to the trainer.", allow_abbrev=False)
    parser.add_argument("--wavs", type=Path, help="A folder of WAV files with one sample rate.")
    folder = parser.parse_known_args()[0].wavs
    if folder is None:
        write_whistles(folder := Path("data/whistles"))
    found = {path: soundfile.info(path) for path in sorted(folder.rglob("*")) if path.suffix.lower() == ".wav"}
    files = [path for path, info in found.items() if info.frames >= FFT]
    if len(files) < 2:
        parser.error(f"{folder} has {len(files)} usable WAV file(s). It takes two: one to train on, one to evaluate.")
    rate, *other_rates = sorted({found[path].samplerate for path in files})
    if other_rates:
        parser.error(f"The files have the sample rates {[rate, *other_rates]}. Resample them to one.")

    torch.manual_seed(0)
    held_out = NoisyClips(files[::8], rate)
    train = NoisyClips([path for place, path in enumerate(files) if place % 8], rate)
    config = TrainerConfig(run_name="denoiser", epochs=10, batch_size=4, lr=0.003, lr_scheduler="WarmupCosine")
    trainer = Trainer(TrainerArgs(), config, model=Denoiser(rate), train_dataset=train, eval_dataset=held_out)
    trainer.fit()
    print(f"To look and listen: tensorboard --logdir {trainer.output_path}")


if __name__ == "__main__":
    main()
