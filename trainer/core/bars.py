"""Progress bars, for terminals and notebooks."""

import sys
import warnings
from typing import Any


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
