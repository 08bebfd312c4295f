"""A worker process on a Ray node."""
