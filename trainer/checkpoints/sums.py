"""The checksums that `torch.save` writes. `torch.load` does not look at them, and would load altered weights."""

import zipfile
from typing import IO

from trainer.core import liveness


def check_sums(file: IO[bytes]) -> None:
    """Raises if an archive's content does not match them. Any other file passes."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if member.CRC:  # 0 if the writer has turned them off
                    with archive.open(member) as content:
                        while content.read(1 << 22):
                            liveness.beat()
    file.seek(0)
