"""The settings of a run. `from __future__ import annotations` must stay out of here: coqpit cannot read it."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeVar

from coqpit import Coqpit

from trainer.errors import SettingError
from trainer.settings.files import read_settings
from trainer.settings.names import unknown_setting
from trainer.settings.privacy import TEXT_ARGUMENTS
from trainer.settings.values import assign, check_values

_PRECISIONS = {"float16": "fp16", "half": "fp16", "16": "fp16", "bfloat16": "bf16", "float32": "fp32", "32": "fp32"}

# The default of a switch that is decided from the job. Its type stays `bool`: coqpit's own flag parser, which TTS's
# scripts use, reads "false" as true for a `bool | None`.
_UNSTATED: Any = None

T = TypeVar("T")


def _setting(default: T, text: str, **limits: Any) -> T:
    """A field with its help text.

    `limits` are `least` (a lower bound), `most`, `choices`, their `synonyms`, `may_be_none` and `is_duration`.
    """
    metadata = {"help": text, "publish": TEXT_ARGUMENTS if isinstance(default, dict) else True, **limits}
    if isinstance(default, dict | list):
        return field(default_factory=type(default), metadata=metadata)
    return field(default=default, metadata=metadata)


class _Settings(Coqpit):
    """What both settings classes share: an unknown keyword is answered with the nearest name."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # The dataclass would raise too, but without the nearest name.
        parameters = inspect.signature(cls.__init__).parameters if kwargs else {}
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            known = {*parameters, *(each.name for each in fields(cls))} - {"self"}
            for name in (each for each in kwargs if each not in known):
                raise SettingError(misplaced(name, cls) or unknown_setting(name, known, f"{cls.__name__} setting"))
        return super().__new__(cls)


@dataclass
class TrainerArgs(_Settings):
    """How this launch starts. Each field is also a flag: `--continue_path output/run-...`."""

    continue_path: str = _setting("", "Run folder, checkpoint or saved model to train on from, exactly.")
    restore_path: str = _setting("", "Checkpoint, export or hf://user/repo whose weights start a new run.")
    best_path: str = _setting("", "Checkpoint whose target value a new best model has to beat.")
    use_ddp: bool = _setting(False, "Set by Coqui's launcher. No effect: the environment tells the process count.")
    use_accelerate: bool = _setting(False, "Create `trainer.accelerator` at the start and take the device from it.")
    grad_accum_steps: int = _setting(1, "Batches per process in one update.", least=1)
    overfit_batch: bool = _setting(False, "Train on the first batch at every step, for debugging.")
    skip_train_epoch: bool = _setting(False, "Evaluate and test once, without training.")
    start_with_eval: bool = _setting(False, "Evaluate before the first step.")
    small_run: int | None = _setting(None, "Use only this many training and evaluation samples.", least=1)
    gpu: int | None = _setting(None, "Index of the GPU for a single process.", least=0)
    rank: int = _setting(0, "Set by Coqui's launcher. No effect.", least=0)
    group_id: str = _setting("", "Set by Coqui's launcher. No effect.")
    auto_resume: bool = _setting(False, "Continue the newest run of this run_name if there is one, else start.")
    branch: bool = _setting(False, "Go on from continue_path in a new run folder.")
    dry_run: int | None = _setting(
        None, "Train this many updates, evaluate, save and load, all in a throwaway folder.", least=1
    )
    accept_changed_data: bool = _setting(False, "For this launch: go on although the data is another.")


