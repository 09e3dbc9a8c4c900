"""A stand-in for `sys.executable` whose processes have torch imported already, for the tests marked `preloaded`.

Importing takes most of a short launch. So a server imports once, and forks a process for each launch. That process has
its own arguments, environment, streams and random seeds, and imports `trainer` itself.

It differs from a new interpreter in three ways. A test that depends on one of them must not have the mark:
- The id and the process group that the caller sees are the client's, which passes signals on.
- All processes of one server hash strings alike, so their sets have one order.
- The libraries were imported under the server's environment.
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
from pathlib import Path

HERE = Path(__file__).parent
PYTHON = sys.executable
ALWAYS = ("torch", "torch._dynamo", "torch.distributed.launcher", "numpy.random")


@functools.cache
def executable(*modules):
    """The path of a program that runs like `python`, with these modules imported too."""
    folder = Path(tempfile.mkdtemp(prefix="preloaded-", dir="/tmp"))  # a socket's path must be short
    program, address = folder / "python", str(folder / "socket")
    client = shlex.join([PYTHON, "-I", "-S", str(HERE / "client.py"), address])
    program.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    program.chmod(0o755)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        command = [PYTHON, HERE / "server.py", str(listener.fileno()), program, *ALWAYS, *modules]
        server = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(HERE.with_name("startup"))},
            start_new_session=True,
        )
    atexit.register(_close, server, folder)
    return str(program)


def _close(server, folder):
    server.kill()
    server.communicate()
    shutil.rmtree(folder)
