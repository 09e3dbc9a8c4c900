"""Both distributions in one folder, laid out as an installer leaves them."""

import base64
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trainer
from trainer.installation import check_installation


def install(site, distribution, files):
    rows = []
    for name, content in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_bytes(content)
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
        rows.append(f"{name},sha256={digest},{len(content)}\n")
    (info := site / f"{distribution}-0.4.0.dist-info").mkdir()
    (info / "RECORD").write_text("".join(rows) + f"{info.name}/RECORD,,\n")
    return info


def install_ours(site):
    package = Path(trainer.__file__).parent
    files = {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in package.rglob("*.py")}
    return install(site, "steady_trainer", files)


def install_rival(site, distribution="coqui_tts_trainer"):
    files = {"trainer/__init__.py": b"import trainer.utils.distributed\n", "trainer/utils/distributed.py": b""}
    return install(site, distribution, {**files, "trainer/utils/__init__.py": b""})


@pytest.fixture
def warnings_of(monkeypatch):
    def check(site):
        said = []
        monkeypatch.setattr("trainer.installation.log.warning", lambda form, *values: said.append(form % values))
        check_installation.__wrapped__(site)
        return said

    return check


@pytest.mark.parametrize("rival", ["coqui-tts-trainer", "trainer"])
def test_ours_over_theirs_works_with_a_warning(tmp_path, warnings_of, rival):
    info = install_rival(tmp_path, rival.replace("-", "_"))
    assert not warnings_of(tmp_path)  # as with ours on PYTHONPATH
    install_ours(tmp_path)
    [warning] = warnings_of(tmp_path)
    assert f"pip uninstall -y steady-trainer {rival}`" in warning and "steady-trainer is in use" in warning
    shutil.rmtree(info)
    assert not warnings_of(tmp_path)


def test_a_mixture_is_refused(tmp_path, warnings_of):
    install_rival(tmp_path)
    install_ours(tmp_path)
    (tmp_path / "trainer/io.py").write_text("# theirs\n")
    with pytest.raises(ImportError, match="have been overwritten"):
        warnings_of(tmp_path)


@pytest.mark.slow
def test_theirs_over_ours_fails_at_import(tmp_path):
    install_ours(tmp_path)
    install_rival(tmp_path)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", "import trainer"], capture_output=True, text=True, env=environment)
    assert done.stderr.splitlines()[-1].startswith("ImportError: steady-trainer and coqui-tts-trainer are both")


def test_the_command_tells_when_theirs_hides_an_editable_install(tmp_path):
    install_rival(tmp_path / "site")
    environment = {**os.environ, "PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{Path(trainer.__file__).parents[1]}"}
    code = "import sys, steady_trainer; sys.exit(steady_trainer.main())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert (done.returncode, "pip uninstall -y coqui-tts-trainer" in done.stderr) == (1, True)
