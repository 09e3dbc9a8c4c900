"""Which of the ways to know a loss's divisor applies to a step, and the means that follow."""

import logging
import math
from typing import Any

import torch

from trainer.context import RunContext
from trainer.core import batches
from trainer.core.problem import IGNORED_LABEL
from trainer.core.table import Stateful
from trainer.data.batch import Basis, Batch
from trainer.scoring.averages import PART
from trainer.scoring.averages import Term as Sum
from trainer.tasks import Mean, count_labels
from trainer.weighing.graph import as_number, terms_in_graph
from trainer.weighing.terms import Term
from trainer.weighing.trace import Trace

log = logging.getLogger("trainer")

Noted = dict[int, tuple[object, list[Term]]]  # by a scalar's id: the scalar, which keeps that id taken, and its terms

AS_WEIGHED: list[Term] = []  # the batch's own weight stands
_LARGEST_BY_CHANCE = 2  # half a sum over two samples is still a sum
_SUM = [Term(None, None)]


class Reader(Stateful):
    """Finds a loss's terms. Its state is what the run's losses have shown.

    The first that applies: `Mean`, `batch_weight`, a task's or criterion's count, the loss, the labels, the samples.
    """

    def __init__(self, run: RunContext, has_no_first_pass: bool, is_causal: bool) -> None:
        self._run = run
        self.has_no_first_pass = has_no_first_pass  # a loss of several divisors goes by samples
        self._first_label = 1 if is_causal else 0
        self.needs_first_pass = False  # the terms have different divisors, whose totals must be known beforehand
        self.goes_by_samples = False  # for good
        self.known_loss: object = None  # the last that a task or a criterion of torch has made, and can count for
        self.is_known_loss_summed = False
        self._has_reciprocals = False  # a sum is multiplied by one over its count
        self._told_for: tuple[bool, bool] | None = None

    def terms(self, value: Any, batch: Batch, trace: Trace | None = None) -> list[Term]:
        """Those of a step's loss. It is `AS_WEIGHED` if none of them is over the batch."""
        known, self.known_loss = self.known_loss, None
        if type(value) is Mean:
            return self._told("stated by Mean", [Term(None, as_number(value.count))])
        if value is known and self.is_known_loss_summed:
            return self._told("the loss is a sum, and adds up", _SUM)
        if batch.basis is Basis.STATED:
            return self._told("stated by batch_weight", AS_WEIGHED)
        if (value is known and batch.basis is Basis.COUNTED) or self._run.has_old_maths:
            return AS_WEIGHED
        terms = AS_WEIGHED if self.goes_by_samples else self.terms_of_scalar(value, batch, trace)
        if len(terms) > 1 and self.has_no_first_pass and _have_different_divisors(terms):
            self.goes_by_samples |= trace is None
            return self._told("the samples, as the loss has several divisors", AS_WEIGHED)
        if self.goes_by_samples:
            return self._told("the samples", AS_WEIGHED)
        if any(each.is_over_batch for each in terms):
            way = (
                "read from the loss, whose terms need a first forward pass"
                if self.needs_first_pass
                else "read from the loss"
            )
            return self._told(way, terms)
        if batch.basis is Basis.GUESSED and (labels := self._labels_in(batch.raw)) is not None:
            return self._told("the labels, as the loss does not tell its divisor", [Term(None, labels)])
        counted = "labels" if batch.basis is Basis.COUNTED else "samples"
        return self._told(f"the {counted}, as the loss does not tell its divisor", AS_WEIGHED)

    def terms_of_scalar(self, value: Any, batch: Batch, trace: Trace | None) -> list[Term]:
        samples = max(batch.size(), 1)
        if trace is not None:
            terms = trace.terms_of(value, samples)
        else:
            terms = terms_in_graph(value, samples) if isinstance(value, torch.Tensor) else []
        self._has_reciprocals |= any(each.reciprocal > _LARGEST_BY_CHANCE for each in terms)
        if not self._has_reciprocals:
            return terms
        return [each._replace(divisor=each.reciprocal) if each.reciprocal else each for each in terms]

    def _labels_in(self, raw: Any) -> float | None:
        labels = batches.labels_of(raw)
        if not (isinstance(labels, torch.Tensor) and labels.dtype is torch.int64 and labels.ndim and labels.is_cpu):
            return None
        return float(count_labels(labels[..., self._first_label :] if labels.ndim > 1 else labels, IGNORED_LABEL))

    def _told(self, way: str, terms: list[Term]) -> list[Term]:
        """The start-up summary's last line, which only a loss can settle. It is said anew if later ones change it."""
        findings = (self.needs_first_pass, self.goes_by_samples)
        if findings != self._told_for and self._run.step.training:
            self._told_for = findings
            log.info("%-11s%s", "Weight:", way)
        return terms

    def note_others(
        self, result: dict[str, Any], noted: Noted, batch: Batch, loss: list[Term], trace: Trace | None = None
    ) -> None:
        """Note the terms of the result's other scalars. They are read only where those of its `loss` were."""
        for name, value in result.items():
            if type(value) is Mean:
                result[name] = value.value
                noted.setdefault(id(value.value), (value.value, [Term(None, as_number(value.count))]))
            elif loss and id(value) not in noted and _is_scalar(value) and any(each.op is not None for each in loss):
                terms = self.terms_of_scalar(value, batch, trace)
                if any(each.adds_up for each in loss) or not any(each.adds_up for each in terms):
                    noted[id(value)] = (value, terms)

    def state_dict(self) -> dict[str, bool]:
        return {
            "first_pass": self.needs_first_pass,
            "by_samples": self.goes_by_samples,
            "reciprocals": self._has_reciprocals,
        }

    def load_state_dict(self, state: dict[str, bool]) -> None:
        self.needs_first_pass = state["first_pass"]
        self.goes_by_samples = state["by_samples"]
        self._has_reciprocals = state["reciprocals"]


