"""The `trainer` command starts here, outside the package, so that it runs even if another package hides ours."""

import importlib.util
import sys
from pathlib import Path


def main() -> int:
    found = importlib.util.find_spec("trainer")
    folder = Path(found.origin).parent if found and found.origin else None
    if folder is not None and not (folder / "installation.py").exists():
        print(
            f"trainer: `import trainer` finds {folder}, which is not steady-trainer, so your scripts run on that one. "
            "An editable install comes after Coqui's trainer on the path. Run `pip uninstall -y coqui-tts-trainer`.",
            file=sys.stderr,
        )
        return 1
    from trainer import cli

    return cli.main()
