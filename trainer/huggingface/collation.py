"""Padding tokenized rows, for a job that has a tokenizer and no collator."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from trainer.core import batches
from trainer.core.problem import IGNORED_LABEL


def can_pad(preprocessor: object) -> bool:
    return callable(getattr(preprocessor, "pad", None))


def padding_token(tokenizer: Any) -> int:
    """Many causal models have none. Any will do under the attention mask."""
    known = (getattr(tokenizer, name, None) for name in ("pad_token_id", "eos_token_id"))
    return next((each for each in known if each is not None), 0)


def padded_rows(rows: Sequence[Mapping[str, Any]], tokenizer: Any) -> dict[str, Any]:
    """On the right, whichever side the tokenizer pads for generating: positions then start at 0 in each row."""
    values = dict.fromkeys(("input_ids", "decoder_input_ids"), padding_token(tokenizer))
    values |= dict.fromkeys(("labels", "label", "shift_labels"), IGNORED_LABEL)
    values |= {"token_type_ids": getattr(tokenizer, "pad_token_type_id", 0), "special_tokens_mask": 1}
    batch = {name: _column([row[name] for row in rows], values.get(name, 0)) for name in rows[0]}
    lengths = [len(row["input_ids"]) for row in rows]
    if "attention_mask" not in batch and len(set(lengths)) > 1:
        batch["attention_mask"] = _column([[1] * length for length in lengths], 0)
    return batch


def _column(entries: list[Any], padding: int) -> Any:
    if not isinstance(entries[0], (list, tuple, *batches.ARRAYS)) or getattr(entries[0], "ndim", 1) == 0:
        return batches.collate(entries)
    try:
        return pad_sequence([torch.as_tensor(each) for each in entries], batch_first=True, padding_value=padding)
    except (TypeError, ValueError, RuntimeError):  # words, or other things that are no numbers
        return entries


class PadTokens:
    """The default collator beside a tokenizer. If any columns are `wanted`, it leaves the others out."""

    def __init__(self, tokenizer: Any, wanted: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._wanted = wanted

    def __call__(self, rows: list[Any]) -> Any:
        if not (isinstance(rows[0], Mapping) and "input_ids" in rows[0]):
            return batches.collate(rows)
        if self._wanted:
            rows = [{name: value for name, value in row.items() if name in self._wanted} for row in rows]
        return padded_rows(rows, self._tokenizer)
