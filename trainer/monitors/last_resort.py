"""Ending a stalled process that cannot end by itself."""

import multiprocessing
import multiprocessing.util
import os
import threading
import time
from typing import NoReturn

from trainer.core.signals import STALL_STATUS

_SECONDS_TO_BEGIN_EXIT = 120  # after that, the script has caught the `SystemExit` and gone on


def end_process() -> NoReturn:
    for child in multiprocessing.active_children():
        if child.daemon:  # as a loader's workers are; a frozen one would outlive us
            child.kill()
    os._exit(STALL_STATUS)


def limit_exit(seconds: float) -> None:
    """An exiting interpreter waits for its threads and workers, and one of those may be what hangs."""

    def watch() -> None:
        for _ in range(_SECONDS_TO_BEGIN_EXIT):
            if _is_exiting():
                time.sleep(seconds)
                end_process()
            time.sleep(1)

    threading.Thread(target=watch, name="trainer-exit", daemon=True).start()


def _is_exiting() -> bool:
    """`atexit` cannot tell: threads are joined before it runs."""
    return bool(vars(threading).get("_SHUTTING_DOWN") or multiprocessing.util.is_exiting())
