"""From a dataset, loader or stream to the batches of one update, at a position that can be saved."""
