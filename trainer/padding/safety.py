"""Testing on the user's own model, with a few short rows, whether its padding can be left out."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.core import batches
from trainer.core.isolation import Undo, comparable_kernels, isolated
from trainer.core.problem import IGNORED_LABEL
from trainer.core.torch_internals import nodes_behind, saved_by
from trainer.padding.calls import Call, Plan, targets_of
from trainer.padding.rows import DECODER, Rows
from trainer.tasks import Mean, logits_of

_ROWS = 5  # of four lengths, since a model may pool its positions or reach only so far, and one that stands by
_WIDTH = 16
_TOLERANCES = (1e-4, 5e-2)  # of the largest logit, in full and in half precision


class Verdict(NamedTuple):
    """What a model that is safe has shown."""

    has_logits_per_row: bool
    has_other_outputs: bool  # which pieces do not give back
    has_loss: bool  # the plain cross-entropy of its logits
    shifts: bool
    allows_head_at_targets: bool


class _UnsafeError(Exception):
    """Pieces would not give the padded batch's result."""


def _require(condition: object) -> None:
    if not condition:
        raise _UnsafeError


def judge(call: Call, rows: Rows) -> Verdict | None:
    """None if it is not safe, or cannot be tested. The model and the generators keep no trace."""
    model = call.model
    if _depends_on_length(model) or any(map(nn.parameter.is_lazy, model.parameters())):
        return None
    with (
        torch.inference_mode(False),
        isolated(Undo.RNG | Undo.BUFFERS | Undo.MODES | Undo.ATTRIBUTES, [model], call.device),
        torch.autocast(call.device.type, enabled=False),
        comparable_kernels(),
    ):
        try:
            return _judge(call, _few_short(rows))
        except Exception:  # also a model that takes rows of one length only
            return None


def _depends_on_length(model: nn.Module) -> bool:
    """In a way that short rows do not show."""
    for config in {id(each): each for each in (getattr(part, "config", None) for part in model.modules())}.values():
        settings = getattr(config, "__dict__", {})
        rope = str([settings.get("rope_parameters"), settings.get("rope_scaling")])
        if "dynamic" in rope or "longrope" in rope:
            return True
        if settings.get("attention_type") == "block_sparse" or any("capacity" in name for name in settings):
            return True
    return False


