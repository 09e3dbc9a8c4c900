"""Warnings that are given once."""

import logging

log = logging.getLogger("trainer")


class Notices:
    """Remembers what its owner has warned of, by the message's template."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn(self, template: str, *values: object) -> None:
        if template not in self._given:
            self._given.add(template)
            log.warning(template, *values)
