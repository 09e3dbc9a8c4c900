"""Memory use over time, and a warning when it only grows."""

import contextlib
import itertools
import logging
import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from trainer.core import storage, torch_internals
from trainer.core.state import crossed
from trainer.errors import SettingError
from trainer.hooks.base import BaseHook

if TYPE_CHECKING:
    from trainer.base import BaseTrainer

log = logging.getLogger("trainer")

_MB = 2**20
_WATCHED = {"process_mb": "The process's", "workers_mb": "The child processes'", "device_mb": "The device's"}
_ALLOCATOR_EVENTS_KEPT = 100_000


class MemoryProfilerHook(BaseHook):
    """Every `freq` steps, add the memory in use to `records`, and log it as `memory/...`.

    It warns once of memory that has risen steadily by `min_growth_mb`, over the last `window` records or over all.
    On a CUDA device with `snapshots`, the allocator's history is written to the run folder at that warning and when
    the run ends or fails. Open it at pytorch.org/memory_viz.

    The readings belong to one process, so a continued run starts them anew. The metric files keep the earlier ones.

    Args:
        freq: The steps between readings.
        window: The readings over which recent growth is judged.
        min_growth_mb: The least growth to warn of.
        snapshots: Whether to trace the CUDA allocator.
    """

    ord = 90

    def __init__(self, freq: int = 20, window: int = 20, min_growth_mb: float = 50, snapshots: bool = True) -> None:
        for name, value, least in (("freq", freq, 1), ("window", window, 4)):
            if not isinstance(value, int) or value < least:
                raise SettingError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        if not isinstance(min_growth_mb, int | float) or not min_growth_mb > 0:
            raise SettingError(f"min_growth_mb must be a number above 0, not {min_growth_mb!r}.")
        self.freq, self.window, self.min_growth_mb, self.snapshots = freq, window, min_growth_mb, snapshots
        self._start_afresh(None)

    def _start_afresh(self, trainer: "BaseTrainer | None") -> None:
        self.records: list[dict[str, float]] = []
        self._step_seen = 0
        self._warned: set[str] = set()
        self._is_tracing = False

    def before_epoch(self, trainer: "BaseTrainer") -> None:
        self._step_seen = trainer.total_steps_done
        if self.snapshots and trainer.device.type == "cuda" and not self._is_tracing:
            torch_internals.record_allocations(_ALLOCATOR_EVENTS_KEPT)
            self._is_tracing = True

    def after_step(self, trainer: "BaseTrainer") -> None:
        if not trainer.training:
            return
        before, self._step_seen = self._step_seen, trainer.total_steps_done
        if not crossed(self.freq, before, self._step_seen):
            return
        reading = _host_memory() | _device_memory(trainer.device)
        self.records.append({"step": self._step_seen, **reading})
        if trainer.is_main:
            trainer.log({f"memory/{name}": value for name, value in reading.items()}, self._step_seen)
        if len(self.records) >= self.window:
            self._look_for_growth(trainer)

    def _look_for_growth(self, trainer: "BaseTrainer") -> None:
        # A slow leak shows only over the whole run. An even sample of it keeps this check cheap.
        spans = (self.records[-self.window :], self.records[:: max(1, len(self.records) // (4 * self.window))])
        for name, span in itertools.product(_WATCHED, spans):
            growth = steady_growth([record.get(name, 0.0) for record in span])
            if growth >= self.min_growth_mb and name not in self._warned:
                self._warned.add(name)
                log.warning(
                    "%s memory has grown steadily, by %.0f MB between steps %d and %d. Look for a list or cache that "
                    "keeps batches, outputs, or losses without .item() or .detach().",
                    *(_WATCHED[name], growth, span[0]["step"], span[-1]["step"]),
                )
                self.dump_snapshot(trainer)

    def dump_snapshot(self, trainer: "BaseTrainer") -> str | None:
        """Write the CUDA allocator's snapshot to the `trainer`'s folder, and return its path if it is traced."""
        if not self._is_tracing:
            return None
        rank = torch.distributed.get_rank() if trainer.is_distributed else 0
        path = storage.join(trainer.output_path, f"memory_{trainer.total_steps_done}_rank{rank}.pickle")
        try:
            storage.write_bytes(path, pickle.dumps(torch_internals.recorded_allocations()))
        except (OSError, RuntimeError) as error:  # this may run on the way out of another error, which matters more
            log.warning("The memory snapshot could not be written: %s", error)
            return None
        log.info("Wrote the memory snapshot %s.", storage.without_credentials(path))
        return path

    def _finish(self, trainer: "BaseTrainer") -> None:
        if self._is_tracing:
            self.dump_snapshot(trainer)
            torch_internals.stop_recording_allocations()
            self._is_tracing = False

    after_fit = after_cancel = after_error = _finish


def steady_growth(values: Sequence[float]) -> float:
    """The rise from the first quarter's floor to the last one's, or 0 unless each quarter has its share in it.

    Floors ignore the peaks of long batches, and the shares rule out a warm-up or a single jump.
    """
    floors = [min(values[len(values) * part // 4 : len(values) * (part + 1) // 4]) for part in range(4)]
    total = floors[-1] - floors[0]
    return total if all(later - earlier > abs(total) / 10 for earlier, later in itertools.pairwise(floors)) else 0.0


def _host_memory() -> dict[str, float]:
    import psutil

    process = psutil.Process()
    reading = {"process_mb": process.memory_info().rss / _MB}
    for child in process.children():
        with contextlib.suppress(psutil.Error):  # a worker may end at any moment
            reading["workers_mb"] = reading.get("workers_mb", 0.0) + child.memory_info().rss / _MB
    return reading


def _device_memory(device: torch.device) -> dict[str, float]:
    if device.type == "mps":
        used, reserved = torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
        return {"device_mb": used / _MB, "device_reserved_mb": reserved / _MB}
    backend = getattr(torch, device.type, None)
    counters = {
        "device_mb": "memory_allocated",
        "device_reserved_mb": "memory_reserved",
        "device_peak_mb": "max_memory_allocated",
    }
    return {name: getattr(backend, call)(device) / _MB for name, call in counters.items() if hasattr(backend, call)}
