"""The graph as a picture: drawn by Graphviz, or written as source for Graphviz or Mermaid.

`scene.py` decides what a picture contains, and `dot.py` and `mermaid.py` write that as source. For
SVG, PNG and PDF, `sheet.py` positions the scene, `placed.py` writes the positions out and
`graphviz.py` draws them. `fitting.py` closes modules until the result fits.
"""
