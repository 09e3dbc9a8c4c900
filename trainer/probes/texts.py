"""A sample as its reader would have it: decoded, with the tokens that are trained on in double brackets."""

import itertools
from typing import Any

import torch

from trainer.core import batches
from trainer.core.problem import IGNORED_LABEL
from trainer.export.requests import preprocessor_in_use
from trainer.huggingface.model_kinds import is_encoder_decoder, predicts_in_place
from trainer.parts import Parts


def text_of(parts: Parts, raw: Any, most: int) -> str | None:
    """Of the `raw` batch's first row, in at most about `most` characters. None without tokens or a tokenizer."""
    collator = getattr(parts.datasets.train.loader, "collate_fn", None)
    tokenizer: Any = preprocessor_in_use(parts.run.trainer()) or getattr(collator, "tokenizer", None)
    named = batches.named_parts(raw) or {}
    tokens: Any = named.get("input_ids")
    mask: Any = named.get("attention_mask")
    labels = parts.labels.of(raw)
    if not callable(getattr(tokenizer, "decode", None)):
        return None
    has_inputs = isinstance(tokens, torch.Tensor) and tokens.ndim == 2
    has_labels = isinstance(labels, torch.Tensor) and labels.ndim == 2 and not labels.is_floating_point()
    stretches: list[tuple[bool, list[int]]] = []
    if has_inputs:
        is_trained = torch.zeros_like(tokens[0], dtype=torch.bool)
        if has_labels and labels.shape == tokens.shape and not is_encoder_decoder(parts.model):
            is_trained = _marks(parts, labels[0] != IGNORED_LABEL)
        is_real = mask[0] != 0 if getattr(mask, "shape", None) == tokens.shape else slice(None)
        pairs = zip(is_trained[is_real].tolist(), tokens[0][is_real].tolist(), strict=True)
        stretches += [(mark, [x for _, x in run]) for mark, run in itertools.groupby(pairs, lambda pair: pair[0])]
    if has_labels and is_encoder_decoder(parts.model):
        stretches.append((True, labels[0][labels[0] != IGNORED_LABEL].tolist()))
    text = "".join(f"[[{tokenizer.decode(run)}]]" if mark else tokenizer.decode(run) for mark, run in stretches)
    return (text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}") or None


def _marks(parts: Parts, has_label: torch.Tensor) -> torch.Tensor:
    """Where the predicted tokens stand. No position predicts a causal model's first."""
    if predicts_in_place(parts.model) or not (parts.labels.problem.stated.is_causal or parts.labels.problem.shifts):
        return has_label
    return torch.nn.functional.pad(has_label[1:] if parts.labels.problem.shifts else has_label[:-1], (1, 0))
