"""Running a model on padded text without the work on the padding."""