def _is_scalar(value: object) -> bool:
    return type(value) is float or getattr(value, "ndim", None) == 0


def _have_different_divisors(terms: list[Term]) -> bool:
    divisors = [math.inf if each.divisor is None else float(each.divisor) for each in terms if each.is_over_batch]
    return len(set(divisors)) > 1


def only_stated(noted: Noted) -> Noted:
    """Without the divisors that were read from operations."""
    return {key: (value, terms) for key, (value, terms) in noted.items() if all(each.op is None for each in terms)}


def reweighed(sums: list[Sum], result: dict[str, Any], noted: Noted) -> list[Sum]:
    """Give each scalar of the step the divisor that was noted for it. One of several terms is averaged term by term."""
    changed: list[Sum] = []
    for name, value, weight, is_sum in sums:
        terms = [] if is_sum else noted.get(id(result.get(name)), (None, []))[1]
        terms = [each for each in terms if each.is_over_batch]
        if not terms:
            changed.append((name, value, weight, is_sum))
        elif len(terms) == 1 and (terms[0].divisor is not None or getattr(terms[0].op, "value", None) is None):
            changed.append((name, value, terms[0].divisor, False))
        elif all(getattr(each.op, "value", None) is not None for each in terms):
            changed += _term_by_term(name, value, weight, terms)
        else:  # a graph has no values
            is_mixed = len({each.divisor is None for each in terms}) > 1
            changed.append((name, value, weight if is_mixed else terms[0].divisor, False))
    return changed


def _term_by_term(name: str, value: Any, weight: float, terms: list[Term]) -> list[Sum]:
    """What is left beside the terms, such as a penalty on the weights, goes by the batch's weight."""
    parts = [
        each.coefficient * each.op.value.to(torch.promote_types(each.op.value.dtype, torch.float32)) for each in terms
    ]
    rest = torch.as_tensor(value - sum(parts))
    has_empty_term = any(isinstance(each.divisor, float) and not each.divisor for each in terms)
    sums: list[Sum] = [(name, rest, 0.0 if has_empty_term else weight, False)]
    return sums + [(f"{name}{PART}{place}", part, terms[place].divisor, False) for place, part in enumerate(parts)]
