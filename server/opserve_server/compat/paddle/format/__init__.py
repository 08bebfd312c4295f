"""Reads and converts Paddle's model folders."""
