"""A loss across samples, on an update that is cut: gradient caching."""

from collections import deque
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trainer.core import batches, rng, transfer
from trainer.data.batch import Batch
from trainer.data.window import Window
from trainer.engine.automatic_update import AutomaticUpdate
from trainer.engine.results import Result, scalar_loss
from trainer.tasks import JointTask, Mean
from trainer.weighing.shares import Shares
from trainer.weighing.terms import Term

if TYPE_CHECKING:
    from trainer.engine.engine import Engine

Rows = tuple[Tensor, ...]


class JointStep:
    """The step of a `JointTask`. In an update that is cut, the update gives the loss for the rows."""

    def __init__(self, task: JointTask, model: Any) -> None:
        self.task = task
        self._model = model
        self.update: JointUpdate | None = None

    def __call__(self, batch: Any) -> Result:
        encoded = self.task.encode(self._model, batch)
        rows = (encoded,) if isinstance(encoded, Tensor) else encoded
        is_valid = isinstance(rows, tuple | list) and all(isinstance(each, Tensor) and each.ndim for each in rows)
        if not (is_valid and rows):
            raise TypeError("encode must return a tuple of tensors, each with a row for each sample.")
        if self.update is not None and (torch.is_grad_enabled() or self.update.is_encoding):
            return {"loss": self.update.loss_for(tuple(rows))}
        return {"loss": self.task.joint_loss(*rows)}


class JointUpdate(AutomaticUpdate):
    """Encodes each piece without a graph, and takes the joint loss's gradient at the rows of all pieces and processes.

    Each piece is then run again, under the generators that it had, with a loss that has this gradient.
    """

    def __init__(self, engine: "Engine", window: Window) -> None:
        super().__init__(engine, window)
        self.is_encoding = False
        self._is_cut = False
        self._encoded: list[Rows] = []
        self._generators_of: deque[rng.RngSnapshot] = deque()  # of each piece that is still to be run again
        self._loss: Tensor | None = None
        self._gradients: list[Tensor | None] = []  # at this process's rows
        self._of_parameters: list[tuple[Tensor, Tensor]] = []  # that the joint loss has, such as a temperature
        self._first_rows: list[int] = []

    def _look_ahead(self) -> bool:
        """The steps wait for the update's last batch."""
        if self.awaits_batches or len(self._batches) < self.window.steps:
            return False
        self._generators_of.clear()
        self._first_rows = []
        is_distributed = self._run.processes.is_distributed
        self._is_cut = is_distributed or self.window.steps > 1 or self._piece_size is not None
        # The other processes have gone on with the first attempt's rows.
        if self._is_cut and not (is_distributed and self._loss is not None):
            self._encoded = []
            self.is_encoding = True
            try:
                self._run_first_pass([] if self._is_dropped else self._batches)
            finally:
                self.is_encoding = False
            self._forget_steps()
            self._take_gradients()
        return True

    def _train_piece(self, piece: Batch, is_last: bool) -> None:
        joint = self._engine.step.joint
        assert joint is not None
        if self.is_encoding:
            self._generators_of.append(rng.RngSnapshot(self._run.device))
        elif self._generators_of:
            self._generators_of.popleft().restore()
        joint.update = self if self._is_cut else None
        try:
            with torch.set_grad_enabled(not self.is_encoding):
                super()._train_piece(piece, is_last)
        finally:
            joint.update = None

    def _take_gradients(self) -> None:
        joint, processes, optimization = self._engine.step.joint, self._run.processes, self._optimization
        if len({tuple(each.shape[1:] for each in rows) for rows in self._encoded}) > 1:
            raise ValueError(
                "The rows that encode returns differ in shape between batches. Pool them, or pad them alike."
            )
        own = [torch.cat(each) for each in zip(*self._encoded, strict=True)]
        self._encoded = []
        everyones = processes.gather(batches.to_cpu(own)) if processes.is_distributed else [own]
        everyones = [
            own if rank == processes.rank else transfer.to_device(each, self._run.device)
            for rank, each in enumerate(everyones)
        ]
        if joint is None or not any(everyones):
            return
        rows = [torch.cat(each) for each in zip(*filter(None, everyones), strict=True)]
        inputs = [each.requires_grad_() for each in rows if each.is_floating_point()]
        parameters = [each for each in optimization.all_parameters() if each.requires_grad]
        with optimization.autocast():
            loss = scalar_loss(joint.task.joint_loss(*rows))
        scale = 1.0 if optimization.scaler is None else optimization.scaler.scale(torch.ones((), device=loss.device))
        found = torch.autograd.grad(loss * scale, [*inputs, *parameters], allow_unused=True)
        gradients = [None if each is None else each.float() / scale for each in found]
        self._loss = loss.detach()
        self._of_parameters = [
            (one, own) for one, own in zip(parameters, gradients[len(inputs) :], strict=True) if own is not None
        ]
        at_rows = dict(zip(map(id, inputs), gradients, strict=False))
        self._gradients = []
        for place, each in enumerate(rows):
            first = sum(len(part[place]) for part in everyones[: processes.rank] if part)
            self._gradients.append(None if (whole := at_rows.get(id(each))) is None else whole[first:])

    def loss_for(self, rows: Rows) -> Tensor:
        """It has the joint loss's value, and once it has its share, the joint loss's gradient at these rows."""
        piece, zero = self._piece, sum(each.float().sum() * 0 for each in rows if each.is_floating_point())
        if self.is_encoding and piece.weight:
            self._encoded.append(tuple(each.detach() for each in rows))
        if self.is_encoding or not piece.weight or self._loss is None:
            return torch.as_tensor(zero)
        firsts = self._first_rows or [0] * len(rows)
        self._first_rows = [first + len(each) for first, each in zip(firsts, rows, strict=True)]
        at_rows = zip(rows, self._gradients, firsts, strict=True)
        total: Any = sum(
            (each * own[first : first + len(each)]).sum() for each, own, first in at_rows if own is not None
        )
        total = total * (self.window.total_weight / piece.weight) + sum(
            (each * own).sum() for each, own in self._of_parameters
        )
        return torch.as_tensor(self._loss + (total - total.detach()))

    def _propagate(self, loss: Tensor, terms: list[Term]) -> None:
        if not self.is_encoding:
            super()._propagate(loss, terms)

    def _terms_of(self, loss: Tensor | Mean) -> list[Term]:
        return []

    def _shares_of(self, index: int) -> Shares | None:
        return None
