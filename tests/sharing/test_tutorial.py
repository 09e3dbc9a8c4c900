"""The tutorial, with its files and commands as they stand on the page."""

import glob
import os
import re
import runpy
import signal
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.kit import ROOT, same
from tests.probes.scripts import command
from trainer import Trainer

PAGE = (ROOT / "docs/tutorial.md").read_text()


@pytest.mark.slow
@pytest.mark.preloaded
def test_the_tutorial_from_top_to_bottom(hub, monkeypatch, warnings_of):
    *files, push = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
    for name, code in zip(("digits.py", "plain.py", "train.py"), files, strict=True):
        Path(name).write_text(code.replace("epochs=100", "epochs=4"))
    monkeypatch.syspath_prepend(Path.cwd())

    def python(*argv):
        monkeypatch.setattr("sys.argv", list(argv))
        try:
            return runpy.run_path(argv[0], run_name="__main__")
        finally:
            del sys.modules["digits"]

    python("plain.py")
    assert f"$ trainer check train.py\n{command('check', 'train.py')[1]}```" in PAGE

    unbroken = python("train.py", "--config.output_path=unbroken")["trainer"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "log", lambda *_: os.kill(os.getpid(), signal.SIGINT))
        python("train.py")
    same(python("train.py")["trainer"].model, unbroken.model)
    assert python("train.py", "--config.epochs", "5")["trainer"].epochs_done == 5

    for line in re.findall(r"^\$ trainer (?!check)(.*)", PAGE, re.MULTILINE):
        status, out, _ = command(*(glob.glob(word)[0] if "*" in word else word for word in line.split()))
        assert (status, "as recorded" in out, "NOT" in out) == (0, line.startswith("replay"), False)

    Path("train.py").write_text(Path("train.py").read_text() + push.replace("your-name", "tester"))
    model = python("train.py")["model"]
    same(load_file("digits-model/model.safetensors"), dict(model.state_dict()))
    assert {"README.md", "model.safetensors"} <= hub.repositories["tester/digits"].files.keys()
    assert b"| Weights | the best model, from step " in hub.repositories["tester/digits"].files["README.md"]
    assert [each for each in warnings_of() if "SIGINT" not in each] == []
