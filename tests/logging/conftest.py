import sys

import pytest


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """One folder for MLflow's database and Aim's repository, which take seconds to create."""
    return str(tmp_path_factory.mktemp("store"))


@pytest.fixture(autouse=True)
def _wandb_in_own_folder():
    yield
    if sys.modules.get("wandb"):  # its service remembers the working directory of its first run
        sys.modules["wandb"].teardown()
