"""One launch of `trainer check`: a few updates, with checksums of each."""

import copy
import math
from typing import Any, NoReturn

import torch
from torch import nn

from trainer.core import batches, serialization
from trainer.core.modes import taking_trained_state, trained_state
from trainer.core.weights import load_plain_state
from trainer.data.batch import Batch
from trainer.data.counter import UncuttableError
from trainer.data.window import Window
from trainer.engine.update import UpdateResult
from trainer.hooks.dispatcher import Listener
from trainer.hooks.loop import LoopHook
from trainer.parts import Parts
from trainer.probes.digests import Digests
from trainer.probes.exit import ProbeExit
from trainer.probes.gradients import GradientMeter
from trainer.probes.learning import LearningWatch
from trainer.run.control import Decision
from trainer.run.model_state import OutsideParameters
from trainer.scoring.averages import read_numbers

_WINDOWS_PER_UPDATE = 20  # at most: a loss scaler skips the first few, and a model may accumulate by itself
_BATCHES_TO_SPLIT = 6
_TOLERANCES = (1e-3, 5e-2)  # of a split gradient, in full and in half precision


class CheckProbe(LoopHook):
    """The first launch also tries what the others need not: learning, splitting, evaluating, saving and loading."""

    def __init__(self, probe_exit: ProbeExit, parts: Parts) -> None:
        self._exit = probe_exit
        self._request = probe_exit.request
        self._meter = GradientMeter(parts) if parts.engine.steps_per_update > 1 else None
        self._digests = Digests(parts.engine.modules, parts.optimization, parts.hooks, parts.datasets.train)
        self._trainer = parts.run.trainer
        self._state = parts.run.state
        self._modules = parts.engine.modules
        self._optimization = parts.optimization
        self._hooks = parts.hooks
        self._evaluations = parts.evaluations
        self._checkpointer = parts.checkpointer
        self._learning = LearningWatch(parts.modules, parts.optimization, probe_exit.processes)
        self._records: list[dict[str, Any]] = []
        self._open: dict[str, Any] | None = None  # the record of the update that is under way
        self._batches: list[Batch] = []
        parts.hooks.listen("after_update", Listener(self._after_own_update, "check", math.inf, is_ours=True))

    def run_opened(self) -> None:
        self._exit.note(has_begun=True)
        path = self._request.file("initial", self._exit.processes.rank)
        outside = OutsideParameters(self._modules, self._optimization)
        if self._request.role == "first":
            self._learning.before_update()
            weights = [{k: v for k, v in trained_state(each).items() if not _is_lazy(v)} for each in self._modules]
            initial = [weights, outside.state_dict(), self._hooks.state_dict()]
            torch.save(serialization.encode(initial, tensor=lambda tensor, where: tensor.detach()), path)
        elif self._request.role != "resume":
            weights, others, hooks = serialization.decode(torch.load(path, weights_only=False))  # our own file
            for module, own in zip(self._modules, weights, strict=True):
                with taking_trained_state(module):
                    load_plain_state(module, own, strict=False)
            outside.load_state_dict(others)
            self._hooks.load_state_dict(hooks)

    def window_taken(self, window: Window) -> None:
        state = self._state
        self._open = {"step": state.steps_done, "update": state.updates_done + 1}
        self._open["batch"] = batches.fingerprint([each.raw for each in window.batches])
        if self._request.role == "first":
            self._learning.before_update()
            if self._meter is not None:
                wanted = _BATCHES_TO_SPLIT - len(self._batches)
                self._batches += copy.deepcopy(window.batches[:wanted])

    def window_done(self, window: Window, result: UpdateResult) -> None:
        if self._open is not None:
            self._open["loss"] = repr(read_numbers([term[1] for term in result.terms if term[0].startswith("loss")]))

    def _after_own_update(self, trainer: object) -> None:
        """Of an inner loop that was written from scratch. It has no safe point, and we see none of its batches."""
        if self._open is None:
            self._records.append({"step": self._state.steps_done, "update": self._state.updates_done})
            self._records[-1] |= self._digests.state()
            if self._state.updates_done >= self._request.updates:
                self._exit.note(has_own_inner_loop=True)
                self.run_ended()

    def at_safe_point(self, decision: Decision) -> None:
        if self._open is None:
            return
        self._records.append(self._open | self._digests.state())
        self._open = None
        if len(self._records) == self._request.half:
            self._at_half_way()
        most = self._request.updates
        if self._state.updates_done >= most or self._state.steps_done >= most * _WINDOWS_PER_UPDATE * self._longest():
            self.run_ended()

    def _longest(self) -> int:
        """The steps in a window."""
        return max(1, self._state.steps_done - self._records[-1]["step"])

    def _at_half_way(self) -> None:
        if self._request.role == "repeat":
            self._checkpointer.save_now()
            self._checkpointer.store.pinned = self._checkpointer.last_checkpoint
            self._exit.note(checkpoint=self._checkpointer.last_checkpoint)
        elif self._request.role == "evaluation":
            self._evaluate()
            after = {"tensors": self._digests.tensors(), "attributes": self._digests.attributes()}
            self._exit.note(after_evaluation=after)

    def _evaluate(self) -> None:
        if self._evaluations.is_scheduled:
            self._evaluations.run_extra(record=False)
        self._trainer()._run_due_test()

    def run_ended(self) -> NoReturn:
        self._exit.note(
            records=self._records, updates=self._state.updates_done, evaluates=self._evaluations.is_scheduled
        )
        if self._request.role == "first":
            self._exit.note(learns=self._learning.finding(), stage="evaluating")
            self._evaluate()
            self._exit.note(split=self._split(), stage="saving")
            self._checkpointer.save_now()
            self._exit.note(stage="loading")
            path = self._checkpointer.last_checkpoint or ""
            self._checkpointer.reload(self._checkpointer.read_own(path), path)
        self._exit.finish()

    def _split(self) -> tuple[bool | None, str]:
        """Whether it holds, or None and why it cannot be told."""
        if (meter := self._meter) is None:
            return None, "The trainer does not accumulate in this job."
        is_half = self._optimization.has_half_precision
        gaps = []
        try:
            with meter.opened():
                for batch in meter.in_common(self._batches)[:_BATCHES_TO_SPLIT]:
                    if (size := batch.size()) < 2:
                        continue
                    whole, halves = meter.measure([batch]), meter.measure(meter.cut(batch, -(-size // 2)))
                    if whole.has_drawn:
                        return None, "The step draws random numbers even in eval mode."
                    for expected, actual in zip(whole.gradients, halves.gradients, strict=True):
                        apart = meter.norm([a - b for a, b in zip(expected, actual, strict=True)])
                        gaps += [apart / norm] if 0 < (norm := meter.norm(expected)) < math.inf else []
        except (UncuttableError, RuntimeError, ValueError) as error:
            return None, f"The halves of a batch could not be run in eval mode: {error}"
        if not gaps:
            return None, (
                "No batch has two rows and a finite gradient. Check with a batch_size of 2 or more, not packed."
            )
        if max(gaps) <= _TOLERANCES[bool(is_half)]:
            return True, "A batch's gradient equals that of its halves."
        return False, (
            f"A batch's gradient differs from that of its halves by {max(gaps):.1%}. If the loss is a mean, return it "
            "as Mean(loss, count). If it goes across samples, write it as a JointTask."
        )


def _is_lazy(value: object) -> bool:
    return isinstance(value, torch.Tensor) and nn.parameter.is_lazy(value)
