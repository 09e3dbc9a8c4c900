"""The files of a run: their format, writing them, and which of them stay."""
