"""The commands. They wire the other packages together, and only they end the program."""
