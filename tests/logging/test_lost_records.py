import math

import pytest

from trainer.logging.files import CSV_FILE, JSONL_FILE, MetricFiles, read_csv, read_rows

DAMAGE = {
    "removed": lambda path, lines: path.unlink(),
    "emptied": lambda path, lines: path.write_bytes(b""),
    "cut": lambda path, lines: path.write_bytes(b"".join(lines[:2]) + lines[2][:9]),
    "zeroed": lambda path, lines: path.write_bytes(lines[0] + bytes(len(lines[1])) + b"".join(lines[2:])),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("checkpoint_after", [3, 5])
def test_the_table_gives_back_the_records_that_were_lost(tmp_path, damage, checkpoint_after):
    records = [{"a": 0.1}, {"a": math.inf, "note": '=a,"b"\n'}, {"b": -3}, {"a": 1e-30}, {"b": 2}, {"a": 0.5}]
    for name in ("unbroken", "broken"):
        (folder := tmp_path / name).mkdir()
        files, states = MetricFiles(folder), []
        for step, values in enumerate(records):
            files.add(values, step, 0)
            states.append(files.state_dict())
    DAMAGE[damage](folder / JSONL_FILE, (folder / JSONL_FILE).read_bytes().splitlines(keepends=True))

    files = MetricFiles(folder)
    files.load_state_dict(states[checkpoint_after - 1])
    for step in range(checkpoint_after, len(records)):
        files.add(records[step], step, 0)
    assert read_csv(folder / CSV_FILE) == read_csv(tmp_path / "unbroken" / CSV_FILE)
    assert read_rows(folder / JSONL_FILE) == read_rows(tmp_path / "unbroken" / JSONL_FILE)
