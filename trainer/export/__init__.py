"""A trained model as a folder that others can open, on a disk or on the Hub."""
