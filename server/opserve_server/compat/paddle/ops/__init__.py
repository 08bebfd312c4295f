"""The ops that run a Python service in a worker."""
