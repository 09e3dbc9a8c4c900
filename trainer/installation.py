"""Noticing that one of Coqui's trainers has been installed into the same folder. Installers do not.

Whichever came last owns the files that both have; installed at once, they may end up mixed. This file has no namesake
there and imports nothing of ours, so it works in every case.
"""

import base64
import csv
import functools
import hashlib
import logging
from pathlib import Path

log = logging.getLogger("trainer")

_SITE = Path(__file__).parents[1]
_RIVALS = ("coqui-tts-trainer", "trainer")


def _records(site: Path, distribution: str) -> list[Path]:
    return list(site.glob(f"{distribution.replace('-', '_')}-[0-9]*.dist-info/RECORD"))


def _rivals(site: Path) -> list[str]:
    """A rival in another folder, as when ours is on PYTHONPATH, shares no file and does no harm."""
    return [name for name in _RIVALS if _records(site, name)] if _records(site, "steady-trainer") else []


def _is_intact(site: Path) -> bool:
    """Whether our modules are as the installer recorded them."""
    for name, recorded, _ in csv.reader(_records(site, "steady-trainer")[0].read_text("utf-8").splitlines()):
        if name.startswith("trainer/") and name.endswith(".py") and recorded:
            algorithm, _, digest = recorded.partition("=")
            content = (site / name).read_bytes() if (site / name).is_file() else b""
            if base64.urlsafe_b64encode(hashlib.new(algorithm, content).digest()).decode().rstrip("=") != digest:
                return False
    return True


def _message(rivals: list[str], consequence: str) -> str:
    return (
        f"steady-trainer and {' and '.join(rivals)} are both installed, and both own the `trainer` package. "
        f"{consequence} Run `pip uninstall -y steady-trainer {' '.join(rivals)}`, then install only the one that you "
        "want. Installing or upgrading coqui-tts brings coqui-tts-trainer back."
    )


def refuse_if_overwritten(site: Path = _SITE) -> None:
    """Or a run would go to Coqui's trainer, or to a mixture of the two, without anyone noticing."""
    if (rivals := _rivals(site)) and not _is_intact(site):
        raise ImportError(_message(rivals, "Files of steady-trainer have been overwritten."))


@functools.cache
def check_installation(site: Path = _SITE) -> None:
    refuse_if_overwritten(site)
    if rivals := _rivals(site):
        log.warning("%s", _message(rivals, "steady-trainer is in use, but upgrading or removing either one breaks it."))
