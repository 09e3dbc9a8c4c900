"""The processes of one job, and the small messages by which they agree. Alone, each call is a plain one."""

import atexit
import contextlib
import functools
import os
import pickle
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainer.core import torch_internals
from trainer.errors import SettingError
from trainer.parallel import rendezvous
from trainer.parallel.meetings import Meetings

T = TypeVar("T")

_EXIT_PAUSE_SECONDS = 0.05
_EXIT_PAUSES = 100
_MINUTES_TO_SAVE_STALLED = 10


def launched_count() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def _refuse_separate_tasks() -> None:
    if (tasks := os.environ.get("SLURM_STEP_NUM_TASKS", "1")) != "1" and "WORLD_SIZE" not in os.environ:
        raise SettingError(
            f"srun has started {tasks} tasks, and each would train a run of its own on all the data. For one run, "
            "start torchrun or trainer.distribute in one task per node, or set RANK, WORLD_SIZE, MASTER_ADDR and "
            "MASTER_PORT. If they are meant to be separate, set WORLD_SIZE=1."
        )


def timeout_for(stall_minutes: float) -> timedelta:
    """How long a collective waits: until the watchdog has seen a stall and saved, and at least torch's default."""
    wanted = timedelta(minutes=2 * stall_minutes + _MINUTES_TO_SAVE_STALLED)
    return max(wanted, dist.constants.default_pg_timeout)


class Processes:
    """This process's place in the job. Every process must make the same calls, in the same order."""

    def __init__(self, rank: int = 0, world_size: int = 1, group: Any = None) -> None:
        self.rank = rank
        self.world_size = world_size
        self.is_main = rank == 0
        self.is_distributed = world_size > 1
        self.group = group
        self._meetings: Meetings | None = None

    @classmethod
    def join(cls, device: torch.device, gpu_backend: str, stall_minutes: float) -> "Processes":
        """Join the job that a launcher has described in the environment, if there is one."""
        if launched_count() == 1:
            _refuse_separate_tasks()
            return cls()
        if not dist.is_initialized():
            store, rank, count = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
            store = rendezvous.fresh_store(store, rank, count)
            backend = gpu_backend if device.type == "cuda" else "gloo"
            if backend != "gloo":
                rendezvous.refuse_shared_gpu(store, rank, count, device)
            with rendezvous.connecting_gloo() if backend == "gloo" else contextlib.nullcontext():
                dist.init_process_group(
                    backend, store=store, rank=rank, world_size=count, timeout=timeout_for(stall_minutes)
                )
            atexit.register(_leave, backend, store, count)
        atexit.unregister(_wait_for_gloo)  # once for any number of trainers, and whoever made the group
        atexit.register(_wait_for_gloo)
        processes = cls(dist.get_rank(), dist.get_world_size(), _message_group(dist.group.WORLD))
        processes._meetings = _meetings(dist.group.WORLD)
        return processes

    def wait_longer_than(self, stall_minutes: float) -> None:
        """For all process groups, also the script's and a mesh's. A timeout that is longer already stays."""
        if self.is_distributed and stall_minutes:
            torch_internals.raise_timeouts(timeout_for(stall_minutes))

    def meet(self, call: str) -> None:
        """At the start of a public call that every process must make. It raises if another does not."""
        if self.is_distributed and self._meetings is not None:
            self._meetings.meet(call, torch_internals.timeout_of(self.group).total_seconds())

    def exchanges_begun(self) -> int:
        """This process's meetings, and its collectives in all groups. Any thread may ask."""
        if self._meetings is None:
            return 0
        return self._meetings.count + sum(map(torch_internals.collectives_begun, torch_internals.own_groups()))

    def for_another_thread(self) -> "Processes":
        """The same processes, with messages that cannot be mistaken for the loop's."""
        return Processes(self.rank, self.world_size, _background_group(dist.group.WORLD))

    @contextlib.contextmanager
    def alone(self, needed: bool) -> Iterator[None]:
        """Act as the only process, for work that the others do not take part in."""
        before = self.world_size, self.is_distributed
        self.world_size, self.is_distributed = (1, False) if needed else before
        try:
            yield
        finally:
            self.world_size, self.is_distributed = before

    def group_for(self, tensor: torch.Tensor) -> Any:
        """NCCL takes no tensor from the CPU."""
        return self.group if tensor.is_cpu else None

    def sum(self, values: Sequence[float]) -> Sequence[float]:
        if not self.is_distributed:
            return values
        total = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(total, group=self.group)
        return total.tolist()

    def any(self, flag: bool) -> bool:
        return self.sum([flag])[0] > 0

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank, on every process."""
        if not self.is_distributed:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def gather_on_main(self, value: T) -> list[T]:
        """Every process's value on the main one; an empty list on the others."""
        if not self.is_distributed:
            return [value]
        values: list[Any] = [None] * self.world_size if self.is_main else []
        dist.gather_object(value, values or None, dst=0, group=self.group)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        if not self.is_distributed:
            return value
        box = [value if self.rank == source else None]
        dist.broadcast_object_list(box, src=source, group=self.group)
        return value if self.rank == source else box[0]  # type: ignore[return-value]

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on the main process. All processes get its result, or its error."""
        if not self.is_distributed:
            return work()
        if not self.is_main:
            failed, outcome = self.broadcast((False, None))
            if failed:
                raise outcome  # type: ignore[misc]
            return outcome  # type: ignore[return-value]
        try:
            result = work()
        except Exception as error:
            self.broadcast((True, _portable(error)))
            raise
        self.broadcast((False, result))
        return result

    def broadcast_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        """Give each process the main one's values, in place. A tensor whose size differs among them stays as it is."""
        dense = [each for each in tensors if each.layout == torch.strided] if self.is_distributed else []
        sizes = self.gather([each.nbytes for each in dense])
        for tensor, *everyones in zip(dense, *sizes, strict=False):
            if len(set(everyones)) > 1:
                continue
            values = tensor.detach().contiguous()
            as_bytes = values.flatten().view(torch.uint8)  # a backend may lack the dtype
            dist.broadcast(as_bytes, src=0, group=self.group_for(values))
            if values.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(values)


