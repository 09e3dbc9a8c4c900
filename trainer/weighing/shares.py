"""The share that each loss has in an update, so that the gradient is that of one large batch."""

import enum
import math
from typing import Any, NamedTuple

import torch
from torch import distributed as dist

from trainer.context import RunContext
from trainer.weighing.terms import Number, Term

Totals = list[float]  # of each mean's divisor, by its place in the loss, over the update and all processes
_TOLERANCE = 1e-5


class Finding(enum.Enum):
    """What the losses of a whole update have shown."""

    ONE_DIVISOR = enum.auto()  # or several that keep their ratio, so one factor puts the gradient right
    SEVERAL_DIVISORS = enum.auto()  # each term needs a factor of its own
    UNLIKE_LOSSES = enum.auto()  # the batches are no parts of one large batch


class _Entry(NamedTuple):
    """One loss."""

    weight: float  # of its batch, as known beforehand
    share: Number  # what it was weighted by, in units of the first loss's divisor
    divisors: list[Number]
    has_sum: bool
    kind: str  # of its first mean


class Shares:
    """Weights one optimizer's losses in one attempt at an update.

    The total of their divisors is known only after the last. So each is weighted provisionally, and `settle` gives
    the one factor that the gradients then need. Given the `totals`, each term gets its final share at once.
    """

    def __init__(self, run: RunContext, totals: Totals | None, shares_unit: bool) -> None:
        self._run = run
        self._processes = run.processes
        self.totals = totals
        self._shares_unit = shares_unit  # the processes' gradients mix before `settle`
        self._unit: Number | None = None  # the first divisor over its batch's weight. It keeps the factors near 1.
        self._entries: list[_Entry] = []
        self._place = 0  # the means so far in the current step
        self.is_settled = False
        self.is_empty = False  # no loss had an item

    def begin_step(self) -> None:
        self._place = 0

    def factor(self, terms: list[Term], weight: float, per_weight: float) -> Number:
        """What to multiply the loss by. A term that needs another factor gets a hook on its gradient.

        `per_weight` is the factor for each unit of `weight`, were the weights the divisors.
        """
        means: list[Any] = [each for each in terms if each.is_over_batch and each.divisor is not None]
        sums = [each for each in terms if each.adds_up]
        first, self._place = self._place, self._place + len(means)
        self._find_unit(means[0].divisor if means and not sums else None, weight)
        if not weight:
            return 0.0
        share = means[0].divisor / self._unit if means and not sums and self._unit is not None else weight
        if first and self._entries and not sums:  # a further backward pass of the same step
            self._entries[-1].divisors.extend(each.divisor for each in means)
            share = self._entries[-1].share
        else:
            kind = getattr(means[0].op, "kind", "") if means else ""
            self._entries.append(_Entry(weight, share, [each.divisor for each in means], bool(sums), kind))

        for each in means:
            if isinstance(each.divisor, torch.Tensor) and each.op is not None:
                each.op.stop_gradient_if(each.divisor == 0)

        processes = float(self._processes.world_size)  # their gradients are averaged
        own: list[tuple[Term, Number]] = [(each, processes) for each in sums]
        if self.totals is not None:
            share = weight
            totals = [*self.totals[first:], *[0.0] * len(means)]
            own += [
                (each, each.divisor * processes / (total or 1.0)) for each, total in zip(means, totals, strict=False)
            ]
        else:
            own += [(each, 0.0) for each in means if isinstance(each.divisor, float) and not each.divisor]
        if len(own) == len(terms) == 1 and (own[0][0].op is None or sums):
            return own[0][1]
        for term, factor in own:
            term.op.scale_gradient(factor / (weight * per_weight))
        return share * per_weight

    def _find_unit(self, divisor: Number | None, weight: float) -> None:
        if self._unit is not None:
            return
        if self._shares_unit:
            divisor = self._total(0.0 if divisor is None or not weight else divisor)
            weight = self._processes.sum([weight])[0] or 1.0
        if divisor is not None and weight:
            self._unit = (divisor + (divisor == 0) * weight) / weight

    def _total(self, own: Number) -> Number:
        """Over the processes, and without a wait for the device."""
        if not self._processes.is_distributed:
            return own
        if self._run.device.type == "cpu":
            return self._processes.sum([own])[0]
        total = torch.zeros((), device=self._run.device) + own
        dist.all_reduce(total)
        return total

    def went_by_weights(self) -> bool:
        """Whether each of this process's losses has had the share of its batch's weight."""
        return all(not each.has_sum and _are_close(float(each.share), each.weight) for each in self._entries)

    def count_totals(self) -> Totals:
        """After a first pass, on every process."""
        return _totals_of(
            [each for part in self._processes.gather(list(map(_on_host, self._entries))) for each in part]
        )

    def settle(self) -> tuple[Finding, Number]:
        """After the last loss, on every process. Also returns what this process's gradients are to be multiplied by."""
        self.is_settled = True
        unit = 1.0 if self._unit is None else self._unit
        own = [entry._replace(share=entry.share * unit) for entry in self._entries]
        if self.totals is not None or any(len(each.divisors) > 1 or (each.has_sum and each.divisors) for each in own):
            own = [_on_host(each) for each in own]  # one wait, which may spare a forward pass
        sent = [_without_tensors(each) for each in own]
        entries = [each for part in self._processes.gather(sent) for each in part]
        if len({each.kind for each in entries if each.kind}) > 1 and all(len(each.divisors) < 2 for each in entries):
            return Finding.UNLIKE_LOSSES, 1.0
        weight, total = sum(each.weight for each in entries), sum(each.share for each in entries)
        if math.isnan(total):  # some divisor is on a device
            if not any(len(each.divisors) > 1 or each.has_sum for each in entries):
                total = self._total(sum(each.share for each in own))
                return Finding.ONE_DIVISOR, unit * weight / (total + (total == 0))
            entries = [each for part in self._processes.gather([_on_host(each) for each in own]) for each in part]
            total = sum(each.share for each in entries)

        expected, self.totals = self.totals, _totals_of(entries)
        self.is_empty = bool(entries) and not any(
            each.has_sum or not each.divisors or any(each.divisors) for each in entries
        )
        if expected is not None:
            is_right = len(expected) == len(self.totals) and all(map(_are_close, expected, self.totals))
            return Finding.ONE_DIVISOR if is_right else Finding.SEVERAL_DIVISORS, 1.0
        correction = unit * weight / total if total else 1.0
        has_sum_to_keep = any(each.has_sum for each in entries) and not _are_close(weight, total)
        if has_sum_to_keep or not _keep_their_ratio(entries, self.totals, total):
            return Finding.SEVERAL_DIVISORS, correction
        return Finding.ONE_DIVISOR, 1.0 if isinstance(correction, float) and math.isclose(correction, 1) else correction


def _on_host(entry: _Entry) -> _Entry:
    return entry._replace(share=float(entry.share), divisors=[float(each) for each in entry.divisors])


def _without_tensors(entry: _Entry) -> _Entry:
    def plain(number: Any) -> float:
        return math.nan if isinstance(number, torch.Tensor) else number

    return entry._replace(share=plain(entry.share), divisors=[plain(each) for each in entry.divisors])


def _totals_of(entries: list[_Entry]) -> Totals:
    most = max((len(each.divisors) for each in entries), default=0)
    return [sum(each.divisors[place] for each in entries if place < len(each.divisors)) for place in range(most)]


def _keep_their_ratio(entries: list[_Entry], totals: Totals, all_shares: float) -> bool:
    """Whether each loss's provisional share was that of each of its means."""
    if all(len(each.divisors) < 2 and not each.has_sum for each in entries):
        return True
    return all(
        _are_close(divisor * all_shares, entry.share * total)
        for entry in entries
        for divisor, total in zip([*entry.divisors, *[0.0] * len(totals)], totals, strict=False)
    )


def _are_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_TOLERANCE)
