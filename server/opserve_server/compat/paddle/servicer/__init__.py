"""Answers Paddle Serving's clients, in the server process."""
