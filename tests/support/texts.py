"""Texts for the real models."""

TEXTS = [
    "hello",
    "",
    "   ",
    "The Quick brown fox, jumps; over the lazy dog!",
    "今天天气很好，我们去公园。",  # noqa: RUF001
    "Crème brûlée 🙂👍🏽 naïve Ångström",
    "tabs\tand\nnew lines\r\nand a \0 byte",
    "a [MASK] and a [SEP] as text",
    "x" * 300,
    "Every request gets the right answer or an error that names the cause. " * 200,
]
PAIRS = [("How is the weather?", "It rains."), ("one " * 400, "two " * 30), ("one " * 200, "two " * 200)]
