"""Calling the model on each piece of a batch, and giving back what it would have for the whole."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.core import transfer
from trainer.core.problem import IGNORED_LABEL, next_labels
from trainer.padding.rows import Rows
from trainer.tasks import logits_of


@dataclass(frozen=True)
class Call:
    """How a model is called, apart from the rows."""

    model: Any
    names: tuple[str, ...]  # of the fields that it is given
    device: torch.device

    def on(self, fields: Mapping[str, Tensor]) -> Any:
        return self.model(**transfer.to_device({name: fields[name] for name in self.names}, self.device))

    def at_targets(self, rows: Rows, shifts: bool) -> Any:
        """The head gets one row, of the positions that have a target. The model's own loss then runs as ever."""
        targets = targets_of(rows, shifts).flatten()
        places = (targets != IGNORED_LABEL).nonzero()[:, 0]
        labels = targets[places]
        if shifts:  # the model moves the labels back by one, and leaves out the last position
            places = functional.pad(places, (0, 1))
            labels = functional.pad(labels, (1, 0), value=IGNORED_LABEL)
        places = transfer.to_device(places, self.device)

        def select(head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            return inputs[0].flatten(0, 1).index_select(0, places.to(inputs[0].device))[None]

        with self.model.get_output_embeddings().register_forward_pre_hook(select):
            return self.on(rows.fields | {"labels": labels[None]})


def targets_of(rows: Rows, shifts: bool) -> Tensor:
    return next_labels(rows.fields["labels"]) if shifts else rows.fields["labels"]


def count_targets(rows: Rows, shifts: bool) -> int:
    return int((targets_of(rows, shifts) != IGNORED_LABEL).sum())


@dataclass(frozen=True)
class Plan:
    """One call of the model, as several smaller ones."""

    call: Call
    rows: Rows
    places: list[list[int]]  # of each piece's rows
    pieces: list[Rows]
    shifts: bool  # the model's own loss does
    keeps_logits: bool
    is_head_at_targets: bool = False
    batch: object = None  # the prepared one that it stands for

    def run(self) -> Any:
        losses, counts, logits = [], [], []
        for piece in self.pieces:
            count = count_targets(piece, self.shifts) if "labels" in self.call.names else 0
            if not (count or self.keeps_logits):
                continue
            outputs = (
                self.call.at_targets(piece, self.shifts) if self.is_head_at_targets else self.call.on(piece.fields)
            )
            kind = type(outputs)
            if count and isinstance(outputs, Mapping) and outputs.get("loss") is not None:
                losses.append(outputs["loss"])
                counts.append(count)
            if self.keeps_logits:
                logits.append(logits_of(outputs))
            del outputs
        whole = {"loss": self._mean(losses, counts)} if losses else {}
        whole |= {"logits": self._in_order(logits)} if logits else {}
        return whole["logits"] if issubclass(kind, Tensor) else kind(**whole)

    def _mean(self, losses: list[Tensor], counts: list[int]) -> Tensor:
        """It ends in `nll_loss`, as the model's own does, so the batch's weight is read from it in the same way."""
        if len(losses) == 1:
            return losses[0]
        values = -torch.stack(losses).to(torch.promote_types(losses[0].dtype, torch.float32))
        weights = transfer.to_device(torch.tensor(counts, dtype=values.dtype), values.device)
        return functional.nll_loss(values.diag(), torch.arange(len(values), device=values.device), weight=weights)

    def _in_order(self, logits: list[Tensor]) -> Tensor:
        """Those at the padding are 0."""
        if logits[0].ndim == 3:
            width = self.rows.widths[-1]
            logits = [functional.pad(each, (0, 0, 0, width - each.shape[1])) for each in logits]
        if len(logits) == 1:
            return logits[0]
        order = torch.tensor([place for each in self.places for place in each]).argsort()
        return torch.cat(logits).index_select(0, transfer.to_device(order, logits[0].device))
