"""`trainer plot`: Draw the curves of one or more runs as PNG or SVG."""

import argparse
import importlib.util
import io
import os

from trainer.cli.runs import Run, open_runs
from trainer.core import storage
from trainer.core.text import printable
from trainer.errors import CheckpointError, SettingError, unknown
from trainer.export import curves as export_curves
from trainer.export.curves import COLOURS, Curves

_MOST_PANELS = 12
_MOST_MARKERS = 25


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
    curves, unit = collect(open_runs(options.paths))
    for name in options.metric or ():
        if name not in curves:
            raise SettingError(unknown("metric", name, curves))
    names = (
        options.metric or sorted(filter(export_curves.is_result, curves), key=lambda name: name != "loss") or [*curves]
    )
    chosen = {name: curves[name] for name in (names if options.metric else names[:_MOST_PANELS])}
    if importlib.util.find_spec("matplotlib"):
        picture = _draw(chosen, unit, kind)
    elif kind == "svg":
        picture = export_curves.as_svg(chosen, unit).encode()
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


def _draw(curves: Curves, unit: str, kind: str) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    columns = min(len(curves), 2 if len(curves) < 5 else 3)
    rows = -(-len(curves) // columns)
    # With several runs, a colour stands for a run and dashes for training. With one, each line has a colour.
    groups = list(dict.fromkeys(label.rpartition(": ")[0] or label for lines in curves.values() for label in lines))
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(4.6 * columns, 3.2 * rows), dpi=100, layout="constrained")
        for place, (name, lines) in enumerate(curves.items(), 1):
            axes = figure.add_subplot(rows, columns, place, title=printable(name), xlabel=unit)
            for label, points in lines.items():
                axes.plot(
                    *zip(*points, strict=True),
                    color=COLOURS[groups.index(label.rpartition(": ")[0] or label) % len(COLOURS)],
                    linestyle="--" if label.endswith(": train") else "-",
                    marker="." if len(points) <= _MOST_MARKERS else "",
                )
            axes.legend(axes.lines, [printable(label) for label in lines], frameon=False, fontsize="small")
            axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True, steps=[1, 2, 5, 10]))
            axes.grid(alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)
        picture = io.BytesIO()
        figure.savefig(picture, format=kind)
    return picture.getvalue()
