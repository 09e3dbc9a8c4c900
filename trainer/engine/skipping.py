"""Deciding for each batch what work on padding to leave out."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from trainer.context import RunContext
from trainer.core.table import Stateful
from trainer.data.batch import Basis, Batch
from trainer.engine.inputs import ModelInputs
from trainer.engine.labels import Labels
from trainer.engine.readers import Readers
from trainer.huggingface import model_kinds
from trainer.padding import pieces, safety
from trainer.padding.calls import Call, Plan, count_targets
from trainer.padding.rows import Rows, rows_of
from trainer.padding.safety import Verdict

log = logging.getLogger("trainer")


class Skipper(Stateful):
    """Turns the default `forward` into smaller calls of the model. Its state is what the tests of safety have found.

    The rows of an update are dealt by length into as many batches as it had. On a CPU each is then cut further. On a
    device small passes cost more than they save, so it is only trimmed.
    """

    def __init__(
        self, run: RunContext, model: nn.Module, inputs: ModelInputs, labels: Labels, readers: Readers, applies: bool
    ) -> None:
        self.applies = applies
        self._run = run
        self._model = model
        self._inputs = inputs
        self._labels = labels
        self._readers = readers
        self._has_decoder = model_kinds.is_encoder_decoder(model)
        self._is_on_cpu = run.device.type == "cpu"
        self._verdicts: dict[str, Verdict | None] = {}  # by the kind of batch
        self._per_pass: int | None = None  # what a pass costs, in positions
        self.plan: Plan | None = None  # for the batch that was prepared last
        # In this launch's training
        self._positions_given = 0
        self._positions_run = 0
        self._positions_at_head = 0
        self._has_told = False

    def expect(self, raw: Any, prepared: Any) -> None:
        """Plan the coming `forward`, from the batch on the host."""
        found = self._rows_in(raw)
        self.plan = found and self._plan(prepared, *found)
        if found and self._run.step.training:
            self._count(found[1], self.plan)

    def dealt(self, batches: list[Batch]) -> list[Any] | None:
        """Raw batches to run in place of an update's."""
        if not self.applies or len(batches) < 2 or any(each.basis is Basis.STATED for each in batches):
            return None
        found = [rows for each in batches if (rows := self._rows_in(each.raw))]
        if len(found) < len(batches) or not self._labels.are_in_usual_place:
            return None
        hands = pieces.dealt([rows for _, rows in found], self._cost_of_a_pass(), keeps_multiple=not self._is_on_cpu)
        verdict = hands and self._verdict(*max(found, key=lambda each: each[1].has_padding))
        if not (hands and verdict and self._is_loss_plain(verdict) and not self._readers.has_own_metric()):
            return None
        if not all(count_targets(each, verdict.shifts) for each in hands if "labels" in each.sides):
            return None
        self._positions_given += sum(rows.positions for _, rows in found) - sum(each.positions for each in hands)
        return [each.fields for each in hands]

    def _rows_in(self, raw: Any) -> tuple[Call, Rows] | None:
        if not (isinstance(raw, Mapping) and isinstance(raw.get("input_ids"), Tensor)) or self._readers.may_see_steps():
            return None
        positional, given = self._inputs.of(raw)
        beside = {"attention_mask": raw.get("attention_mask"), "labels": self._labels.of(raw)}
        named = {name: each for name, each in beside.items() if each is not None} | given
        rows = None if positional else rows_of(named, self._has_decoder)
        return None if rows is None else (Call(self._model, tuple(given), self._run.device), rows)

    def _plan(self, prepared: Any, call: Call, rows: Rows) -> Plan | None:
        """None if it is not safe, or would gain little. Rows of equal length are left as they are."""
        has_targets = "labels" in rows.sides
        if len(rows) > 1 and not rows.has_padding:
            return None
        if has_targets and (self._run.step.is_predicting or not count_targets(rows, shifts=True)):
            return None
        per_pass = self._cost_of_a_pass()
        places, cut = pieces.cut(rows, per_pass, is_one_piece=not self._is_on_cpu)
        is_cut = cut[0] is not rows
        has_few_targets = has_targets and pieces.spares_head(rows, count_targets(rows, shifts=False), per_pass)
        if not (is_cut or has_few_targets) or (verdict := self._verdict(call, rows)) is None:
            return None
        is_read = self._run.step.is_predicting or self._readers.has_own_metric() or not self._is_loss_plain(verdict)
        if is_read and (verdict.has_other_outputs or not verdict.has_logits_per_row):
            return None  # what is computed at the padding would be missed
        keeps_logits = verdict.has_logits_per_row or not self._is_models_loss_enough(verdict)
        is_head_at_targets = has_few_targets and verdict.allows_head_at_targets and not keeps_logits
        if not (is_cut or is_head_at_targets):
            return None
        return Plan(call, rows, places, cut, verdict.shifts, keeps_logits, is_head_at_targets, prepared)

    def _cost_of_a_pass(self) -> int:
        self._per_pass = self._per_pass or pieces.cost_of_a_pass(self._model)
        return self._per_pass

    def _is_loss_plain(self, verdict: Verdict) -> bool:
        """It is a mean over the labels, and looks at nothing else."""
        return self._readers.is_loss_built_in() or (verdict.has_loss and self._readers.takes_models_loss())

    def _is_models_loss_enough(self, verdict: Verdict) -> bool:
        return verdict.has_loss and self._readers.takes_models_loss(verdict.shifts) and not self._readers.has_metric()

    def _verdict(self, call: Call, rows: Rows) -> Verdict | None:
        """An evaluation has verdicts of its own, so that it changes nothing for training."""
        marks = {"training": self._run.step.training, "padded": rows.has_padding, "targets": "labels" in rows.sides}
        kind = " ".join([*sorted(call.names), *(name for name, holds in marks.items() if holds)])
        if kind not in self._verdicts:
            self._verdicts[kind] = safety.judge(call, rows)
        return self._verdicts[kind]

    # What it has saved

    def _count(self, rows: Rows, plan: Plan | None) -> None:
        positions = sum(each.positions for each in plan.pieces) if plan else rows.positions
        self._positions_given += rows.positions
        self._positions_run += positions
        self._positions_at_head += count_targets(rows, plan.shifts) if plan and plan.is_head_at_targets else positions
        if self._positions_at_head < self._positions_given and not self._has_told:
            self._has_told = True  # in a line of the start-up summary, which only a batch can settle
            has_head = plan is not None and plan.is_head_at_targets
            log.info("%-11s%s", "Skipped:", "padding" + ", and the head where there is no target" * has_head)

    def describe_savings(self) -> str | None:
        if not self._has_told:
            return None
        body, head = (1 - each / self._positions_given for each in (self._positions_run, self._positions_at_head))
        return f"Skipped: {body:.0%} of the positions" + f", and {head:.0%} at the head" * (head > body) + "."

    def state_dict(self) -> dict[str, Any]:
        verdicts = {kind: verdict and verdict._asdict() for kind, verdict in self._verdicts.items()}
        return {"verdicts": verdicts, "per_pass": self._per_pass}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._verdicts = {kind: saved and Verdict(**saved) for kind, saved in state["verdicts"].items()}
        self._per_pass = state["per_pass"]
