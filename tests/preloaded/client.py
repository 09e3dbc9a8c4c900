"""Asks the server for a process, passes signals on to it, and ends as it does."""

import contextlib
import json
import os
import signal
import socket
import sys

PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)


def next_server(folder):
    with open(f"{folder}/servers") as file:
        addresses = file.read().splitlines()
    with open(f"{folder}/launches", "ab", buffering=0) as launches:  # appending counts safely beside other clients
        launches.write(b".")
        return addresses[launches.tell() % len(addresses)]


def main(folder, *arguments):
    words = arguments[1:] if arguments[:1] == ("-u",) else arguments
    if not words or (words[0].startswith("-") and words[0] != "-m"):  # such as the helpers of multiprocessing
        os.execv(sys.executable, [sys.executable, *arguments])

    connection = socket.socket(socket.AF_UNIX)
    connection.connect(next_server(folder))
    socket.send_fds(connection, [b"."], [0, 1, 2])
    request = {
        "executable": f"{folder}/python",
        "arguments": arguments,
        "environment": dict(os.environ),
        "folder": os.getcwd(),
    }
    connection.sendall(json.dumps(request).encode() + b"\n")
    answers = connection.makefile()
    pid = int(answers.readline())

    def pass_on(number, frame):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    for number in PASSED_ON:
        signal.signal(number, pass_on)
    status = int(answers.readline())
    if status < 0:
        for number in PASSED_ON:
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
