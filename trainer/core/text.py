"""Showing text that came from a user, and progress bars, in terminals and notebooks."""

import sys
import warnings
from typing import Any


def printable(text: object) -> str:
    """One line, without the control characters that a terminal would obey and XML forbids."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def file_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} GB"


def time_span(seconds: float) -> str:
    for unit, size, most in (("ms", 0.001, 999.5), ("s", 1, 90), ("min", 60, 90), ("h", 3600, 48)):
        if seconds / size < most:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 86400:,.1f} days"


def is_interactive() -> bool:
    return "ipykernel" in type(sys.stdout).__module__ or bool(getattr(sys.stdout, "isatty", bool)())


def open_bar(title: str, done: float, total: float | None, unit: str) -> Any:
    """`unit` is a plural. The bar is gone once it is closed."""
    with warnings.catch_warnings(action="ignore"):  # a notebook without ipywidgets gets the text bar, which is fine
        from tqdm.auto import tqdm

    return tqdm(
        desc=title,
        total=total,
        initial=done,
        unit=unit.removesuffix("s"),
        unit_scale=unit not in ("steps", "updates"),
        leave=False,
        dynamic_ncols=True,
        file=sys.stdout,
    )
