"""A batch of text as rows with lengths, which can be sorted, cut and trimmed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.core.problem import IGNORED_LABEL

INPUTS, DECODER = 0, 1  # the sides of a batch, each with lengths of its own
_SIDES = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids", "position_ids"), INPUTS)
_SIDES |= dict.fromkeys(("decoder_input_ids", "decoder_attention_mask"), DECODER)


@dataclass(frozen=True)
class Rows:
    """Fields on the host that are padded on the right. One without a side has an entry per row."""

    fields: dict[str, Tensor]
    sides: dict[str, int]
    lengths: Tensor  # by row and side
    widths: tuple[int, ...]  # by side

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def positions(self) -> int:
        return len(self) * sum(self.widths)

    @property
    def has_padding(self) -> bool:
        return int(self.lengths.sum()) < self.positions

    def take(self, places: Sequence[int], multiple: int = 1) -> "Rows":
        """These rows, trimmed to the longest of them."""
        lengths = self.lengths[list(places)]
        longest = zip(lengths.amax(0).tolist(), self.widths, strict=True)
        widths = tuple(min(length + -length % multiple, width) for length, width in longest)
        fields = {
            name: each[list(places), : widths[self.sides[name]]] if name in self.sides else each[list(places)]
            for name, each in self.fields.items()
        }
        return Rows(fields, self.sides, lengths, widths)

    def padding_value(self, name: str) -> int | None:
        """What the collator has padded the field with. None if nothing."""
        side = self.sides[name]
        row = int(self.lengths[:, side].argmin())
        return int(self.fields[name][row, -1]) if self.lengths[row, side] < self.widths[side] else None


def rows_of(named: Mapping[str, Any], has_decoder: bool) -> Rows | None:
    """None if a field is not understood, the padding is not on the right, or some of it has a label."""
    is_on_host = all(type(each) is Tensor and each.is_cpu and each.ndim for each in named.values())
    if not (is_on_host and named.keys() <= {*_SIDES, "labels"}) or "input_ids" not in named:
        return None
    tokens, labels = named["input_ids"], named.get("labels")
    sides = {name: _SIDES[name] for name in named if name != "labels"}
    if tokens.ndim != 2 or not tokens.numel() or any(len(each) != len(tokens) for each in named.values()):
        return None
    is_real = [named["attention_mask"] != 0 if "attention_mask" in named else torch.ones_like(tokens, dtype=torch.bool)]
    if labels is not None and labels.ndim == 2 and labels.dtype is torch.int64:
        if has_decoder:
            sides["labels"] = DECODER
            is_real.append((labels != IGNORED_LABEL).flip(1).cumsum(1).flip(1) > 0)
        elif labels.shape == tokens.shape:
            sides["labels"] = INPUTS
    if any(side >= len(is_real) or named[name].shape != is_real[side].shape for name, side in sides.items()):
        return None
    lengths = torch.stack([each.sum(1) for each in is_real], 1)
    is_on_the_right = not (is_real[INPUTS][:, 1:] > is_real[INPUTS][:, :-1]).any()
    trains_on_padding = sides.get("labels") == INPUTS and (named["labels"][~is_real[INPUTS]] != IGNORED_LABEL).any()
    if not (is_on_the_right and lengths.all()) or trains_on_padding:
        return None
    return Rows(dict(named), sides, lengths, tuple(each.shape[1] for each in is_real))


def joined(batches: Sequence[Rows]) -> Rows | None:
    """The rows of all. None if they have other fields, or none shows what to pad a field with."""
    first = batches[0]
    if any(each.sides != first.sides or each.fields.keys() != first.fields.keys() for each in batches):
        return None
    widths = tuple(map(max, zip(*(each.widths for each in batches), strict=True)))
    fields = {}
    for name in first.fields:
        parts = [each.fields[name] for each in batches]
        if name in first.sides:
            known = [value for each in batches if (value := each.padding_value(name)) is not None]
            width = widths[first.sides[name]]
            if not known and any(each.shape[1] < width for each in parts):
                return None
            value = known[0] if known else 0
            parts = [torch.nn.functional.pad(each, (0, width - each.shape[1]), value=value) for each in parts]
        fields[name] = torch.cat(parts)
    return Rows(fields, first.sides, torch.cat([each.lengths for each in batches]), widths)
