"""`trainer plot`: Draw the curves of one or more runs as PNG or SVG."""

import argparse
import importlib.util
import io
import os
from typing import Any

from trainer.cli.runs import Run, open_runs
from trainer.core import storage
from trainer.core.text import printable
from trainer.errors import CheckpointError, SettingError, unknown
from trainer.export import curves as export_curves
from trainer.export.curves import COLOURS, Curves, Marks, Points

_MOST_PANELS = 12
_MOST_MARKERS = 25
_DASHES = ("-", "--", ":", "-.")
_MARKERS = {
    "nonfinite": "x",
    "spike": "^",
    "oom": "s",
    "bad_sample": "+",
    "stall": "o",
    "rollback": "<",
    "command": "d",
}
_MARK: dict[str, Any] = {"markersize": 5, "fillstyle": "none", "clip_on": False}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="path", help="Run folders or checkpoints.")
    parser.add_argument("-o", "--output", default="curves.png", help="A .png or .svg file (default: curves.png).")
    parser.add_argument(
        "-m", "--metric", action="append", help="A metric to draw; repeat it for more (default: losses and metrics)."
    )


def run(options: argparse.Namespace) -> str:
    kind = os.path.splitext(options.output)[1].lower().removeprefix(".")
    if kind not in ("png", "svg"):
        raise SettingError(f"The output must end in .png or .svg, unlike {options.output}.")
    runs = open_runs(options.paths)
    curves, unit = collect(runs)
    marks = sorted({(each["step"], each["kind"]) for one in runs for each in one.events if unit == "step"})
    options.metric = options.metric and [name if name in curves else name.rpartition("/")[2] for name in options.metric]
    for name in options.metric or ():
        if name not in curves:
            raise SettingError(unknown("metric", name, curves))
    names = (
        options.metric or sorted(filter(export_curves.is_result, curves), key=lambda name: name != "loss") or [*curves]
    )
    chosen = {name: curves[name] for name in (names if options.metric else names[:_MOST_PANELS])}
    if importlib.util.find_spec("matplotlib"):
        picture = _draw(chosen, unit, kind, marks)
    elif kind == "svg":
        picture = export_curves.as_svg(chosen, unit, marks).encode()
    else:
        raise ImportError('A PNG needs the "plot" extra: pip install matplotlib. An .svg works without it.')
    storage.write_bytes(options.output, picture)
    left_out = [name for name in names if name not in chosen]
    note = f" Name the others with --metric: {', '.join(left_out)}." if left_out else ""
    return printable(f"Wrote {storage.without_credentials(options.output)} with {', '.join(chosen)}.{note}")


def collect(runs: list[Run]) -> tuple[Curves, str]:
    """The runs' curves and their unit: steps if all runs have their logs, else epochs."""
    rows = [each.rows for each in runs]
    curves: Curves = {}
    for each, own_rows in zip(runs, rows, strict=True):
        own = export_curves.from_rows(own_rows) if all(rows) else export_curves.from_history(each.history)
        if not own:
            raise CheckpointError(f"{each.path} holds no metrics to plot.")
        for name, lines in own.items():
            prefix = f"{each.name}: " if len(runs) > 1 else ""
            curves.setdefault(name, {}).update({prefix + scope: points for scope, points in lines.items()})
    return curves, "step" if all(rows) else "epoch"


def _draw(curves: Curves, unit: str, kind: str, marks: Marks) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    columns = min(len(curves), 2 if len(curves) < 5 else 3)
    rows = -(-len(curves) // columns)
    styles = _styles([label for lines in curves.values() for label in lines])
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}):
        figure = Figure(dpi=100, layout="constrained")
        for place, (name, lines) in enumerate(curves.items(), 1):
            axes = figure.add_subplot(rows, columns, place, title=printable(name), xlabel=unit)
            _draw_panel(axes, name, lines, styles, marks)
        entries = _legend(styles, marks)
        across = max(1, int(4.6 * columns / (0.6 + 0.07 * max(map(len, entries)))))
        figure.legend(
            entries.values(), entries, loc="outside lower center", ncols=across, frameon=False, fontsize="small"
        )
        figure.set_size_inches(4.6 * columns, 3.2 * rows + 0.22 * -(-len(entries) // across))
        picture = io.BytesIO()
        figure.savefig(picture, format=kind)
    return picture.getvalue()


def _styles(labels: list[str]) -> dict[str, dict[str, Any]]:
    """With several runs, a colour stands for a run and the dashes for the data. With one, each line has a colour."""
    parts = {label: label.rpartition(": ") for label in labels}
    groups = list(dict.fromkeys(run or scope for run, _, scope in parts.values()))
    scopes = list(dict.fromkeys(["eval", "train", *(scope for _, _, scope in parts.values())]))
    return {
        label: {
            "color": COLOURS[groups.index(run or scope) % len(COLOURS)],
            "linestyle": _DASHES[scopes.index(scope) % len(_DASHES)] if run else "-",
        }
        for label, (run, _, scope) in parts.items()
    }


def _draw_panel(
    axes: Any, name: str, lines: dict[str, Points], styles: dict[str, dict[str, Any]], marks: Marks
) -> None:
    from matplotlib.ticker import LogFormatter, MaxNLocator

    for label, points in lines.items():
        axes.plot(*zip(*points, strict=True), marker="." if len(points) <= _MOST_MARKERS else "", **styles[label])
    for event, marker in _MARKERS.items():
        if steps := [step for step, kind in marks if kind == event]:
            axes.plot(steps, [1] * len(steps), marker, color="black", transform=axes.get_xaxis_transform(), **_MARK)
    if export_curves.needs_log_axis(name, lines):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _legend(styles: dict[str, dict[str, Any]], marks: Marks) -> dict[str, Any]:
    """One for all panels, below them."""
    from matplotlib.lines import Line2D

    entries = {label: Line2D([], [], **styles[label]) for label in sorted(styles)}
    for event in (each for each in _MARKERS if any(kind == each for _, kind in marks)):
        entries[event] = Line2D([], [], color="black", marker=_MARKERS[event], linestyle="", **_MARK)
    return {printable(label): line for label, line in entries.items()}
