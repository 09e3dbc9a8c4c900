from pathlib import Path

import pytest

from tests.distributed.harness import Launch, checks_in

pytestmark = pytest.mark.slow

FILE = Path(__file__).with_name("checks.py")


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    return Launch(FILE, 2, tmp_path_factory.mktemp("two"))


@pytest.mark.parametrize("name", checks_in(FILE))
def test_two_processes(launched, name):
    launched.assert_passed(name)
