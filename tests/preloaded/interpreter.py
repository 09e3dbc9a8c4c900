"""A stand-in for `sys.executable` whose processes have torch imported already, for the tests marked `preloaded`.

Importing takes most of a short launch. So a server imports once, and forks a process for each launch. That process has
its own arguments, environment, streams and random seeds, and imports `trainer` itself. Two servers take turns, so that
one process and the next hash strings differently, and order their sets differently.

It differs from a new interpreter in three ways. A test that depends on one of them must not have the mark:
- The id and the process group that the caller sees are the client's, which passes signals on.
- The libraries were imported under the server's environment.
- Its shutdown is shorter, so a race with another thread may not show.
"""

import atexit
import functools
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
PYTHON = sys.executable
ALWAYS = ("torch", "torch._dynamo", "torch.distributed.launcher", "numpy.random")

if "PRELOADED_FOLDER" not in os.environ:  # pytest's workers share the servers, which end with its main process
    os.environ["PRELOADED_FOLDER"] = tempfile.mkdtemp(prefix="preloaded-", dir="/tmp")  # a socket's path must be short
    os.environ["PRELOADED_OWNER"] = str(os.getpid())
    atexit.register(shutil.rmtree, os.environ["PRELOADED_FOLDER"])
FOLDER = os.environ["PRELOADED_FOLDER"]


@functools.cache
def executable(*modules):
    """The path of a program that runs like `python`, with these modules imported too."""
    name = zlib.crc32(repr(modules).encode())
    addresses = [f"{FOLDER}/{name}-{number}" for number in range(2)]
    for address in addresses:
        with FileLock(f"{address}.lock"):
            if not os.path.exists(address):
                _start_server(address, modules)
    folder = Path(tempfile.mkdtemp(dir=FOLDER))
    (folder / "servers").write_text("\n".join(addresses))
    client = shlex.join([PYTHON, "-I", "-S", str(HERE / "client.py"), str(folder)])
    program = folder / "python"
    program.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    program.chmod(0o755)
    return str(program)


@functools.cache  # keeps the `Popen`, which would warn if it were dropped while the server runs
def _start_server(address, modules):
    own = {"PYTHONPATH": str(HERE.with_name("startup")), "PYTHONHASHSEED": "random"}
    with socket.create_server(address, family=socket.AF_UNIX) as listener, open(f"{address}.log", "w") as log:
        command = [PYTHON, HERE / "server.py", listener.fileno(), os.environ["PRELOADED_OWNER"], *ALWAYS, *modules]
        return subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=log,  # a caller that reads pytest's output to its end must not wait for the server
            stderr=log,
            pass_fds=[listener.fileno()],
            cwd=FOLDER,
            env=os.environ | own,
            start_new_session=True,
        )