def _few_short(rows: Rows) -> Rows:
    """From the start of the longest row, with its last token, on which a classifier may rely."""
    source = int(rows.lengths.sum(1).argmax())
    widths = [min(_WIDTH, rows.widths[0])]
    widths += [min(widths[0] - 1, each) for each in rows.widths[1:]]  # so that a width tells the side
    lengths = torch.tensor(widths, device="cpu").repeat(_ROWS, 1)
    fields = {name: each[[source] * _ROWS] for name, each in rows.fields.items()}
    for name, side in rows.sides.items():
        values, padding = fields[name][0, : rows.lengths[source, side]], rows.padding_value(name)
        if name == "labels":  # all positions get a target
            known = rows.fields[name][rows.fields[name] != IGNORED_LABEL]
            values = values.where(values != IGNORED_LABEL, known[torch.arange(len(values), device="cpu") % len(known)])
        longest = min(len(values), widths[side] if padding is None else widths[side] * 2 // 3)
        lengths[:, side] = (
            longest if padding is None else (longest - torch.arange(_ROWS, device="cpu") % 4 * 3).clamp(1)
        )
        widths[side] = longest if padding is None else widths[side]
        short = (torch.cat([values[: length - 1], values[-1:]]) for length in lengths[:, side].tolist())
        fields[name] = torch.stack([functional.pad(x, (0, widths[side] - len(x)), value=padding or 0) for x in short])
    return Rows(fields, rows.sides, lengths, tuple(widths))


def _judge(call: Call, rows: Rows) -> Verdict:
    model = call.model
    buffers = list(model.buffers())
    versions = batches.versions(buffers)
    with torch.enable_grad(), _at_embeddings(model, rows) as handles:
        outputs = call.on(rows.fields)
        logits = logits_of(outputs)
        is_per_row = "labels" not in rows.sides
        _require(logits.ndim <= 2 if is_per_row else logits.shape[:-1] == rows.fields["labels"].shape)
        losses = (
            nodes_behind(outputs["loss"]) if isinstance(outputs, Mapping) and outputs.get("loss") is not None else ()
        )
        _require(not any("NllLoss" in each.name() and saved_by(each, "weight") is not None for each in losses))
        _require_rows_apart(logits, rows, handles)
    # Statistics, or a tensor that is kept for someone to read, would be those of the last piece.
    _require(batches.versions(buffers) == versions and list(map(id, model.buffers())) == list(map(id, buffers)))
    kept = (value for each in model.modules() for value in vars(each).values() if isinstance(value, Tensor))
    _require(all(each.grad_fn is None for each in kept))

    named = {} if isinstance(outputs, Tensor) else {name: each for name, each in outputs.items() if each is not None}
    others = [each for name, each in named.items() if name not in ("loss", "logits")]
    _require(not any(isinstance(each, int | float | Mean) or getattr(each, "ndim", None) == 0 for each in others))
    shifts = "loss" in named and _shifts(named["loss"], logits, rows)
    model.eval()
    with torch.no_grad():
        rows = _with_all_classes(rows, logits.shape[-1]) if "loss" in named else rows
        whole = logits_of(outputs := call.on(rows.fields))
        _require("loss" not in named or _is_cross_entropy(outputs["loss"], whole, targets_of(rows, shifts)))
        places = [[0, 4], [1, 2, 3]]
        plan = Plan(call, rows, places, [rows.take(each) for each in places], shifts, keeps_logits=True)
        _require(_are_close(_real(logits_of(plan.run()), rows), _real(whole, rows), model))
        has_head = "loss" in named and _allows_head_at_targets(call, rows, whole, shifts)
    has_others = any(isinstance(each, Tensor) for each in batches.leaves(others))  # a cache has none
    return Verdict(is_per_row, has_others, "loss" in named, shifts, has_head)


def _with_all_classes(rows: Rows, classes: int) -> Rows:
    """Labels from the first class to the last, in case the loss weights or ignores some. A decoder's are its inputs."""
    if rows.sides.get("labels") == DECODER:
        return rows
    labels = rows.fields["labels"].clone()
    is_target = labels != IGNORED_LABEL
    labels[is_target] = torch.linspace(0, classes - 1, int(is_target.sum()), device="cpu").round().long()
    return Rows(rows.fields | {"labels": labels}, rows.sides, rows.lengths, rows.widths)


@contextlib.contextmanager
def _at_embeddings(model: nn.Module, rows: Rows) -> Iterator[list[Tensor]]:
    """Zeros that are added to each embedding of the rows, for their gradients."""
    handles: list[Tensor] = []

    def add_handle(module: nn.Module, inputs: object, output: Any) -> Tensor | None:
        if output.ndim != 3 or len(output) != len(rows) or output.shape[1] not in rows.widths:
            return None
        handles.append(torch.zeros_like(output, requires_grad=True))
        return output + handles[-1]  # type: ignore[no-any-return]

    with contextlib.ExitStack() as stack:
        for module in (each for each in model.modules() if isinstance(each, nn.Embedding)):
            stack.enter_context(module.register_forward_hook(add_handle))
        yield handles


def _is_real(rows: Rows, side: int) -> Tensor:
    return torch.arange(rows.widths[side], device="cpu") < rows.lengths[:, side, None]


def _real(logits: Tensor, rows: Rows) -> Tensor:
    return logits if logits.ndim < 3 else logits[_is_real(rows, -1).to(logits.device)]


def _require_rows_apart(logits: Tensor, rows: Rows, handles: list[Tensor]) -> None:
    """All rows but the last have no gradient at all at their padding or at the last, and have one at their own."""
    noise = torch.randn_like(logits)
    noise[-1] = 0
    gradients = torch.autograd.grad(_real(logits * noise, rows).sum(), handles, materialize_grads=True)
    reached = set()
    for gradient in gradients:
        side = rows.widths.index(gradient.shape[1])
        is_own, is_reached = _is_real(rows, side), (gradient != 0).any(2).cpu()
        is_own[-1] = False
        _require(not is_reached[~is_own].any())
        reached |= {side} if is_reached.any() else set()
    _require(len(reached) == len(rows.widths))


def _is_cross_entropy(loss: Tensor, logits: Tensor, targets: Tensor) -> bool:
    """Some models compute it in the logits' own precision."""
    targets = targets.flatten().to(logits.device)
    ways = (functional.cross_entropy(each.detach().flatten(0, -2), targets) for each in (logits.float(), logits))
    return any(torch.allclose(loss.detach().float(), each.float(), rtol=1e-6, atol=0) for each in ways)


def _shifts(loss: Tensor, logits: Tensor, rows: Rows) -> bool:
    ways = [False, True] if logits.ndim == 3 else [False]
    fitting = [each for each in ways if _is_cross_entropy(loss, logits, targets_of(rows, each))]
    _require(len(fitting) == 1)
    return fitting[0]


def _allows_head_at_targets(call: Call, rows: Rows, whole: Tensor, shifts: bool) -> bool:
    if whole.ndim < 3 or rows.sides["labels"] == DECODER:  # a decoder's inputs are made from its labels
        return False
    labels = rows.fields["labels"].masked_fill(torch.arange(rows.widths[0], device="cpu") % 3 == 0, IGNORED_LABEL)
    rows = Rows(rows.fields | {"labels": labels}, rows.sides, rows.lengths, rows.widths)
    targets = targets_of(rows, shifts)
    is_target = targets != IGNORED_LABEL
    try:
        outputs: Mapping[str, Tensor] = call.at_targets(rows, shifts)
        logits = outputs["logits"][0, : int(is_target.sum())]
        is_same = _are_close(logits, whole[is_target.to(whole.device)], call.model)
        return is_same and _is_cross_entropy(outputs["loss"], logits, targets[is_target])
    except Exception:  # it has no such head, or its loss needs the batch's shape
        return False


def _are_close(actual: Tensor, expected: Tensor, model: nn.Module) -> bool:
    is_rough = any(each.itemsize < 4 for each in model.parameters())
    gap = (actual - expected).abs().max()
    return actual.shape == expected.shape and bool(gap <= _TOLERANCES[is_rough] * expected.abs().max())
