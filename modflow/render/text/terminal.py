"""The entry points for text: a graph's title, its body in one of the styles, and its notes."""

from __future__ import annotations

import os
import shutil
import sys

import networkx as nx

from modflow.errors import ModflowError, check_choice
from modflow.options import STYLES, check_flag, is_count
from modflow.render.labels import notes, title
from modflow.render.layout import Layout
from modflow.render.text import table
from modflow.render.text.flow import flow_rows
from modflow.render.text.module_tree import module_lines, module_rows
from modflow.render.text.tree import tree_lines
from modflow.undo import without_collections
from modflow.views.view import View


def to_text(
    graph: nx.DiGraph[str],
    view: View | None,
    style: str = "flow",
    collapse: bool | None = None,
    width: int | None = None,
    color: bool = False,
    ascii_only: bool = False,
    skips: bool = True,
) -> str:
    """Check the options, and return the graph as text. `LayerGraph.to_text` explains them."""
    check_choice("style", style, STYLES)
    if collapse is not None:
        check_flag("collapse", collapse)
    check_flag("skips", skips)
    if width is not None and not is_count(width, 1):
        raise ModflowError(f"width must be a whole number from 1, or None, not {width!r}.")
    pen = table.Pen(width, color, ascii_only)
    return without_collections(lambda: "\n".join(_lines(graph, view, style, collapse, skips, pen)))


def _lines(
    graph: nx.DiGraph[str],
    view: View | None,
    style: str,
    collapse: bool | None,
    skips: bool,
    pen: table.Pen,
) -> list[str]:
    lines = [pen.paint(line, "bold") for line in pen.wrap(title(graph))]
    if style == "modules":
        view = View.required(view)
        lines += module_lines(list(module_rows(view.record, collapse, view.options)), pen)
    elif style == "tree":
        lines += tree_lines(Layout(graph, view, collapse, skips=skips), pen)
    else:
        lines += table.lines(flow_rows(Layout(graph, view, collapse, skips=skips)), pen)
    for note in notes(graph):
        first, *rest = pen.wrap(f"note: {note}", 2)
        lines += [pen.paint(line, "yellow") for line in (first, *(f"  {line}" for line in rest))]
    return lines


def for_stdout(
    graph: nx.DiGraph[str],
    view: View | None,
    style: str = "flow",
    collapse: bool | None = None,
    skips: bool = True,
) -> str:
    """Return the graph as text, with the width, colours and characters that stdout supports."""
    is_terminal = getattr(sys.stdout, "isatty", bool)()
    color = is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    width = shutil.get_terminal_size().columns if is_terminal or "COLUMNS" in os.environ else None
    text = to_text(graph, view, style, collapse, width, color, skips=skips)
    try:
        text.encode(getattr(sys.stdout, "encoding", None) or "utf-8")
    except UnicodeEncodeError:
        return to_text(graph, view, style, collapse, width, color, ascii_only=True, skips=skips)
    return text
