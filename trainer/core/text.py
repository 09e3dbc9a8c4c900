"""Showing text that came from a user."""


def printable(text: object) -> str:
    """One line, without the control characters that a terminal would obey and XML forbids."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))
