"""A run's curves, a drawing of them that needs no plotting library, and the page that a notebook shows."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

from trainer.core.events import Event
from trainer.core.text import printable

Points = list[tuple[float, float]]
Curves = dict[str, dict[str, Points]]  # by metric, then by line
Marks = Sequence[tuple[int, str]]  # the step and the kind of each event

COLOURS = ("#1f77b4", "#e8710a", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f")
_BOOKKEEPING = (
    "samples_per_second",
    "skipped_updates",
    "split_updates",
    "grad_norm",
    "lr",
    "tokens_seen",
    "tokens_per_second",
)
_WIDTH, _HEIGHT, _MOST_POINTS = 480, 300, 500
_MOST_PANELS = 6


def from_rows(rows: Iterable[Mapping[str, Any]]) -> Curves:
    """By step, from the records of `metrics.jsonl`."""
    curves: Curves = {}
    rows = list(rows)
    names = [column.partition("/") for column in {column for row in rows for column in row}]
    sets = _Sets(
        {name for scope, _, name in names if scope == "eval"}, {name for scope, _, name in names if scope != "eval"}
    )
    for row in rows:
        for column, value in row.items():
            scope, _, name = column.partition("/")
            if column not in ("step", "epoch") and _is_number(value):
                name, scope = (name, scope) if name and scope in ("train", "epoch", "eval") else (column, "train")
                name, scope = sets.panel_and_line(name, scope)
                curves.setdefault(name, {}).setdefault(scope, []).append((row["step"], value))
    for lines in curves.values():  # both are training values, so the denser line stands for the two
        if training := max(lines.pop("train", []), lines.pop("epoch", []), key=len):
            lines["train"] = training
    return {name: dict(sorted(lines.items(), key=lambda line: line[0] != "train")) for name, lines in curves.items()}


class _Sets(NamedTuple):
    """Tells an evaluation set's name from a metric's own slash, by the names that a run has reported."""

    in_evaluation: set[str]
    in_training: set[str]

    def panel_and_line(self, name: str, scope: str) -> tuple[str, str]:
        """A set's metric is a line in the panel of the same metric over all sets."""
        for slash in re.finditer("/", name) if scope == "eval" and name not in self.in_training else ():
            if name[slash.end() :] in self.in_evaluation:
                return name[slash.end() :], f"eval {name[: slash.start()]}"
        return name, scope


def needs_log_axis(name: str, lines: Mapping[str, Points]) -> bool:
    return "perplexity" in name and all(value > 0 for line in lines.values() for _, value in line)


def from_history(history: Iterable[Mapping[str, Any]]) -> Curves:
    """By epoch, counted from 1."""
    curves: Curves = {}
    history = list(history)
    sets = _Sets(*({name for entry in history for name in entry[scope]} for scope in ("eval", "train")))
    for number, entry in enumerate(history, 1):
        for scope in ("train", "eval"):
            for name, value in entry[scope].items():
                if _is_number(value):
                    metric, line = sets.panel_and_line(name, scope)
                    curves.setdefault(metric, {}).setdefault(line, []).append((number, value))
    return curves


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def is_result(name: str) -> bool:
    """Whether it measures the model, and not the running of the loop."""
    return re.sub(r"(_group|_\d+)+$", "", name) not in _BOOKKEEPING and not name.startswith("memory/")


def as_svg(curves: Curves, unit: str, marks: Marks = ()) -> str:
    """A panel per metric, two in a row."""
    width, height = _WIDTH * min(2, len(curves)), _HEIGHT * -(-len(curves) // 2)
    panels = [
        f'<g transform="translate({place % 2 * _WIDTH} {place // 2 * _HEIGHT})">\n{panel}\n</g>\n'
        for place, panel in enumerate(_panel(name, lines, unit, marks) for name, lines in curves.items())
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="sans-serif" font-size="12">\n<rect width="100%" height="100%" fill="white"/>\n'
        f"{''.join(panels)}</svg>\n"
    )


def _panel(name: str, lines: Mapping[str, Points], unit: str, marks: Marks) -> str:
    is_log = needs_log_axis(name, lines)
    if is_log:
        lines = {label: [(x, math.log10(y)) for x, y in line] for label, line in lines.items()}
    left, right, top, bottom = 64, _WIDTH - 24, 34, _HEIGHT - 44
    xs, ys = (_ticks([point[axis] for line in lines.values() for point in line], whole=not axis) for axis in (0, 1))

    def place(x: float, y: float) -> tuple[float, float]:
        across, up = (x - xs[0]) / (xs[-1] - xs[0]), (y - ys[0]) / (ys[-1] - ys[0])
        return round(left + across * (right - left), 1), round(bottom - up * (bottom - top), 1)

    parts = [_text(left, 20, name, 'font-size="14"'), _text((left + right) / 2, _HEIGHT - 8, unit)]
    for tick in xs:
        parts.append(_text(place(tick, ys[0])[0], bottom + 18, f"{tick:.0f}", 'text-anchor="middle"'))
    for tick in ys:
        y = place(xs[0], tick)[1]
        parts.append(f'<path d="M{left} {y}H{right}" stroke="#ddd"/>')
        parts.append(
            _text(left - 6, y + 4, f"{10 ** min(tick, 300):.3g}" if is_log else f"{tick:.6g}", 'text-anchor="end"')
        )
    for step, kind in (each for each in marks if xs[0] <= each[0] <= xs[-1]):
        path = f"M{place(step, ys[0])[0]} {top}v8"
        parts.append(f'<path d="{path}" stroke="black"><title>{escape(printable(kind))} at step {step}</title></path>')
    for number, (label, line) in enumerate(lines.items()):
        colour = COLOURS[number % len(COLOURS)]
        points = [place(*point) for point in [*line[: -1 : len(line) // _MOST_POINTS + 1], line[-1]]]
        path = " ".join(f"{x},{y}" for x, y in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.8"/>')
        parts.append(f'<circle cx="{points[-1][0]}" cy="{points[-1][1]}" r="3" fill="{colour}"/>')
        parts.append(_text(right, 14 + 14 * number, label, f'text-anchor="end" fill="{colour}"'))
    return "\n".join(parts)


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(printable(text))}</text>'


def _ticks(values: Sequence[float], whole: bool) -> list[float]:
    """At least two round numbers that enclose the values."""
    low, high = max(min(values), -1e300), min(max(values), 1e300)
    rough = max((high - low) / 5, abs(high) * 1e-5, 1 if whole else 1e-300) if high != low else max(1, abs(high) / 10)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(first + 1, math.ceil(high / step)) + 1)]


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
    found = from_rows(records)
    names = sorted(filter(is_result, found), key=lambda name: name != "loss")[:_MOST_PANELS]
    marks = [(each["step"], each["kind"]) for each in events]
    picture = as_svg({name: found[name] for name in names}, "step", marks) if names else ""
    # Without these classes, a notebook would typeset what stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">\n<table>\n{rows}</table>\n{picture}</div>'


def _cell(tag: str, text: str) -> str:
    lines = (escape(printable(line)) for line in text.split("\n"))
    return f'<{tag} style="text-align: left">{"<br>".join(lines)}</{tag}>'
