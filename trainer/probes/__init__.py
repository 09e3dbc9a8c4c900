"""What the trainer does inside `trainer check`, `trainer replay` and a dry run."""
