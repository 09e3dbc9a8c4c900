"""Noticing that Coqui's trainer has been installed into the same folder."""

import functools
import logging
from pathlib import Path

log = logging.getLogger("trainer")


@functools.cache
def check_installation() -> None:
    site = Path(__file__).parents[1]
    if any(site.glob("coqui_tts_trainer-*.dist-info")) and any(site.glob("steady_trainer-*.dist-info")):
        log.warning(
            "steady-trainer and coqui-tts-trainer are both installed, and both own the `trainer` package. Upgrading or "
            "removing either one breaks the other. Run `pip uninstall -y coqui-tts-trainer steady-trainer`, then "
            "install steady-trainer again."
        )
