"""The graph as lines of text. `terminal.py` is the entry point, and chooses among the styles."""
