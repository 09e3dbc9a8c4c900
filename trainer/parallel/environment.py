"""Choosing the device and the precision, from the settings, a launcher and Accelerate."""

import os
from typing import Any

import torch

from trainer.config import TrainerArgs, TrainerConfig, autocast_precision
from trainer.errors import SettingError
from trainer.parallel.processes import launched_count


def choose_device(config: TrainerConfig, gpu: int | None, accelerator: Any, may_take_mps: bool) -> torch.device:
    if config.device:
        try:
            device = torch.device(config.device)
        except RuntimeError:
            raise SettingError(f"Unknown device {config.device!r}. Try cpu, cuda, cuda:1 or mps.") from None
        if gpu is not None and (device.type == "cpu" or device.index not in (None, gpu)):
            raise SettingError(f"gpu={gpu} contradicts device={config.device!r}. Give one of them.")
        if accelerator is not None and accelerator.device.type != device.type:
            raise SettingError(f"The accelerator is on {accelerator.device}, which contradicts device={device}.")
    elif accelerator is not None:
        device = accelerator.device
    elif gpu is not None:
        device = torch.device("cuda")
    elif os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        device = torch.device("cpu")
    elif torch.cuda.is_available():
        device = torch.device("cuda")
    else:
        has_mps = may_take_mps and torch.backends.mps.is_available() and launched_count() == 1
        device = torch.device("mps" if has_mps else "cpu")
    if device.type == "cpu":
        return torch.device("cpu")  # Accelerate's `cpu:0` equals no tensor's device
    index = device.index if device.index is not None else gpu
    module = torch.get_device_module(device)
    count = module.device_count() if module.is_available() else 0
    if index is None:  # a launcher such as SLURM may show each process only its own
        index = 0 if count == 1 else int(os.environ.get("LOCAL_RANK", "0"))
    if index >= count:
        raise SettingError(f"GPU {index} does not exist: this process sees {count} {device.type} device(s).")
    if hasattr(module, "set_device"):
        module.set_device(index)
    return torch.device(device.type, index)


def adopt_launcher_settings(args: TrainerArgs, config: TrainerConfig, accelerator: Any) -> None:
    """Take over precision and accumulation from a given accelerator or `accelerate launch`, unless they clash."""
    if accelerator is not None:
        source, precision = "The accelerator", accelerator.mixed_precision
        steps = accelerator.gradient_accumulation_steps
        if accelerator.num_processes != launched_count():
            raise SettingError(
                f"The accelerator sees {accelerator.num_processes} process(es), but {launched_count()} were launched. "
                "Without GPUs, create it as Accelerator(cpu=True)."
            )
    else:
        source, precision = "accelerate launch", os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        given = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")
        steps = int(given) if given.isdecimal() else 1
    if precision != "no":
        if precision not in ("fp16", "bf16") or autocast_precision(config) not in (None, precision):
            raise SettingError(f"{source} asks for {precision}, which contradicts precision={config.precision!r}.")
        config.mixed_precision, config.precision = True, precision
    if steps != 1:
        if args.grad_accum_steps not in (1, steps):
            raise SettingError(
                f"{source} accumulates {steps} batches, which contradicts grad_accum_steps={args.grad_accum_steps}."
            )
        args.grad_accum_steps = steps


def make_accelerator(device: torch.device) -> Any:
    """An Accelerator that describes this job. Precision and accumulation stay with the trainer."""
    from accelerate import Accelerator

    return Accelerator(cpu=device.type == "cpu")


def set_backend_flags(config: TrainerConfig) -> None:
    """Apply the flags that differ from torch's defaults, and leave the others as the script has set them."""
    cudnn = torch.backends.cudnn
    cudnn.enabled = cudnn.enabled and config.cudnn_enable
    cudnn.deterministic = cudnn.deterministic or config.cudnn_deterministic
    cudnn.benchmark = cudnn.benchmark or config.cudnn_benchmark
    if config.allow_tf32:
        torch.backends.cuda.matmul.allow_tf32 = cudnn.allow_tf32 = True
