"""The command line: a thin layer on the store's calls."""
