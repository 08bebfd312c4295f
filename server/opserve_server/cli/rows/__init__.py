"""Reads the files that `opserve predict` takes, a row at a time."""
