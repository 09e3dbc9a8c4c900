"""Which rows to run together. It follows from their lengths alone, so a continued run makes the same choice."""

import math
from collections.abc import Sequence

from torch import nn
from torch.nn.parameter import is_lazy

from trainer.padding.rows import Rows, joined

_WORTH_IT = 0.9  # of the padded work, at most
_LARGEST_MULTIPLE = 64
# What a pass costs beside its positions, in positions: its own sweep over the weights, and the calls of its modules.
_SWEEP = 24
_WEIGHTS_PER_CALL = 1_200_000
_MOST_PER_PASS = 256


def cost_of_a_pass(model: nn.Module) -> int:
    layers = [each for each in model.modules() if not (isinstance(each, nn.Embedding) or any(each.children()))]
    weights = sum(parameter.numel() for each in layers for parameter in each.parameters() if not is_lazy(parameter))
    return min(_SWEEP + _WEIGHTS_PER_CALL * len(layers) // max(weights, 1), _MOST_PER_PASS)


def cut(rows: Rows, per_pass: int, is_one_piece: bool) -> tuple[list[list[int]], list[Rows]]:
    """The places of each piece's rows, and the trimmed pieces. If that gains little, the one piece is `rows` itself."""
    everything, most = [list(range(len(rows)))], _WORTH_IT * (rows.positions + per_pass)
    if int(rows.lengths.sum()) + per_pass <= most:
        places = everything if is_one_piece else _cheapest_pieces(rows, per_pass)
        pieces = [rows.take(each, _multiple_of([rows]) if is_one_piece else 1) for each in places]
        if sum(each.positions + per_pass for each in pieces) <= most:
            return places, pieces
    return everything, [rows]


def spares_head(rows: Rows, targets: int, per_pass: int) -> bool:
    """Whether enough positions have no target."""
    return targets <= min(_WORTH_IT * rows.positions, rows.positions - per_pass / 4)


def _by_length(rows: Rows) -> list[int]:
    """The longest first."""
    order: list[int] = rows.lengths.sum(1).argsort(descending=True, stable=True).tolist()
    return order


def _cheapest_pieces(rows: Rows, per_pass: int) -> list[list[int]]:
    """Cut the sorted rows where the passes and their padded positions cost least together."""
    order = _by_length(rows)
    lengths = rows.lengths[order].tolist()
    costs, starts = [0], [0]  # of the cheapest way to run the first n rows, and where its last piece starts
    for end in range(1, len(order) + 1):
        widths, ways = lengths[end - 1], []
        for start in reversed(range(end)):
            widths = list(map(max, widths, lengths[start]))
            ways.append((costs[start] + per_pass + (end - start) * sum(widths), start))
        cost, start = min(ways)
        costs.append(cost)
        starts.append(start)
    pieces, end = [], len(order)
    while end:
        pieces.append(sorted(order[starts[end] : end]))
        end = starts[end]
    return pieces[::-1]


def _multiple_of(batches: Sequence[Rows]) -> int:
    """To which they seem to have been padded, for the sake of a device's kernels."""
    return math.gcd(_LARGEST_MULTIPLE, *(width for each in batches for width in each.widths))


def dealt(batches: Sequence[Rows], per_pass: int, keeps_multiple: bool) -> list[Rows] | None:
    """The same rows in as many batches of the same sizes, each with rows of like length. None if that gains little."""
    if (rows := joined(batches)) is None:
        return None
    order, hands = _by_length(rows), []
    multiple = _multiple_of(batches) if keeps_multiple else 1
    for size in sorted(map(len, batches)):  # the smallest batch gets the longest rows, so the peak of memory stays
        hands.append(rows.take(order[:size], multiple))
        order = order[size:]
    before, after = ([each.positions + per_pass for each in group] for group in (batches, hands))
    return hands if sum(after) <= _WORTH_IT * sum(before) and max(after) <= max(before) else None
