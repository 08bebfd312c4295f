"""Reads and writes the files of `opserve predict`, a row at a time."""
