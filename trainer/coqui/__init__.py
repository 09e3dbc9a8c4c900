"""The conventions of Coqui's trainer: how it calls a model, and the files that it writes."""