@functools.cache
def _message_group(world: object) -> Any:
    """Messages go over gloo, so that reading one never waits for a GPU."""
    with rendezvous.connecting_gloo():
        return None if dist.get_backend() == "gloo" else _gloo_group()


@functools.cache
def _background_group(world: object) -> Any:
    with rendezvous.connecting_gloo():
        return _gloo_group()


def _gloo_group() -> Any:
    timeout = max(torch_internals.timeout_of(None), dist.constants.default_pg_timeout)
    return dist.new_group(backend="gloo", timeout=timeout)


@functools.cache
def _meetings(world: Any) -> Meetings:
    """Under a prefix of their own, since a launcher's store outlives a restart."""
    messages = _message_group(world)
    processes = Processes(dist.get_rank(), dist.get_world_size(), messages)
    prefix = f"trainer/meetings/{processes.broadcast(uuid.uuid4().hex)}"
    store = dist.PrefixStore(prefix, torch_internals.default_store())  # type: ignore[attr-defined]
    groups = [world] if messages is None else [world, messages]
    return Meetings(
        store, processes.rank, processes.world_size, lambda: sum(map(torch_internals.collectives_begun, groups))
    )


def _wait_for_gloo() -> None:
    """Let gloo's threads free their last messages while Python still runs.

    They do so after the caller has its answer, and need the GIL for it. Asking for it during Python's shutdown aborts
    the process. `destroy_process_group` does not join them while DDP, a mesh or a script still holds the group.
    """
    for _ in range(_EXIT_PAUSES):
        time.sleep(_EXIT_PAUSE_SECONDS)
        if not _is_gloo_running():
            return


def _is_gloo_running() -> bool:
    """Only Linux tells. Elsewhere the first pause has to do."""
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # it has just ended
            if b"(pt_gloo_runloop) R" in (thread / "stat").read_bytes():
                return True
    return False


def _leave(backend: str, store: Any, count: int) -> None:
    """NCCL waits here for the others, which would hide a failure from the launcher. So it asks if all are leaving."""
    if dist.is_initialized() and (backend == "gloo" or _are_all_leaving(store, count)):
        dist.destroy_process_group()


def _are_all_leaving(store: Any, count: int) -> bool:
    with contextlib.suppress(RuntimeError):  # the store has gone with another process
        store.add("leaving", 1)
        for _ in range(_EXIT_PAUSES):
            if store.add("leaving", 0) == count:
                return True
            time.sleep(_EXIT_PAUSE_SECONDS)
        store.add("leaving", -1)
    return False


def _portable(error: Exception) -> Exception:
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"The main process failed: {error!r}")
    return copy
