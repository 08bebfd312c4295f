"""Runs the script of a Python service, and reads its settings."""
