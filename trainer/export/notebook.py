"""A run's summary and curves, as a notebook shows them."""

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from trainer.core.events import Event
from trainer.core.text import printable
from trainer.export import curves

_MOST_PANELS = 6


def as_html(
    summary: Mapping[str, str],
    best: Mapping[str, Any] | None,
    records: Iterable[Mapping[str, Any]],
    events: Iterable[Event],
) -> str:
    lines = dict(summary)
    if best:
        lines["Best"] = f"{best['name']} {best['value']:.5g} at step {best['step']}"
    rows = "".join(f"<tr>{_cell('th', name)}{_cell('td', text)}</tr>\n" for name, text in lines.items())
    found = curves.from_rows(records)
    names = sorted(filter(curves.is_result, found), key=lambda name: name != "loss")[:_MOST_PANELS]
    marks = [(each["step"], each["kind"]) for each in events]
    picture = curves.as_svg({name: found[name] for name in names}, "step", marks) if names else ""
    # Without these classes, a notebook would typeset what stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">\n<table>\n{rows}</table>\n{picture}</div>'


def _cell(tag: str, text: str) -> str:
    lines = (escape(printable(line)) for line in text.split("\n"))
    return f'<{tag} style="text-align: left">{"<br>".join(lines)}</{tag}>'
