"""What a notebook shows for a graph."""

from __future__ import annotations

from contextlib import suppress

import networkx as nx

from modflow.errors import ModflowError
from modflow.render.picture import fitting, graphviz
from modflow.render.text.terminal import to_text
from modflow.views.view import View

_MOST_TILES = 500  # beyond this, nobody can read the picture


def bundle(graph: nx.DiGraph[str], view: View | None) -> dict[str, str]:
    """The picture has its own background and no style sheet, so it suits any theme."""
    shown = {"text/plain": to_text(graph, view)}
    with suppress(ModflowError):  # it is too large, or the extra is not installed
        sheet = fitting.for_page(graph, view, None, None)
        if len(sheet.tiles) <= _MOST_TILES:
            svg = graphviz.draw(sheet, ".svg").decode()
            shown["image/svg+xml"] = svg[svg.index("<svg") :]
    return shown
