"""A collator for conversations, which finds the assistant's turns under any chat template."""

import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from trainer.core.notices import Notices
from trainer.core.problem import IGNORED_LABEL
from trainer.errors import DataError, SettingError
from trainer.huggingface.collation import padded_rows

Message = dict[str, Any]
Render = Callable[..., str]  # the template, with a row's own arguments
_QUESTION, _ANSWER = "Q7f3a9", "\u0416A5c1e8\u0416"  # no template writes them, and no answer begins or ends alike
_STAND_IN = {"role": "assistant", "content": _ANSWER}


class Chat:
    """A `data_collator` for rows with `messages`, or with a `prompt` and a `completion` as texts or messages.

    It applies the tokenizer's chat template, pads on the right, and gives `input_ids`, `attention_mask` and `labels`.
    The template gets a row's `tools` and `chat_template_kwargs`. It need not mark the assistant's turns.

    Args:
        tokenizer: One of Transformers, with a `chat_template`. It is exported with the model.
        max_length: Longer rows are cut at their end. One that would lose all of its targets is cut at its start too.
        train_on: `"assistant"` for the assistant's turns with their end token, or `"all"`. Of a row with a
            `completion`, only that counts as the assistant's.
    """

    def __init__(self, tokenizer: Any, *, max_length: int | None = None, train_on: str = "assistant") -> None:
        if train_on not in ("assistant", "all"):
            raise SettingError(f"train_on must be 'assistant' or 'all', not {train_on!r:.40}.")
        if max_length is not None and not (isinstance(max_length, int) and max_length > 1):
            raise SettingError(f"max_length must be a number of tokens above 1, or None, not {max_length!r:.40}.")
        if not getattr(tokenizer, "chat_template", None):
            raise SettingError("Chat needs a tokenizer with a chat_template. Take the instruction-tuned model's.")
        if not getattr(tokenizer, "is_fast", False):
            raise SettingError("Chat needs a fast tokenizer, which tells where each token stands in the text.")
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.train_on = train_on
        self._notices = Notices()
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        any_added, eos = "|".join(map(re.escape, added)) or "(?!)", re.escape(tokenizer.eos_token or "")
        self._end_token = re.compile(rf"\s*(?:{any_added})(?:{eos})?")
        self._closing = self._closing_of_a_turn() if train_on == "assistant" else ""

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return padded_rows([self._encoded(row) for row in rows], self.tokenizer)

    def _render(self, messages: list[Message], /, asks: bool = False, **arguments: Any) -> str:
        arguments |= {"tokenize": False, "add_generation_prompt": asks}
        return str(self.tokenizer.apply_chat_template(messages, **arguments))

    def _closing_of_a_turn(self) -> str:
        """What the template writes after an answer, for one that ends it with no token of its own."""
        text = self._render([{"role": "user", "content": _QUESTION}, _STAND_IN])
        before, _, closing = text.partition(_ANSWER)
        if not (closing and before.partition(_QUESTION)[2].strip()):
            raise _not_told_apart("it writes nothing between a question and its answer, or nothing after the answer")
        return closing.rstrip() or closing

    def _encoded(self, row: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        messages, first_trained = _messages_of(row)
        render: Render = functools.partial(self._render, **_template_arguments(row))
        text = render(messages)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        tokens, (starts, ends) = torch.tensor(encoded["input_ids"]), torch.tensor(encoded["offset_mapping"]).T
        is_trained = torch.full(tokens.shape, self.train_on == "all")
        for place in range(first_trained, len(messages)) if self.train_on == "assistant" else ():
            if messages[place]["role"] == "assistant":
                start, end = self._span_of_turn(text, messages, place, render)
                is_trained |= (starts < end) & (torch.maximum(ends, starts + 1) > start)
        if not is_trained.any():
            raise DataError(f"A conversation has no turn of the role 'assistant' to train on: {messages!r:.200}")
        kept = self._kept(is_trained)
        labels = tokens.masked_fill(~is_trained, IGNORED_LABEL)
        return {"input_ids": tokens[kept], "attention_mask": torch.ones_like(tokens[kept]), "labels": labels[kept]}

    def _span_of_turn(self, text: str, messages: list[Message], place: int, render: Render) -> tuple[int, int]:
        """It is where the text changes if the turn is replaced. That holds also if earlier turns are rewritten."""
        earlier, later = messages[:place], messages[place + 1 :]
        if (end := self._end_of_calls(text, messages, place, render)) is not None:
            later = list(itertools.dropwhile(lambda each: each["role"] != "user", later))  # no result without its call
        before, found, after = render([*earlier, _STAND_IN, *later]).partition(_ANSWER)
        if not found or _ANSWER in after:
            raise _not_told_apart("it leaves a turn out, or writes it twice")
        start = _in_common(text, before)
        if end is None:
            end = len(text) - _in_common(text[start:][::-1], after[::-1])
            token = self._end_token.match(text, end)
            end = token.end() if token else end + _in_common(text[end:], self._closing)
        # What the model must write after the prompt for an answer, such as an empty block of thoughts, is its own.
        if earlier and (prompt := render(earlier, asks=True)) != render(earlier) and text.startswith(prompt):
            start = min(start, len(prompt))
        return start, end

    def _end_of_calls(self, text: str, messages: list[Message], place: int, render: Render) -> int | None:
        """They end as they would if the conversation stopped there. None if the template writes no call of a tool."""
        if not (calls := messages[place].get("tool_calls")):
            return None
        renamed = list(messages)
        renamed[place] = messages[place] | {"tool_calls": [_renamed(each) for each in calls]}
        if (name := _in_common(text, render(renamed))) == len(text):
            return None
        stopped = render(messages[: place + 1])
        from_name = stopped[_in_common(stopped, render(renamed[: place + 1])) :]
        end = name + _in_common(text[name:], from_name)
        return max((token.end() for token in self._end_token.finditer(text, name, end)), default=end)

    def _kept(self, is_trained: torch.Tensor) -> slice:
        length, first = self.max_length or len(is_trained), int(is_trained.int().argmax())
        if first < length:
            return slice(length)
        self._notices.warn(
            "max_length=%d would cut off all targets of some conversations, so they lose the start of their prompt "
            "instead. Raise it, or leave such rows out.",
            length,
        )
        end = min(first + length // 2, len(is_trained))
        return slice(end - length, end)


def _in_common(one: str, other: str) -> int:
    """The length of the start that they share."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 - by characters, as is meant


def _renamed(call: Mapping[str, Any]) -> Message:
    return {**call, "function": _renamed(call["function"])} if call.get("function") else {**call, "name": _ANSWER}


def _template_arguments(row: Mapping[str, Any]) -> dict[str, Any]:
    tools = row.get("tools") or None
    stated = {name: value for name, value in (row.get("chat_template_kwargs") or {}).items() if value is not None}
    return {"tools": json.loads(tools) if isinstance(tools, str) else tools, **stated}


def _not_told_apart(reason: str) -> SettingError:
    return SettingError(
        f"The chat template's turns cannot be told apart: {reason}. Set another tokenizer.chat_template, or pass "
        "train_on='all'."
    )


def _messages_of(row: Mapping[str, Any]) -> tuple[list[Message], int]:
    """With the place of the first that may be trained on."""
    named = row if isinstance(row, Mapping) else {}
    if named.get("messages") is not None:
        return _as_messages(named["messages"], None), 0
    if named.get("prompt") is None or named.get("completion") is None:
        raise DataError(f"Chat needs rows with 'messages', or with 'prompt' and 'completion', not {row!r:.200}.")
    prompt, completion = _as_messages(named["prompt"], "user"), _as_messages(named["completion"], "assistant")
    repeats_prompt = completion[: len(prompt)] == prompt
    return (completion if repeats_prompt else prompt + completion), len(prompt)


def _as_messages(value: Any, role_of_text: str | None) -> list[Message]:
    """A table of `datasets` gives each message the keys of all, with None."""
    if isinstance(value, str) and role_of_text:
        return [{"role": role_of_text, "content": value}]
    if not (isinstance(value, list | tuple) and all(isinstance(each, Mapping) and "role" in each for each in value)):
        raise DataError(f"Messages must be a list of dicts with 'role' and 'content', not {value!r:.200}.")
    return [{"content": ""} | {key: part for key, part in each.items() if part is not None} for each in value]
