"""What every layer builds on: state, files, generators, batches and weights."""
