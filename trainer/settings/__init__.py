"""Reading, checking and merging settings: from files, the command line and an earlier launch."""
