"""The server process's view of a Ray cluster."""
