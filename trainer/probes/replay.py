"""The launch of `trainer replay`: train up to a past step, and look into its update."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints.shards import FOLDER as SHARDS
from trainer.core import batches, storage
from trainer.core.checksums import checksum_of_model
from trainer.core.events import Event, listed, read_events, read_starts
from trainer.core.weights import local_part, plain_name
from trainer.data.counter import UncuttableError
from trainer.data.window import Window
from trainer.engine.update import UpdateResult
from trainer.hooks.loop import LoopHook
from trainer.logging.files import JSONL_FILE, read_rows
from trainer.parts import Parts
from trainer.probes.digests import digest
from trainer.probes.exit import ProbeExit
from trainer.probes.gradients import GradientMeter
from trainer.probes.texts import text_of
from trainer.run.control import Decision

_CHARACTERS_SHOWN = 400
_OF_AN_UPDATE = ("nonfinite", "spike")
_VALUES = ("train/loss", "train/grad_norm")
_SAMPLES_NAMED = 8


class ReplayProbe(LoopHook):
    """The run's own loop does the training, in a throwaway folder. The original folder is only read."""

    def __init__(self, probe_exit: ProbeExit, parts: Parts) -> None:
        self._exit = probe_exit
        self._parts = parts
        self._request = probe_exit.request
        self._processes = probe_exit.processes
        self._meter = GradientMeter(parts)
        self._model = parts.model
        self._weights = parts.model_weights
        self._state = parts.run.state
        self._checkpointer = parts.checkpointer
        self._commands = parts.commands
        self._folder = parts.launch.open_folder().local
        self._first_step = 0
        self._start: int | None = None  # of the update that has the step
        self._has_saved = False
        self._has_updated = False
        self._first_bad: list[str] = []
        self._watching = contextlib.ExitStack()

    def run_opened(self) -> None:
        self._exit.note(has_begun=True)
        self._first_step = self._state.steps_done
        self._commands.follow_record(read_events(self._request.run))
        recorded = next((each.get("weights") for each in read_starts(self._request.run) if not each["step"]), None)
        if not self._request.start and recorded not in (None, checksum_of_model(self._model)):
            self._exit.finish(
                refusal="The run has no checkpoint at or before it, and the script builds other initial weights than "
                "the run had. A script that seeds torch before it builds the model can be replayed from step 0."
            )

    def window_taken(self, window: Window) -> None:
        step = self._state.steps_done
        if not step <= self._request.step < step + window.steps:
            return
        if self._request.save and not self._has_saved:
            self._exit.finish(refusal=f"It lies inside the update that begins at step {step}. Save that step.")
        self._start = step
        self._exit.note(step=step, samples=self._ranked_samples(window))
        self._watching.enter_context(self._watching_outputs())

    def _ranked_samples(self, window: Window) -> list[dict[str, Any]]:
        indices = window.source.taken_indices() or [[] for _ in window.batches]
        own = list(zip(window.batches, indices, strict=False))
        found = []
        try:
            with self._meter.opened():
                for batch, places in self._meter.in_common(own):
                    singles = self._meter.cut(batch, 1)
                    for number, single in enumerate(singles):
                        measured = self._meter.measure([single])
                        index = places[number] if len(places) == len(singles) else None
                        norm = self._meter.norm([each for own in measured.gradients for each in own])
                        found.append({"index": index, "loss": measured.loss, "grad_norm": norm})
                        if text := text_of(self._parts, single.raw, _CHARACTERS_SHOWN):
                            found[-1]["text"] = text
        except (UncuttableError, RuntimeError, ValueError) as error:
            self._exit.note(note=f"The samples cannot be run one by one, in eval mode: {error}")
            return []
        return found if self._processes.is_main or not self._meter.is_joint else []

    @contextlib.contextmanager
    def _watching_outputs(self) -> Iterator[None]:
        """A module's hook comes after those of its children, so the first is the innermost."""

        def look(module: nn.Module, inputs: object, outputs: object) -> None:
            tensors = (each for each in batches.leaves(outputs) if torch.is_tensor(each) and each.is_floating_point())
            if not self._first_bad and not all(local_part(each).to_dense().isfinite().all() for each in tensors):
                self._first_bad.append(names[module] or type(module).__name__)

        names = {module: plain_name(self._model, name) for name, module in self._model.named_modules()}
        with contextlib.ExitStack() as stack:
            for module in names:
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_hook(torch.compiler.disable(look)))
            yield

    def window_done(self, window: Window, result: UpdateResult) -> None:
        if self._start is not None:
            self._watching.close()
            self._has_updated = True
            losses = [float(term[1]) for term in result.terms if term[0].startswith("loss")]
            is_bad = result.skipped or result.is_discarded or not math.isfinite(sum(losses))
            self._exit.note(module=self._first_bad[0] if is_bad and self._first_bad else None)  # a mask is no fault

    def at_safe_point(self, decision: Decision) -> None:
        if self._has_updated:
            self._finish(self._matches())
        if self._request.save and self._state.steps_done == self._request.step and not self._has_saved:
            self._save()

    def run_ended(self) -> NoReturn:
        step = self._state.steps_done
        if self._request.save and step == self._request.step:
            self._save()
            self._exit.note(step=step, samples=[], note="The run ends here, so no update follows.")
            self._finish(None)
        self._exit.finish(refusal=f"The run ends at step {step}, before any update with this step.")

    def _finish(self, matches: bool | None) -> NoReturn:
        """A step may have no record of its own, and still follow one that came out differently."""
        steps = range(self._first_step, self._state.steps_done)
        if self._processes.is_main and (departure := first_departure(self._request.run, self._folder, steps)):
            self._exit.finish(matches=False, note=departure)
        self._exit.finish(matches=matches)

    def _save(self) -> None:
        self._has_saved = True
        self._checkpointer.save_now()
        if self._processes.is_main:
            path, target = self._checkpointer.last_checkpoint or "", storage.split(self._request.save)[0]
            shards = self._checkpointer.store.state_dict()["files"][storage.split(path)[1]]
            for name in storage.names(self._folder / shards) if shards and SHARDS.fullmatch(shards) else ():
                storage.copy(self._folder / shards / name, storage.join(target, f"{shards}/{name}"))
            storage.copy(path, self._request.save)

    def _matches(self) -> bool | None:
        """By all that the run has of this update: its events, its logged values, and the weights after it."""
        run, end = self._request.run, self._state.steps_done
        weights = digest(self._weights.state_dict()["model"])
        if not self._processes.is_main:
            return None
        agreements = []
        theirs, ours = self._events_in(run), self._events_in(self._folder)
        if theirs:
            agreements.append(bool(ours) and all(each in theirs for each in ours))
        agreements += compared_rows(run, self._folder).get(end, [])
        if storage.is_file(after := storage.join(run, f"checkpoint_{end}.pth")):
            saved = checkpoint_format.read(after, with_shards=False, mapped=True)
            if not saved.get("shards") and str(saved["state"]["phase"]) == "training":
                agreements.append(digest(saved["model"]) == weights)
        if agreements and ours and not theirs:
            return False
        return all(agreements) if agreements else None

    def _events_in(self, folder: storage.Location) -> list[Event]:
        own = (each for each in read_events(folder) if each["step"] == self._start and each["kind"] in _OF_AN_UPDATE)
        return [{key: each.get(key) for key in ("kind", "samples", "grad_norm", "weights")} for each in own]


