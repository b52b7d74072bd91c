"""The graph as lines of text."""
