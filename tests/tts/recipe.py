"""Runs in the TTS environment: trains a tiny coqui-tts model as TTS's recipes do, with whichever `trainer` is first.

recipe.py JOB [trainer flags]    JOB is JSON with the keywords of `train`
recipe.py --serve                forks for each request on stdin, since importing TTS takes longer than a job
"""

import json
import os
import runpy
import signal
import sys
import time
import types
from pathlib import Path

import librosa
import numpy as np
import soundfile
import tokenizers
import torch
import torchaudio
import TTS
from TTS.config import BaseDatasetConfig, load_config
from TTS.tts import models as tts_models
from TTS.tts.configs.glow_tts_config import GlowTTSConfig
from TTS.tts.configs.overflow_config import OverflowConfig
from TTS.tts.configs.shared_configs import CapacitronVAEConfig
from TTS.tts.configs.tacotron2_config import Tacotron2Config
from TTS.tts.configs.vits_config import VitsConfig
from TTS.tts.datasets import load_tts_samples
from TTS.tts.layers.xtts.trainer.gpt_trainer import GPTArgs, GPTTrainer, GPTTrainerConfig
from TTS.tts.models.vits import VitsArgs
from TTS.utils.synthesizer import Synthesizer
from TTS.vocoder import models as vocoders
from TTS.vocoder.configs import MelganConfig, WavegradConfig

import trainer

HELD_OUT = 2  # of twelve clips, which leaves batches of 4, 4 and 2


def read_audio(path):
    frames, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return torch.from_numpy(frames.T.copy()), rate


# torchaudio reads through FFmpeg and a CUDA build of torch, and no longer has the `info` that TTS 0.27 calls.
torchaudio.load = read_audio
torchaudio.info = lambda path: types.SimpleNamespace(num_frames=soundfile.info(path).frames)


def xtts_arguments():
    """The files that its recipe downloads are made here. The DVAE keeps its random weights."""
    letters = ["[STOP]", "[UNK]", "[SPACE]", "[START]", "[en]", *"abcdefghijklmnopqrstuvwxyz."]
    vocabulary = tokenizers.models.BPE({each: number for number, each in enumerate(letters)}, [], unk_token="[UNK]")
    tokenizer = tokenizers.Tokenizer(vocabulary)
    tokenizer.add_special_tokens(letters[:5])
    tokenizer.save("vocabulary.json")
    torch.save(torch.ones(80), "mel_norms.pth")
    torch.save({}, "dvae.pth")
    return GPTArgs(
        tokenizer_file="vocabulary.json",
        mel_norm_file="mel_norms.pth",
        dvae_checkpoint="dvae.pth",
        min_conditioning_length=4000,
        max_conditioning_length=8000,
        gpt_layers=1,
        gpt_n_model_channels=32,
        gpt_n_heads=2,
        gpt_num_audio_tokens=34,
        gpt_start_audio_token=32,
        gpt_stop_audio_token=33,
        gpt_use_perceiver_resampler=True,
        decoder_input_dim=32,
    )


