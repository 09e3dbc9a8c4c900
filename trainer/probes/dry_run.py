"""`--dry_run 3`: a few updates, an evaluation, a save and a load, and an estimate of the whole run."""

import logging
import statistics
import sys
import time
import weakref

import torch

from trainer.core import storage
from trainer.core.activity import Activity
from trainer.core.text import file_size, printable, time_span
from trainer.data.window import Window
from trainer.engine.update import UpdateResult
from trainer.hooks.loop import LoopHook
from trainer.parts import Parts
from trainer.probes.texts import text_of

log = logging.getLogger("trainer")

_CHARACTERS_SHOWN = 2000


class DryRun(LoopHook):
    """The run ends as it would at a limit, so the loop itself evaluates and saves."""

    def __init__(self, parts: Parts) -> None:
        self._parts = weakref.proxy(parts)
        self._launch = parts.launch
        self._state = parts.run.state
        self._clock = parts.run.clock
        self._length = parts.length
        self._evaluations = parts.evaluations
        self._checkpointer = parts.checkpointer
        self._seconds: list[float] = []  # of each update, with its loading
        self._spent = 0.0
        self._share_before: float | None = None
        self._share_after: float | None = None
        self._has_reported = False

    def run_opened(self) -> None:
        if not self._seconds:
            self._length.cut_off_at = self._state.updates_done + (self._launch.dry_run or 0)

    def window_taken(self, window: Window) -> None:
        if not self._seconds:
            self._share_before = self._length.share_done()
            if window.batches and (text := text_of(self._parts, window.batches[0].raw, _CHARACTERS_SHOWN)):
                log.info("The first sample, with what is trained on in [[ ]]:\n%s", printable(text))

    def window_done(self, window: Window, result: UpdateResult) -> None:
        self._seconds.append(self._clock.training_seconds - self._spent)
        self._spent = self._clock.training_seconds
        self._share_after = self._length.share_done()

    def run_ended(self) -> None:
        if self._has_reported or not self._seconds:
            return
        self._has_reported = True
        checkpointer, began = self._checkpointer, time.perf_counter()
        path = checkpointer.save_now()
        saving = time.perf_counter() - began
        checkpointer.reload(checkpointer.read_own(path), path)
        lines = {"Time": self._time(), "Memory": self._memory(), "Checkpoint": self._disk(path, saving)}
        steps = "training, evaluating" if self._evaluations.is_on else "training"
        table = "\n".join(f"{name + ':':<12}{text}" for name, text in lines.items())
        log.info("Dry run: %s, saving and loading all work. Estimates for the whole run:\n%s", steps, table)
        log.info("Its folder is thrown away. The model keeps these %d updates: build it anew.", len(self._seconds))

    def _time(self) -> str:
        each = statistics.median(self._seconds[1:] or self._seconds)  # the first one warms up
        text = f"{time_span(each)} per update"
        before, after, limit = self._share_before, self._share_after, self._length.limit()
        if limit and limit.unit == "seconds":
            return f"{time_span(limit.total)} of training, at {text}"
        if before is None or after is None or after <= before:
            return f"{text}. The data has no length, so set train_for for a total."
        updates = len(self._seconds) * (1 - before) / (after - before)
        return f"about {time_span(updates * each)} of training, at {text}{self._evaluation_time()}"

    def _evaluation_time(self) -> str:
        whole, steps = self._evaluations.expected_steps(), self._evaluations.steps_run
        if not (whole and steps):
            return ""
        return f", and {time_span(self._clock.seconds[Activity.EVALUATING] / steps * whole)} for each evaluation"

    def _memory(self) -> str:
        device = self._launch.device
        text = f"a peak of {file_size(max(self._launch.processes.gather(_peak_of_process())))} in a process"
        if device.type == "cuda":
            text += f", and {file_size(torch.cuda.max_memory_reserved(device))} on the GPU"
        return text

    def _disk(self, path: str, seconds: float) -> str:
        folder, name = storage.split(path)
        shards = self._checkpointer.store.state_dict()["files"].get(name)
        parts = [f"{shards}/{each}" for each in storage.names(storage.join(folder, shards))] if shards else []
        size, config = sum(storage.size(storage.join(folder, each)) for each in (name, *parts)), self._launch.config
        text = f"{file_size(size)}, written in {time_span(seconds)}"
        if config.save_all_best or not config.save_n_checkpoints:
            return text
        kept = config.save_n_checkpoints * config.save_checkpoints + config.save_n_best + 1
        return f"{text}; up to {file_size(kept * size)} for all that are kept"


def _peak_of_process() -> int:
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
