"""The errors that the trainer raises on its own account, and the wording for a name that it does not know."""

import difflib
from collections.abc import Collection, Iterable


class CheckpointError(OSError):
    """A checkpoint could not be written, found, read or continued."""


class NonFiniteError(FloatingPointError, RuntimeError):
    """A loss or gradient was NaN or infinite, and the run may not skip it."""


class DivergenceError(NonFiniteError):
    """The run keeps diverging, or keeps meeting spikes, and the trainer has run out of remedies."""


class DataError(OSError):
    """The data is not what the checkpoint was trained on, or so many samples cannot be read that it must be gone."""


class SettingError(ValueError, TypeError):
    """A setting is unknown, or its value has the wrong type or range."""


def nearest(name: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def unknown(kind: str, name: object, choices: Iterable[str]) -> str:
    """Say that `name` is no valid `kind`, and what the user may have meant."""
    choices = sorted(choices)
    match = nearest(str(name), choices)
    message = f"Unknown {kind} {name!r}." + (f" Did you mean {match!r}?" if match else "")
    if choices and (match is None or len(choices) <= 12):
        message += f" Choose from: {', '.join(choices)}."
    return message


def listed(names: Collection[str], most: int = 5) -> str:
    return ", ".join(sorted(names)[:most]) + f" and {len(names) - most} more" * (len(names) > most)
