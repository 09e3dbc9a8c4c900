"""A spoken corpus, and ways to run `recipe.py` in the environments that `setup.sh` builds."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
RECIPE = Path(__file__).with_name("recipe.py")
OLD = ROOT / ".venv-tts-0.27"
# What goes in front of the environment, which has coqui-tts 0.28 and Coqui's trainer 0.4.
PATHS = {
    "ours": [ROOT],
    "ours, TTS 0.27": [ROOT, OLD / "tts"],
    "Coqui 0.4": [],
    "Coqui 0.3": [OLD / "trainer", OLD / "tts"],
}
SENTENCES = """Cold rain fell. The bell rang twice. Hold the ladder. Geese fly south. Stir the soup. A moth flew in.
We sold the cart. Mist hid the hill. Fold the map. Crows like corn. The tide is low. Wind the clock."""


@pytest.fixture(scope="session")
def tts_python():
    python = ROOT / os.environ.get("TTS_TEST_ENV", ".venv-tts") / "bin" / "python"
    if not python.exists():
        pytest.fail(f"{python} does not exist. Run `make test-tts`, which builds it.")
    return python


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    (folder / "wavs").mkdir()
    texts = [f"{text.strip()}." for text in SENTENCES.split(".")[:-1]]
    for number, text in enumerate(texts):
        subprocess.run(["espeak-ng", "-s", "260", "-w", folder / "wavs" / f"{number}.wav", text], check=True)
    (folder / "metadata.csv").write_text("".join(f"{number}|{text}|{text}\n" for number, text in enumerate(texts)))
    return str(folder)


@pytest.fixture(scope="session")
def execute(tts_python):
    """Run `recipe.py` with these arguments in the current folder. Returns what it printed."""
    servers = {}

    def run(*arguments, using="ours", status=0):
        if using not in servers:
            environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, PATHS[using]))}
            environment["PYTORCH_JIT"] = "0"  # TTS 0.27 has TorchScript, which rounds differently once it has warmed up
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            servers[using] = stack.enter_context(
                subprocess.Popen([tts_python, RECIPE, "--serve"], env=environment, **pipes)
            )
        print(json.dumps([os.getcwd(), *map(str, arguments)]), file=servers[using].stdin, flush=True)
        answer = servers[using].stdout.readline()
        assert answer, "recipe.py could not start; its error is in the captured output"
        log = Path("job.log").read_text()
        assert int(answer) == status, log[-6000:]
        return log

    with contextlib.ExitStack() as stack:
        yield run


@pytest.fixture
def train(execute, corpus):
    """Train a model. Returns the recipe's report, or None for a job that is killed."""

    def run(kind, *flags, using="ours", **job):
        killed = "kill_at" in job
        log = execute(json.dumps({"kind": kind, "corpus": corpus, **job}), *flags, using=using, status=-9 * killed)
        if killed or job.get("only_config"):
            return None
        report = torch.load("report_0.pt", weights_only=True)
        assert (Path(report["trainer"]) == ROOT / "trainer") == using.startswith("ours")
        return {**report, "log": log}

    return run