@dataclass
class TrainerConfig(_Settings):
    """What a run does; saved as its `config.json`. Each field is also a flag: `--config.lr 3e-4`."""

    output_path: str = _setting("output", "Folder or fsspec URL in which run folders are made.")
    logger_uri: str | None = _setting(None, "Address of the MLflow or Aim store.")
    run_name: str = _setting("run", "Start of the run folder's name, and the run's name on dashboards.")
    project_name: str | None = _setting(None, "Project or experiment on dashboards.")
    run_description: str = _setting("", "Notes, shown at the start and on dashboards.")
    print_step: int = _setting(25, "Steps between progress lines.", least=1)
    plot_step: int = _setting(100, "Steps between records in the metric files and dashboards.", least=1)
    model_param_stats: bool = _setting(False, "Send weight statistics to dashboards after each epoch.")
    wandb_entity: str | None = _setting(None, "Weights & Biases user or team.")
    dashboard_logger: str = _setting("tensorboard", "Dashboard names joined by commas, or 'none'.")
    save_on_interrupt: bool = _setting(True, "Save a checkpoint on Ctrl-C.")
    log_model_step: int | None = _setting(
        None, "Steps between `train_log` calls (default save_step). If set, checkpoints go to dashboards too.", least=1
    )
    save_step: int = _setting(10000, "Steps between checkpoints.", least=1)
    save_n_checkpoints: int | None = _setting(5, "Checkpoints to keep. 0 or None keeps all.", least=0)
    save_checkpoints: bool = _setting(True, "Write periodic and final checkpoints. Best models are saved regardless.")
    save_all_best: bool = _setting(False, "Keep earlier best models.")
    save_best_after: int = _setting(0, "First step at which a best model is saved.")
    target_loss: str | None = _setting(None, "Metric that picks the best model (default: the loss).")
    print_eval: bool = _setting(False, "Print each evaluation step.")
    test_delay_epochs: int = _setting(0, "First epoch after which the model's `test_run` is called.")
    run_eval: bool = _setting(True, "Evaluate after each epoch, if there is evaluation data.")
    run_eval_steps: int | None = _setting(None, "Steps between further evaluations within an epoch.", least=1)
    distributed_backend: str = _setting("nccl", "Backend for processes on GPUs. Others use gloo.")
    distributed_url: str = _setting("tcp://localhost:54321", "Set for Coqui's launcher. No effect.")
    mixed_precision: bool = _setting(_UNSTATED, "Run steps under autocast (default: if precision is bf16).")
    precision: str = _setting(
        "fp16",
        "Type for mixed precision. fp16 brings a scaler.",
        choices=("fp16", "bf16", "fp32"),
        synonyms=_PRECISIONS,
    )
    epochs: int = _setting(1000, "Epochs in the whole run. Left unset, it gives way to any other limit.", least=0)
    batch_size: int = _setting(32, "Samples in one process's training batch.", least=1, may_be_none=True)
    eval_batch_size: int = _setting(16, "Samples in one process's evaluation batch.", least=0, may_be_none=True)
    grad_clip: float | list[float] = _setting(0.0, "Largest gradient norm, or one per optimizer. 0 or less is off.")
    scheduler_after_epoch: bool = _setting(
        _UNSTATED, "Advance schedules per epoch, or else per update (default: by kind)."
    )
    lr: float | list[float] = _setting(
        0.001, "Learning rate of an optimizer built by name. As a flag, of any.", least=0
    )
    optimizer: str | list[str] | None = _setting(None, "Name in torch.optim (default: `default_optimizer`).")
    optimizer_params: dict[str, Any] | list[dict[str, Any]] = _setting({}, "Further arguments for that optimizer.")
    lr_scheduler: str | list[str] | None = _setting(None, "Name of a schedule, or one per optimizer.")
    lr_scheduler_params: dict[str, Any] = _setting({}, "Arguments for that schedule.")
    use_grad_scaler: bool = _setting(False, "Scale the loss even without fp16.")
    allow_tf32: bool = _setting(False, "Allow TF32 matrix products on GPUs.")
    cudnn_enable: bool = _setting(True, "Sets torch.backends.cudnn.enabled.")
    cudnn_deterministic: bool = _setting(False, "Sets torch.backends.cudnn.deterministic.")
    cudnn_benchmark: bool = _setting(False, "Sets torch.backends.cudnn.benchmark.")
    training_seed: int = _setting(54321, "Seed of the data order, torch, NumPy and `random`.", least=0, most=2**63 - 1)
    max_updates: int | None = _setting(None, "Stop after this many applied updates.", least=1)
    save_minutes: float | None = _setting(30.0, "Minutes between checkpoints by the clock. 0 is off.", least=0)
    target_mode: str | None = _setting(None, "Direction of target_loss (default: its own).", choices=("min", "max"))
    shuffle: bool = _setting(True, "Shuffle a training dataset each epoch.")
    drop_last: bool = _setting(False, "Leave out a training dataset's short last batch.")
    num_loader_workers: int = _setting(0, "Worker processes for a training dataset.", least=0)
    num_eval_loader_workers: int = _setting(0, "Worker processes for an evaluation dataset.", least=0)
    on_nonfinite: str = _setting("skip", "What a NaN or infinite update leads to.", choices=("skip", "raise", "off"))
    on_oom: str = _setting("split", "What running out of memory leads to.", choices=("split", "skip", "raise"))
    progress: bool = _setting(True, "Show a bar in a terminal or notebook, and plain lines elsewhere.")
    device: str | None = _setting(None, "Such as cpu, cuda:1 or mps (default: the best there is).")
    compile: bool = _setting(False, "Run the forward pass and loss through torch.compile.")
    channels_last: bool = _setting(False, "Keep convolution weights in channels-last memory format.")
    sharding: str = _setting("none", "Shard the model over the processes with FSDP2.", choices=("none", "fsdp", "hsdp"))
    train_for: str | None = _setting(None, "Stop after this duration, such as '2B tokens' or '11 h'.", is_duration=True)
    evaluate_every: str | None = _setting(None, "Duration between further evaluations.", is_duration=True)
    checkpoint_every: str | None = _setting(None, "Duration between further checkpoints.", is_duration=True)
    max_eval_batches: int | None = _setting(None, "Evaluate only this many batches of each set.", least=1)
    save_n_best: int = _setting(1, "Best models to keep.", least=1)
    save_frozen: bool = _setting(True, "If false, parameters that the run has not trained are stored as checksums.")
    weight_decay_on: str = _setting(
        "all", "Which parameters decay. Matrices have two or more dimensions.", choices=("all", "matrices")
    )
    on_spike: str = _setting("clip", "What a sudden, huge gradient leads to.", choices=("clip", "warn", "skip", "off"))
    on_bad_sample: str = _setting("raise", "What an unreadable sample leads to.", choices=("raise", "skip"))
    stall_minutes: float = _setting(30.0, "Minutes without progress that make a stall. 0 is off.", least=0)
    on_stall: str = _setting("warn", "What a stall leads to.", choices=("warn", "exit"))
    shard_size: int | None = _setting(None, "With hsdp, the processes that share one copy (default: a node).", least=1)
    activation_checkpointing: bool = _setting(False, "Recompute each block's activations in backward.")
    master_weights: bool = _setting(True, "Update trained bf16 parameters through a float32 copy.")
    restore_skip: list[str] = _setting([], "Patterns of tensors that `restore_path` is meant to leave as they are.")
    skip_padding: bool = _setting(True, "Leave out work on padding and on positions without a target, where safe.")
    optimizer_every: list[int] | None = _setting(None, "For each optimizer, the updates from one step to its next.")

    @classmethod
    def load(cls, source: str | os.PathLike[str] | Mapping[str, Any]) -> Self:
        """Read `source`: a JSON or YAML file, or a mapping. An unknown key or a wrong value is an error."""
        config = cls()
        for name, value in read_settings(source).items():
            try:
                assign(config, name, value)
            except SettingError as error:
                origin = "" if isinstance(source, Mapping) else f"{os.fspath(source)}: "
                raise SettingError(f"{origin}{misplaced(name, cls) or error}") from None
        check_values(config, TrainerConfig)
        return config


def autocast_precision(config: TrainerConfig) -> str | None:
    """The `precision` that steps run in, or None without mixed precision."""
    is_mixed = config.precision == "bf16" if config.mixed_precision is None else config.mixed_precision
    return config.precision if is_mixed and config.precision != "fp32" else None


def misplaced(name: str, given_to: type) -> str | None:
    """The message for a field of one settings class that was given to another class."""
    if name in getattr(given_to, "__dataclass_fields__", ()):
        return None
    home = next((cls.__name__ for cls in (TrainerArgs, TrainerConfig) if name in cls.__dataclass_fields__), None)
    return home and f"{name!r} is a field of {home}, not of {given_to.__name__}. Use {home}({name}=...)."
