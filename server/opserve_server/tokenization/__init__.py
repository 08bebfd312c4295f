"""Loads tokenizers as a model's own library would."""
