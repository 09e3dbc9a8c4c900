"""How a subcommand ends, where that is not with text and the status 0."""

from typing import NamedTuple


class Outcome(NamedTuple):
    """What to print, and the exit status."""

    text: str
    status: int


class CannotStartError(OSError):
    """The user's script did not get as far as training. The exit status is 2."""
