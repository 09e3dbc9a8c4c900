"""Meeting the other processes through the launcher's store, before there is a process group."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from trainer.errors import SettingError

_PAUSE_SECONDS = 0.01


def fresh_store(store: Any, rank: int, count: int) -> Any:
    """The store under a prefix that no earlier attempt has used.

    The launcher's store outlives a restart, and still holds the addresses of the dead workers. Launchers do not agree
    on the number of restarts, so each process asks the main one, under a name that is new.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"trainer/asks/{rank}", name)
        prefix = store.get(f"trainer/answers/{name}").decode()
        store.set(f"{prefix}/joined/{rank}", "")
    else:
        prefix = f"trainer/{name}"
        _answer_all(store, prefix, count)
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]


def _answer_all(store: Any, prefix: str, count: int) -> None:
    """A question may be a dead worker's, so a process has joined only once it says so under the prefix."""
    deadline = time.monotonic() + store.timeout.total_seconds()
    missing = list(range(1, count))
    while missing := [rank for rank in missing if not store.check([f"{prefix}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"The processes {missing} have not joined the job within {store.timeout}.")
        for question in (f"trainer/asks/{rank}" for rank in missing):
            if store.check([question]):
                store.set(f"trainer/answers/{store.get(question).decode()}", prefix)
        time.sleep(_PAUSE_SECONDS)


def refuse_shared_gpu(store: Any, rank: int, count: int, device: torch.device) -> None:
    """NCCL needs a GPU for each process, and would say so only at its first collective."""
    own = str(torch.cuda.get_device_properties(device).uuid)  # under SLURM, each task may know its own as GPU 0
    store.set(f"gpu/{rank}", own)
    places = [each.decode() for each in store.multi_get([f"gpu/{other}" for other in range(count)])]
    if sharing := [other for other, place in enumerate(places) if places.count(place) > 1]:
        raise SettingError(
            f"The processes {sharing} were given the same GPU. Leave out gpu and the index in device, so that each "
            "takes its own, and choose among the GPUs with --gpus or CUDA_VISIBLE_DEVICES."
        )


@contextlib.contextmanager
def connecting_gloo() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        error.add_note(
            "The trainer's own messages go over gloo, also beside NCCL. Set GLOO_SOCKET_IFNAME to a network interface "
            f"that all machines reach, such as eth0. It is {os.environ.get('GLOO_SOCKET_IFNAME') or 'not set'}."
        )
        raise
