"""What a notebook shows for a graph."""

from __future__ import annotations

import networkx as nx

from modflow.errors import ModflowError
from modflow.render.layout import Layout
from modflow.render.picture import graphviz
from modflow.render.picture.scene import Scene
from modflow.render.text.terminal import to_text
from modflow.views.view import View

_MOST_TILES = 500  # beyond this, Graphviz keeps the cell waiting for a picture nobody can read


def bundle(graph: nx.DiGraph[str], view: View | None) -> dict[str, str]:
    """The picture has its own background and no style sheet, so it suits any theme."""
    shown = {"text/plain": to_text(graph, view)}
    scene = Scene(Layout(graph, view, None), graphviz.MOST_TILES)
    if scene.size <= _MOST_TILES:
        try:
            svg = graphviz.draw(scene, ".svg").decode()
        except ModflowError:
            return shown  # the extra is not installed
        shown["image/svg+xml"] = svg[svg.index("<svg") :]
    return shown
