"""Tools for people who write ops. See `opserve.testing`."""
