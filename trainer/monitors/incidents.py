"""Recording unusual updates and unreadable samples, and warning of them."""

import logging
import shlex
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from trainer.checkpoints.provenance import without_private_words
from trainer.context import RunContext
from trainer.core import storage
from trainer.core.checksums import checksum_of_model
from trainer.core.events import EventLog, listed
from trainer.core.text import printable
from trainer.data.source import Feed
from trainer.data.window import Window
from trainer.engine.cutting import Cutter
from trainer.engine.update import UpdateResult
from trainer.errors import DataError, NonFiniteError
from trainer.hooks.loop import LoopHook
from trainer.optim.guard import Guard

log = logging.getLogger("trainer")

_SAMPLES_IN_A_WARNING = 64
_LOST_IN_A_ROW = (3, 100)  # windows, and samples in them, that show the data to be gone


class Incidents(LoopHook):
    """Each is known to all processes, so all call it, and the main one writes."""

    def __init__(
        self, run: RunContext, events: EventLog, guard: Guard, cutter: Cutter, model: nn.Module, run_folder: str
    ) -> None:
        self._processes = run.processes
        self._state = run.state
        self._context = run.step
        self._notices = run.notices
        self._events = events
        self._guard = guard
        self._cutter = cutter
        self._model = model
        self._run_folder = run_folder
        self._lost = (0, 0, -1)  # windows in a row, their samples, and the step at which they came

    def update_was_unusual(self, window: Window, outcome: UpdateResult | BaseException) -> None:
        if isinstance(outcome, UpdateResult):
            self._record_update(outcome.first_step, window.source, outcome)
        elif isinstance(outcome, NonFiniteError):  # all processes are here
            self._record_update(self._state.steps_done, window.source, None)

    def _record_update(self, step: int, source: Feed, result: UpdateResult | None) -> None:
        last = self._state.steps_done
        faults, self._guard.faults = self._guard.faults, []
        oom_warning, self._cutter.warning = self._cutter.warning, None
        everyones = self._processes.gather((source.taken_indices(), oom_warning))
        samples = [index for batches, _ in everyones for batch in batches for index in batch]
        warnings = [each.describe(step, last) for each in faults if not each.is_routine]
        facts: list[tuple[str, dict[str, Any]]] = []
        for fault in faults:
            own = {"skipped": fault.is_skipped, "detail": fault.describe(step, last), "grad_norm": fault.norm}
            if fault.is_skipped and not fault.is_routine and len(faults) == 1:  # for a replay to compare
                own["weights"] = checksum_of_model(self._model)
            facts.append((fault.kind, own))
        if result and result.is_dropped:
            warnings.append(f"Skipped the update at step {step}: out of memory.")
            facts.append(("oom", {"skipped": True, "detail": warnings[-1]}))
        elif result and result.split:
            warnings += [text for _, text in everyones if text][:1]
            facts.append(("oom", {"skipped": False, "detail": "The update was run in pieces."}))
        if result and result.is_discarded and not facts:
            facts.append(("nonfinite", {"skipped": False, "detail": "The loss is non-finite, in mid-accumulation."}))
        if self._processes.is_main:
            for kind, own in facts:
                self._events.add(step, kind, samples=samples, **own)
            if warnings:
                log.warning("%s", " ".join([*warnings, *self._pointers(step, samples)]))

    def _pointers(self, step: int, samples: list[Any]) -> Iterator[str]:
        if samples:
            yield f"Its samples: {printable(listed(samples, _SAMPLES_IN_A_WARNING))}."
        is_script = sys.argv[0].endswith(".py") and "ipykernel" not in sys.argv[0]
        script = without_private_words(sys.argv) if is_script else ["SCRIPT"]
        command = shlex.join(["trainer", "replay", "--run", self._run_folder, "--step", str(step), *script])
        yield f"To look into it: {storage.without_credentials(printable(command))}"

    def record_unreadable(self, window: Window) -> None:
        """Raises, on all processes, if the data is gone."""
        found = [each for own in self._processes.gather(window.source.unreadable()) for each in own]
        step, is_training = self._state.steps_done, self._context.training
        windows, lost, at = self._lost
        self._lost = (windows + 1, lost + len(found), step) if at == step else (1, len(found), step)
        if window.samples or not is_training:
            self._lost = (0, 0, -1)
        is_long_gap = all(now >= limit for now, limit in zip(self._lost, _LOST_IN_A_ROW, strict=False))
        if is_long_gap or any(each.is_one_of_most for each in found):
            raise DataError(
                f"Most samples cannot be read at step {step}, such as sample {found[0].place} ({found[0].error}). The "
                "data seems to be gone, as with a lost mount. Bring it back, and continue the run."
            )
        if self._processes.is_main:
            facts = {"samples": [each.place for each in found], "data": "train" if is_training else "eval"}
            self._events.add(step, "bad_sample", **facts, detail=found[0].error)
            self._notices.warn(
                "Sample %s cannot be read (%s), and is left out of its batch. events.jsonl lists all such samples.",
                found[0].place,
                printable(found[0].error),
            )
