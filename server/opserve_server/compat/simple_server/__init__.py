"""Reads PaddleNLP SimpleServer applications."""
