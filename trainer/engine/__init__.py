"""Running steps: an update on a window of batches, and an evaluation."""
