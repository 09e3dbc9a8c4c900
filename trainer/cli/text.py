"""What a subcommand prints and returns: tables for a terminal, JSON for other programs, and its status."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer.core.events import Event, describe_event
from trainer.core.text import printable
from trainer.settings.privacy import without_secrets
from trainer.settings.values import as_data


def cell(value: Any) -> str:
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else printable(without_secrets(value))


def table(rows: Sequence[Sequence[Any]]) -> str:
    """Aligned columns. An empty row is an empty line."""
    cells = [[cell(value) for value in row] for row in rows]
    widths = [max(len(row[place]) for row in cells if place < len(row)) for place in range(max(map(len, cells)))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_json(data: Any) -> str:
    """Strict JSON, with null for NaN and infinity."""

    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: strict(item) for name, item in value.items()}
        if isinstance(value, list):
            return [strict(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict(without_secrets(as_data(data))), indent=2)


def events_table(events: Sequence[Event]) -> str:
    return table([("Step", "Event", ""), *((each["step"], each["kind"], describe_event(each)) for each in events)])


class Outcome(NamedTuple):
    """What to print, and the exit status."""

    text: str
    status: int


class CannotStartError(OSError):
    """The user's script did not get as far as training. The exit status is 2."""
