"""Coqui's helpers for several processes.

This is a package on purpose. Coqui's trainer has a `distributed.py` here, which it always imports, and Python prefers
a package to a module. So this file still runs after that trainer has been installed over ours, and can say so. For the
same reason it imports nothing of ours but `trainer.installation`.
"""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from trainer.installation import refuse_if_overwritten

__all__ = [
    "get_rank",
    "is_dist_avail_and_initialized",
    "is_main_process",
    "rank_zero_logger_info",
    "rank_zero_only",
    "rank_zero_print",
    "reduce_tensor",
]

refuse_if_overwritten()

P = ParamSpec("P")
T = TypeVar("T")


def is_dist_avail_and_initialized() -> bool:
    """Whether the processes have joined up, which the trainer's constructor does."""
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    """This process's number. Before the processes have joined up, it is the launcher's word."""
    return dist.get_rank() if is_dist_avail_and_initialized() else int(os.environ.get("RANK") or 0)


def is_main_process() -> bool:
    """Whether this is process 0."""
    return not get_rank()


def rank_zero_only(fn: Callable[P, T]) -> Callable[P, T | None]:
    """Make the function `fn` do nothing on all processes but the main one."""

    @functools.wraps(fn)
    def on_main(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return None if get_rank() else fn(*args, **kwargs)

    return on_main


def rank_zero_print(message: str, *args: Any, **kwargs: Any) -> None:
    """On the main process, `print` the `message`, with `args` and `kwargs`."""
    rank_zero_only(print)(message, *args, **kwargs)


def rank_zero_logger_info(message: str, logger: logging.Logger, *args: Any, **kwargs: Any) -> None:
    """On the main process, give `message`, `args` and `kwargs` to the `logger`'s `info`."""
    rank_zero_only(logger.info)(message, *args, **kwargs)


def reduce_tensor(tensor: torch.Tensor, num_gpus: int) -> torch.Tensor:
    """The sum of `tensor` over the processes, divided by `num_gpus`. The given tensor is left as it is."""
    total = tensor.detach().clone()
    if is_dist_avail_and_initialized():
        dist.all_reduce(total)
    return total / num_gpus
