"""Imports the libraries once, and then forks a process for each client."""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import types
from pathlib import Path

import psutil


def serve(listener, owner):
    """Returns a request, and only in the process that is to carry it out."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    while is_alive(owner):
        if not select.select([listener], [], [], 0.2)[0]:
            continue
        with listener.accept()[0] as connection:
            if not os.fork():
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return take_request(connection)
    os._exit(0)


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def take_request(connection):
    streams = socket.recv_fds(connection, 1, 3)[1]
    with connection.makefile() as lines:
        request = json.loads(lines.readline())
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    if pid := os.fork():
        try:
            supervise(pid, connection)
        finally:
            os._exit(0)
    return request


def supervise(pid, connection):
    """Tells the client the process's id and then its status. The process does not outlive the client."""

    def kill_with_the_client():
        with contextlib.suppress(ConnectionError):
            connection.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
            os.killpg(pid, signal.SIGKILL)  # its loaders' workers

    threading.Thread(target=kill_with_the_client).start()
    with contextlib.suppress(ConnectionError):
        connection.sendall(b"%d\n" % pid)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    connection.sendall(b"%d\n" % status)


def python_path():
    return [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]


def become(request):
    """Take on what a new interpreter would have started with."""
    installed = [each for each in sys.path[1:] if each not in python_path()]
    os.setsid()
    sys.executable = request["executable"]
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.path[1:] = dict.fromkeys(python_path() + installed)
    importlib.invalidate_caches()
    sys.modules["torch"].seed()
    sys.modules["numpy.random"].seed()


def run(arguments):
    if arguments[0] == "-u":
        sys.stdout.reconfigure(line_buffering=True)
        arguments = arguments[1:]
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], os.getcwd()
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        script = Path(arguments[0]).absolute()
        sys.argv, sys.path[0] = arguments, str(script.parent)
        module = sys.modules["__main__"] = types.ModuleType("__main__")  # `run_path` would free its objects early
        module.__file__ = str(script)
        exec(compile(script.read_bytes(), script, "exec"), vars(module))


def main(descriptor, owner, *modules):
    for name in modules:
        importlib.import_module(name)
    gc.freeze()  # or each process's collector would copy the pages that it shares with the server
    request = serve(socket.socket(fileno=int(descriptor)), int(owner))
    become(request)
    run(request["arguments"])


if __name__ == "__main__":
    main(*sys.argv[1:])
