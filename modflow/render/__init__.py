"""Showing a graph as text (`text/`), as a picture (`picture/`) or as an HTML page (`page/`).

All three start from `layout.py`, which nests the nodes in their modules and finds repeated blocks.
`skips.py` names the skip connections that a reduced graph hides.
"""
