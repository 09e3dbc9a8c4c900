"""The checks that other folders keep for two processes. Each folder's share one launch."""

import functools

import pytest

from tests.distributed.harness import Launch, checks_in
from tests.kit import ROOT
from tests.language.parts import LIBRARIES

pytestmark = [pytest.mark.slow, pytest.mark.preloaded(*LIBRARIES)]

FILES = {folder: ROOT / "tests" / folder / "checks.py" for folder in ("care", "language", "right")}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    return functools.cache(lambda folder: Launch(FILES[folder], 2, tmp_path_factory.mktemp(folder)))


@pytest.mark.parametrize(("folder", "name"), [(folder, name) for folder in FILES for name in checks_in(FILES[folder])])
def test_two_processes(launched, folder, name):
    launched(folder).assert_passed(name)
