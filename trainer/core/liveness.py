"""A sign of life from long work, such as an evaluation or a save. The watchdog looks whether it has changed."""

from typing import IO, Any

count = 0


def beat(*_: object) -> None:
    global count
    count += 1


class BeatingFile:
    """A file that beats with each write."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, data: Any) -> int:
        beat()
        return self._file.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)
