"""Many checks in one launch of several processes, since a launch takes long."""

import re
import sys
import traceback
from pathlib import Path

import torch.distributed as dist

from tests.kit import run, torchrun


def main(names):
    """In each process: run the checks that the command line names, and leave a file for each."""
    dist.init_process_group("gloo")
    for name in sys.argv[1:]:
        try:
            names[name]()
        except BaseException:
            Path(f"{name}.failed{dist.get_rank()}").write_text(traceback.format_exc())
            raise
        Path(f"{name}.passed{dist.get_rank()}").touch()


def checks_in(file):
    return re.findall(r"^def (check_\w+)", Path(file).read_text(), re.MULTILINE)


class Launch:
    def __init__(self, file, count, folder, names=None):
        self.folder, self.count = folder, count
        self.done = run([*torchrun(count), file, *(names or checks_in(file))], status=None, cwd=folder)

    def assert_passed(self, name):
        errors = "".join(path.read_text() for path in self.folder.glob(f"{name}.failed*"))
        passed = list(self.folder.glob(f"{name}.passed*"))
        assert len(passed) == self.count, (
            errors
            or f"not reached: {[each.name for each in self.folder.glob('*.failed*')] or self.done.stderr[-3000:]}"
        )
