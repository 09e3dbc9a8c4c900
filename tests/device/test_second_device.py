import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration

from tests.kit import ROOT, run

pytestmark = pytest.mark.slow


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"), reason="this torch is too old"
)
@pytest.mark.preloaded
def test_the_checks_hold_on_the_second_device():
    """In a process of its own, since a device cannot be taken out of torch again."""
    checks = Path(__file__).with_name("checks.py")
    done = run([sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", checks], cwd=ROOT)
    assert " passed" in done.stdout and "skipped" not in done.stdout
