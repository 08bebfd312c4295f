"""Paddle and Paddle Serving."""
