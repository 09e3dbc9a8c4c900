"""What a loss is a mean over, whoever wrote it, and the share that follows for each batch of an update."""
