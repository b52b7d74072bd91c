"""The output that a Jupyter notebook shows for a graph."""

from __future__ import annotations

from contextlib import suppress

import networkx as nx

from modflow.errors import ModflowError
from modflow.render.picture import fitting, graphviz
from modflow.render.text.terminal import to_text
from modflow.views.view import View

_MOST_TILES = 500  # Nobody can read a picture with more tiles than this.


def bundle(graph: nx.DiGraph[str], view: View | None) -> dict[str, str]:
    """Return the graph by MIME type: as text, and as an SVG if one can be drawn.

    The SVG has its own background and no style sheet, so it suits any theme of the notebook.
    """
    shown = {"text/plain": to_text(graph, view)}
    with suppress(ModflowError):  # The picture is too large, or pygraphviz is not installed.
        sheet = fitting.for_page(graph, view, None, None)
        if len(sheet.tiles) <= _MOST_TILES:
            svg = graphviz.draw(sheet, ".svg").decode()
            shown["image/svg+xml"] = svg[svg.index("<svg") :]
    return shown
