"""A new interpreter is the oracle for the preloaded one."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.kit import run, until
from tests.preloaded.interpreter import PYTHON

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]


def job(text):
    Path("job.py").write_text(f"import atexit, os, random, signal, sys, time\n{text}")
    return [sys.executable, "job.py"]


@pytest.mark.parametrize("start", [["job.py"], ["-u", "job.py"], ["-m", "job"]], ids=" ".join)
@pytest.mark.parametrize("ending", ["", "sys.exit(75)", "1 / 0", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_a_process_sees_and_leaves_what_a_new_interpreter_does(start, ending):
    job(
        "print(sys.argv, sys.path, __name__, __file__, os.getcwd(), os.environ['WORD'], input(), flush=True)\n"
        "print('trainer' in sys.modules, 'HF_HOME' in os.environ, file=sys.stderr)\n"
        f"atexit.register(print, 'at exit')\n{ending}"
    )
    environment = {"WORD": "one", "PYTHONPATH": os.path.abspath("more")}
    new, forked = (
        run([python, *start, "-u", "two words"], status=None, env=environment, input="three\n")
        for python in (PYTHON, sys.executable)
    )
    assert (forked.returncode, forked.stdout) == (new.returncode, new.stdout) and "one three" in new.stdout
    assert forked.stderr.splitlines()[0] == new.stderr.splitlines()[0] == "False False"
    assert forked.stderr.splitlines()[-1] == new.stderr.splitlines()[-1]


def test_torch_is_imported_already_and_each_process_draws_its_own_numbers():
    command = job("print(sys.modules['torch'].rand(1).item(), sys.modules['numpy'].random.rand(), random.random())")
    assert len({*run(command).stdout.split(), *run(command).stdout.split()}) == 6


def test_one_process_and_the_next_hash_strings_differently():
    command = job("print(hash('word'))")
    assert run(command).stdout != run(command).stdout


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_process(number):
    command = job("print(os.getpid(), flush=True)\ntime.sleep(600)")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
        process = psutil.Process(int(client.stdout.readline()))
        client.send_signal(number)
    assert client.returncode == -number
    until(lambda: not process.is_running())