def make_config(kind, corpus, **changes):
    common = {"run_name": kind, "output_path": "runs", "epochs": 2, "batch_size": 4, "eval_batch_size": 2}
    common |= {"print_step": 1, "plot_step": 1, "test_delay_epochs": 100}
    speech = {
        "datasets": [BaseDatasetConfig(formatter="ljspeech", meta_file_train="metadata.csv", path=corpus)],
        "eval_split_size": 0.17,
        "text_cleaner": "basic_cleaners",
        "test_sentences": ["Good day."],
    }
    sound = {"data_path": f"{corpus}/wavs", "seq_len": 2048, "pad_short": 512, "eval_split_size": HELD_OUT}
    if kind == "glow":
        sizes = {"hidden_channels_enc": 16, "hidden_channels_dec": 16, "hidden_channels_dp": 16}
        config = GlowTTSConfig(**speech, **sizes, num_flow_blocks_dec=2, num_block_layers=1, data_dep_init_steps=2)
        config.encoder_params.update(num_layers=1, hidden_channels_ffn=16)
    elif kind == "vits":
        sizes = VitsArgs(
            hidden_channels=16,
            hidden_channels_ffn_text_encoder=16,
            num_layers_text_encoder=1,
            num_layers_posterior_encoder=1,
            num_layers_flow=1,
            upsample_initial_channel_decoder=32,
            resblock_kernel_sizes_decoder=[3],
            resblock_dilation_sizes_decoder=[[1, 3, 5]],
            periods_multi_period_discriminator=[],
            spec_segment_size=8,
            use_sdp=False,
        )
        config = VitsConfig(**speech, model_args=sizes)
    elif kind == "tacotron":
        config = Tacotron2Config(**speech, r=7, max_decoder_steps=5)
    elif kind == "capacitron":
        config = Tacotron2Config(**speech, r=7, use_capacitron_vae=True, capacitron_vae=CapacitronVAEConfig())
        config.optimizer, config.grad_clip = "CapacitronOptimizer", 0.0
        config.optimizer_params = {"RAdam": {"betas": [0.9, 0.998]}, "SGD": {"lr": 1e-5, "momentum": 0.9}}
        config.lr_scheduler, config.scheduler_after_epoch = "StepwiseGradualLR", False
        config.lr_scheduler_params = {"gradual_learning_rates": [[0, 1e-3], [2, 5e-4]]}
    elif kind == "overflow":
        sizes = {"encoder_in_out_features": 16, "prenet_dim": 8, "memory_rnn_dim": 16, "outputnet_size": [16]}
        config = OverflowConfig(**speech, **sizes, hidden_channels_dec=8, num_flow_blocks_dec=1, num_block_layers=1)
        config.mel_statistics_parameter_path, config.max_sampling_time = "statistics.pt", 20
    elif kind == "xtts":
        speech["datasets"][0].language = "en"
        # Its test sentences fail under Transformers 5.27, with Coqui's trainer too.
        config = GPTTrainerConfig(**speech | {"test_sentences": []}, model_args=xtts_arguments(), lr=1e-3)
        config.optimizer, config.optimizer_params = "AdamW", {"weight_decay": 0.01}
        config.optimizer_wd_only_on_weights = True
    elif kind == "wavegrad":
        config = WavegradConfig(**sound, mixed_precision=False)
        config.model_params.update({"y_conv_channels": 4, "x_conv_channels": 8, "dblock_out_channels": [8, 8, 8, 8]})
        config.model_params.ublock_out_channels = [8, 8, 8, 8, 8]
        config.test_noise_schedule["num_steps"] = 2
    else:
        # A HiFi-GAN generator against MelGAN's discriminator: the pair whose sizes can be set.
        config = MelganConfig(**sound, steps_to_start_discriminator=2, target_loss="loss_1")
        config.discriminator_model_params = {"base_channels": 4, "max_channels": 16, "downsample_factors": [4, 4]}
        config.generator_model = "hifigan_generator"
        config.generator_model_params = {
            "upsample_factors": [8, 8, 2, 2],
            "upsample_kernel_sizes": [16, 16, 4, 4],
            "upsample_initial_channel": 32,
            "resblock_type": "1",
            "resblock_kernel_sizes": [3],
            "resblock_dilation_sizes": [[1, 3, 5]],
        }
    config.audio.update({"griffin_lim_iters": 10} if "griffin_lim_iters" in config.audio else {})
    config.update(common | changes)
    return config


def make_job(config):
    """The model, the training samples and the evaluation samples."""
    if "data_path" in config:
        clips = sorted(map(str, Path(config.data_path).glob("*.wav")))
        return vocoders.setup_model(config), clips[HELD_OUT:], clips[:HELD_OUT]
    described = config.datasets if TTS.__version__.startswith("0.27") else config
    samples = load_tts_samples(described, eval_split_size=config.eval_split_size)
    return (GPTTrainer if isinstance(config, GPTTrainerConfig) else tts_models.setup_model)(config), *samples


def speak(run, corpus):
    """A waveform from the run's best model, by TTS's own inference code."""
    config = load_config(f"{run}/config.json")
    if "data_path" not in config:
        return Synthesizer(tts_checkpoint=f"{run}/best_model.pth", tts_config_path=f"{run}/config.json").tts("Red sky.")
    model = vocoders.setup_model(config)
    model.load_checkpoint(config, f"{run}/best_model.pth", eval=True)
    mel = model.ap.melspectrogram(model.ap.load_wav(f"{corpus}/wavs/0.wav"))
    return model.inference(torch.from_numpy(mel)[None]).flatten().tolist()


