"""The graph as a picture: drawn by Graphviz, or as source for Graphviz or Mermaid."""
