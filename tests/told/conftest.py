import logging

import pytest


@pytest.fixture
def warnings_of(caplog):
    """A function that gives the trainer's warnings so far."""
    return lambda: [
        each.getMessage() for each in caplog.records if each.name == "trainer" and each.levelno > logging.INFO
    ]