def compared_rows(run: storage.Location, replay: storage.Location) -> dict[int, list[bool]]:
    """By step, whether each value that both have logged is the same."""
    theirs, ours = _rows(run), _rows(replay)
    return {
        step: [repr(row[name]) == repr(theirs[step][name]) for name in _VALUES if name in row and name in theirs[step]]
        for step, row in ours.items()
        if step in theirs
    }


def first_departure(run: storage.Location, replay: storage.Location, steps: range) -> str | None:
    """Where the replay of these steps has left the run's path, in words."""
    theirs, ours = _unreadable(run, steps), _unreadable(replay, steps)
    for step in sorted(theirs.keys() | ours.keys()):
        if differing := sorted(theirs.get(step, set()) ^ ours.get(step, set())):
            return (
                f"At step {step}, only one of the run and this replay could read the sample(s) "
                f"{listed(differing, _SAMPLES_NAMED)}. The data has changed, or fails only at times."
            )
    wrong = (step for step, same in compared_rows(run, replay).items() if step - 1 in steps and not all(same))
    first = min(wrong, default=None)
    return None if first is None else f"The logged values first differ at step {first}."


def _rows(folder: storage.Location) -> dict[int, dict[str, Any]]:
    rows: dict[int, dict[str, Any]] = {}
    for row in read_rows(storage.join(folder, JSONL_FILE)):
        rows.setdefault(row["step"], {}).update(row)
    return rows


def _unreadable(folder: storage.Location, steps: range) -> dict[int, set[str]]:
    found: dict[int, set[str]] = {}
    for event in read_events(folder):
        if event["kind"] == "bad_sample" and event["data"] == "train" and event["step"] in steps:
            found.setdefault(event["step"], set()).update(map(str, event["samples"]))
    return found
