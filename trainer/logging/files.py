"""`metrics.jsonl` and `training_logs.csv`: the same records, one per step."""

import csv
import io
import json
import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.core import storage
from trainer.core.events import read_records
from trainer.core.table import Stateful

log = logging.getLogger("trainer")

JSONL_FILE = "metrics.jsonl"
CSV_FILE = "training_logs.csv"
_ROWS_BEFORE = "__rows_before__"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
_INFINITIES = (math.inf, -math.inf)

Row = dict[str, Any]


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def _csv_line(values: list[Any]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(map(_cell, values))
    return line.getvalue().encode(errors="backslashreplace")


def _json_line(row: Row) -> bytes:
    strict = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
    return json.dumps(strict, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _replace(path: Path, content: bytes) -> None:
    beside = path.with_name(f".{path.name}.00000000.partial")
    beside.write_bytes(content)
    os.replace(beside, path)


def read_rows(path: storage.Location) -> list[Row]:
    """The records of a `metrics.jsonl`. Null stands for NaN."""
    return [{name: math.nan if value is None else value for name, value in row.items()} for row in read_records(path)]


def read_csv(path: storage.Location) -> dict[str, list[Any]]:
    """A list per column, with None where a step has no such value."""

    def value(text: str) -> Any:
        for kind in (int, float):
            try:
                return kind(text)
            except ValueError:
                continue
        return text.removeprefix("'") or None

    header, *rows = list(csv.reader(io.StringIO(storage.read_bytes(path).decode("utf-8-sig"), newline=""))) or [[]]
    return {
        name.removeprefix("'"): [value(row[place]) if place < len(row) else None for row in rows]
        for place, name in enumerate(header)
    }


def _rows_of_table(path: Path) -> list[Row]:
    try:
        table = read_csv(path)
    except (OSError, ValueError, csv.Error):  # it is gone, or has been edited
        return []
    cells = (zip(table, values, strict=True) for values in zip(*table.values(), strict=True))
    rows = ({name: value for name, value in row if value is not None} for row in cells)
    return [row for row in rows if isinstance(row.get("step"), int)]


def _rows_of_both(jsonl_path: Path, csv_path: Path) -> list[Row]:
    """The table stands in for the records that `metrics.jsonl` has lost, and for infinities, which JSON lacks."""
    rows, table = read_rows(jsonl_path), _rows_of_table(csv_path)
    joined = table if len(table) > len(rows) else rows
    for place, (row, in_table) in enumerate(zip(rows, table, strict=False)):
        if row["step"] == in_table["step"]:
            nulls = (name for name, value in row.items() if value != value)
            joined[place] = row | {name: in_table[name] for name in nulls if in_table.get(name) in _INFINITIES}
    return joined


class MetricFiles(Stateful):
    """Writes both files. The last row stays open: more values for its step rewrite it in place."""

    def __init__(self, folder: Path | None, csv_name: str = CSV_FILE) -> None:
        self._paths = None if folder is None else (folder / JSONL_FILE, folder / csv_name)
        self.last: Row = {}
        self._unwritten: list[Row] = []
        self._columns: list[str] = []
        self._starts: list[int] | None = None  # of the open row in each file; None until the files have been read
        self._failing = False
        self._first_stale_step = math.inf
        # The rows before the last. None after an older checkpoint, which only has its step.
        self._closed: int | None = 0

    def add(self, values: Mapping[str, Any], step: int, epoch: int) -> None:
        if self.last.get("step") != step:
            if self.last:
                self._unwritten.append(self.last)
                self._closed = None if self._closed is None else self._closed + 1
            self.last = {"step": step, "epoch": epoch}
        self.last = {**self.last, **values, "step": step}
        self._write()

    def state_dict(self) -> Row:
        return self.last if self._closed is None else {**self.last, _ROWS_BEFORE: self._closed}

    def load_state_dict(self, last: Row) -> None:
        """Go back to when this was the last row. The files follow at the next record."""
        self.last, self._unwritten, self._starts = dict(last), [], None
        self._closed = self.last.pop(_ROWS_BEFORE, None)
        self._first_stale_step = last.get("step", 0)

    def _write(self) -> None:
        if self._paths is None:
            return
        rows = [*self._unwritten, self.last]
        try:
            if self._starts is None:
                self._rewrite(self._paths, rows)
            elif any(row.keys() - self._columns for row in rows):
                self._starts[1] = self._widen(self._paths[1], self._starts[1], rows)
            for place, line in enumerate((_json_line, self._csv_row)):
                assert self._starts is not None
                closed = b"".join(map(line, rows[:-1]))
                with open(self._paths[place], "r+b") as file:
                    file.seek(self._starts[place])
                    file.write(closed + line(rows[-1]))
                    file.truncate()
                self._starts[place] += len(closed)
        except OSError as error:
            if not self._failing:
                log.warning("The metric files cannot be written (%s). Their records are kept for another try.", error)
            self._failing, self._starts = True, None
        else:
            self._failing, self._unwritten = False, []

    def _csv_row(self, row: Row) -> bytes:
        return _csv_line([row.get(name, "") for name in self._columns])

    def _widen(self, path: Path, end: int, coming: list[Row]) -> int:
        """Add empty columns for the new names to the table's first `end` bytes, unparsed. Returns their new size."""
        with open(path, "rb") as file:
            rows = file.read(end).removeprefix(_csv_line(self._columns))
        before = len(self._columns)
        self._columns = list(dict.fromkeys([*self._columns, *(name for row in coming for name in row)]))
        parts = rows.split(b'"')  # every other one is quoted text
        parts[::2] = [part.replace(b"\r\n", b"," * (len(self._columns) - before) + b"\r\n") for part in parts[::2]]
        content = _csv_line(self._columns) + b'"'.join(parts)
        _replace(path, content)
        return len(content)

    def _rewrite(self, paths: tuple[Path, Path], coming: list[Row]) -> None:
        """Write both files anew, with the rows before those to come, and a column for every name."""
        rows = _rows_of_both(*paths)
        if self._closed is None:
            kept = [row for row in rows if row["step"] < min(coming[0]["step"], self._first_stale_step)]
        else:  # not by step: a user may log under any
            kept = rows[: self._closed - len(coming) + 1]
        self._closed = len(kept) + len(coming) - 1
        self._columns = list(dict.fromkeys(name for row in kept + coming for name in row))
        contents = [b"".join(map(_json_line, kept)), _csv_line(self._columns) + b"".join(map(self._csv_row, kept))]
        for path, content in zip(paths, contents, strict=True):
            _replace(path, content)
        self._starts = [len(content) for content in contents]
        self._first_stale_step = math.inf