def train_by_hand(model, samples, batches_per_update):
    """One epoch of a two-optimizer model in plain PyTorch, with gradients that wait apart for each optimizer."""
    config = model.config
    torch.manual_seed(config.training_seed)
    criteria, optimizers = model.get_criterion(), model.get_optimizer()
    with torch.random.fork_rng():
        batches = list(model.get_data_loader(config, is_eval=False, samples=samples, verbose=False))
    for start in range(0, len(batches), batches_per_update):
        window = batches[start : start + batches_per_update]
        total = sum(len(raw["tokens"]) for raw in window)
        for raw in window:
            batch = model.format_batch_on_device(model.format_batch(raw))
            for index, optimizer in enumerate(optimizers):
                own = optimizer.param_groups[0]["params"]
                loss = model.train_step(batch, criteria[index], index)[1]["loss"]
                (loss * (len(batch["tokens"]) / total)).backward(inputs=own)
                if raw is window[-1]:
                    torch.nn.utils.clip_grad_norm_(own, config.grad_clip[index])
                    optimizer.step()
                    optimizer.zero_grad()


def train(kind, corpus, config=(), kill_at=None, seed=0, ema=False, infer=False, by_hand=None, only_config=False):
    """Leaves what the test needs in `report_<rank>.pt`."""
    if kill_at is not None:
        os.setpgrp()  # so that the kill also ends the server of a vocoder's feature cache
    torch.manual_seed(seed)
    config = make_config(kind, corpus, **dict(config))
    if only_config:
        config.save_json("given.json")
        return
    model, train_samples, eval_samples = make_job(config)
    report = {"initial": {name: each.detach().clone() for name, each in model.named_parameters()}, "steps": []}
    report["shares"] = []  # of each batch in its update

    def note_share(job):
        if job.training:
            job.result["loss"].register_hook(lambda gradient: report["shares"].append(gradient.item()))

    def watch(job):
        optimizer = job.optimizer[0] if isinstance(job.optimizer, list) else job.optimizer
        step = {"lr": optimizer.param_groups[0]["lr"], "batch_size": job.train_loader.batch_size}
        step["r"] = model.decoder.r if kind == "tacotron" else None
        step["files"] = list(job.batch.get("audio_files", ())) if kind == "vits" and hasattr(job, "batch") else None
        report["steps"].append(step)
        if job.total_steps_done == kill_at:
            while not any(Path(job.output_path).glob("checkpoint_*.pth")):  # it is written in the background
                time.sleep(0.05)
            os.killpg(os.getpid(), signal.SIGKILL)

    if by_hand:
        train_by_hand(model, train_samples, by_hand)
    else:
        extras = {"hooks": [trainer.hooks.EMAHook(0.5)]} if ema else {}
        data = {"train_samples": train_samples, "eval_samples": eval_samples}
        callbacks = {"on_train_step_end": watch} | ({"after_loss": note_share} if kind == "xtts" else {})
        job = trainer.Trainer(
            trainer.TrainerArgs(), model.config, config.output_path, model=model, callbacks=callbacks, **data, **extras
        )
        job.fit()
        report |= {"run": os.path.abspath(job.output_path), "step": job.total_steps_done}
        report |= {"history": getattr(job, "history", None), "best": getattr(job, "best", None)}
        report["wave"] = np.asarray(speak(job.output_path, corpus)).tolist() if infer else None
    report["weights"] = {name: each.detach() for name, each in model.named_parameters()}
    report["trainer"] = os.path.dirname(trainer.__file__)
    torch.save(report, f"report_{os.environ.get('RANK', 0)}.pt")


def main():
    job = sys.argv.pop(1)
    if job.startswith("TTS."):
        runpy.run_module(job, run_name="__main__", alter_sys=True)
    else:
        train(**json.loads(job))


def serve():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    # What each job would otherwise import or compile for itself.
    librosa.istft(librosa.stft(np.zeros(4096, "float32")))
    librosa.filters.mel(sr=22050, n_fft=1024)
    for name in ("torch._dynamo", "torch.utils.tensorboard", "matplotlib.pyplot"):
        __import__(name)
    for line in sys.stdin:
        folder, *sys.argv[1:] = json.loads(line)
        if not (child := os.fork()):
            os.chdir(folder)
            with open("job.log", "w") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            return main()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers)


if __name__ == "__main__":
    serve() if sys.argv[1] == "--serve" else main()
