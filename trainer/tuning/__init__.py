"""Finding a batch size and a learning rate by trying."""
