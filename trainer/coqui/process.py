"""What Coqui's models need of the process."""

import contextlib
import importlib

_OPEN_FILES = 4096


def raise_limit_of_open_files() -> None:
    """A loader with many workers holds a descriptor for each tensor on its way."""
    with contextlib.suppress(ImportError, ValueError, OSError):  # Windows has no such limit
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def import_rich() -> None:
    """Call before seeding. librosa imports `rich.style` as it loads its first clip, and that draws a number.

    In a continued run, the generator would be shifted at another step.
    """
    with contextlib.suppress(ImportError):
        importlib.import_module("rich.style")
