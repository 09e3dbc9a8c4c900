"""The model card, and the mark by which a card that nobody has edited is recognised."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

from trainer.config import TrainerConfig
from trainer.core.text import printable
from trainer.export.curves import is_result
from trainer.settings.values import as_data, differences

CARD_FILE = "README.md"
CURVE_FILE = "curves.svg"

_MARK = "<!-- steady-trainer rewrites this card at each push, until someone edits it. {} -->"
_FRONT = "---\n{}tags:\n- steady-trainer\n---"
_ALWAYS_SHOWN = ("epochs", "batch_size", "training_seed")
_OF_NO_INTEREST = re.compile(r"run_name|run_description|project_name|dashboard_logger|progress|(print|plot|save)_.*")


def is_unedited(card: str) -> bool:
    body, _, last = card.replace("\r\n", "\n").rstrip().rpartition("\n")
    return last == _mark(body)


def _mark(body: str) -> str:
    return _MARK.format(hashlib.sha256(body.encode()).hexdigest()[:16])


def render(
    config: Mapping[str, Any],
    state: Mapping[str, Any],
    facts: Mapping[str, Any],
    curve: str | None,
    tags: Mapping[str, str],
) -> str:
    """`state` is an export's summary of the run, `facts` are rows for the table, and `curve` is a picture's path."""
    front = _FRONT.format("".join(f"{name}: {value}\n" for name, value in tags.items()))
    parts = [front, f"# {_text(config['run_name'])}", _text(config.get("run_description") or "")]
    length = f"{state['epoch']} epoch(s), {state['updates_done']:,} updates, {state['samples_seen']:,} samples"
    parts.append(_table(["Model", ""], {**facts, "Trained for": length}.items()))
    if state["history"]:
        parts += ["## Results", *_results(state)]
    if curve:
        parts.append(f"![Training curves]({quote(curve)})")
    changed = differences(as_data(TrainerConfig()), config)
    shown = {name: config[name] for name in _ALWAYS_SHOWN} | {name: now for name, (_, now) in changed.items()}
    rows = [(name, value) for name, value in shown.items() if value is not None and not _OF_NO_INTEREST.fullmatch(name)]
    parts += ["## Settings", "Those not listed have their defaults, or affect only logging and saving."]
    body = "\n\n".join(filter(None, [*parts, _table(["Setting", "Value"], rows)])) + "\n"
    return f"{body}\n{_mark(body)}\n"


def _results(state: Mapping[str, Any]) -> list[str]:
    last, best = state["history"][-1], state["best"]
    names = [name for name in {**last["eval"], **last["train"]} if is_result(name)]
    rows = [(name, last["train"].get(name, ""), last["eval"].get(name, "")) for name in names]
    lines = [f"In epoch {last['epoch'] + 1}, the last:", _table(["Metric", "Training", "Evaluation"], rows)]
    if best and best["step"] is not None:
        lines.append(f"The best {_text(best['name'])} was {best['value']:.5g}, at step {best['step']}.")
    return lines


def _table(header: list[str], rows: Iterable[Iterable[Any]]) -> str:
    lines = [header, ["---"] * len(header), *([_cell(value) for value in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return _text(text if len(text) <= 200 else text[:200] + "…")


def _text(text: str) -> str:
    """Character references, which no dialect of Markdown reads as markup, for all that could start some."""
    markup = r"[\\`*\[\]<>&|#~$!{}@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= )"
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", printable(" ".join(text.split())))
