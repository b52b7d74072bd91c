"""Save a graph in the format that the path's suffix names (`LayerGraph.save`).

The content is rendered in memory and written atomically, so a failure never leaves half a file.
"""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import networkx as nx

from modflow.analysis.diff import Changes
from modflow.errors import ModflowError, suggestion
from modflow.formats import csv_format, graphml, json_format
from modflow.options import check_flag
from modflow.render.colors import ColorBy, Measure
from modflow.render.layout import Layout
from modflow.render.merged import merged_graph, with_unchanged_closed
from modflow.render.page.document import to_html
from modflow.render.picture import fitting, graphviz, mermaid
from modflow.render.picture.dot import to_dot
from modflow.render.picture.scene import Scene
from modflow.render.text.terminal import to_text
from modflow.undo import without_collections
from modflow.views.view import View

PICTURES = (".svg", ".png", ".pdf")
COLORED = (".dot", ".mmd", ".html", *PICTURES)
SUFFIXES = (".json", ".graphml", ".csv", ".txt", *COLORED)
DIFF_SUFFIXES = (".html", *PICTURES)


def save(
    graph: nx.DiGraph[str],
    view: View | None,
    path: str | os.PathLike[str],
    collapse: bool | None,
    style: str = "flow",
    color_by: ColorBy = None,
    skips: bool = True,
) -> None:
    """Render the graph and write it to `path`. `LayerGraph.save` explains the options.

    Args:
        view: The trace behind the graph, or None if it has none. JSON needs a trace.
        style: The text style of a `.txt` file.
    """
    suffix = check_destination(path)
    if collapse is not None:
        check_flag("collapse", collapse)
    check_flag("skips", skips)
    if color_by is not None and suffix not in COLORED:
        raise ModflowError(f"color_by applies to {', '.join(COLORED)}, and not to {suffix}.")
    measure = Measure.parse(color_by, graph, view)
    if suffix in PICTURES:
        sheet = without_collections(lambda: fitting.for_page(graph, view, collapse, measure, skips))
        content = graphviz.draw(sheet, suffix)
    else:
        content = {
            ".json": lambda: json_format.dumps(View.required(view), graph),
            ".graphml": lambda: graphml.dumps(graph),
            ".csv": lambda: csv_format.dumps(graph),
            ".txt": lambda: to_text(graph, view, style, collapse, skips=skips) + "\n",
            ".dot": lambda: to_dot(Scene(Layout(graph, view, collapse, skips=skips), measure)),
            ".mmd": lambda: mermaid.to_mermaid(
                fitting.for_mermaid(graph, view, collapse, measure, skips)
            ),
            ".html": lambda: to_html(graph, view, collapse, measure, skips),
        }[suffix]().encode()
    _write_atomically(Path(path).expanduser(), content)


def save_diff(changes: Changes, path: str | os.PathLike[str]) -> None:
    """Draw the difference between two models as a picture or a page (`Diff.save`)."""
    is_page = check_destination(path, DIFF_SUFFIXES) == ".html"
    graph = merged_graph(changes)
    save(graph if is_page else with_unchanged_closed(graph), None, path, collapse=True)


def check_destination(path: str | os.PathLike[str], suffixes: Sequence[str] = SUFFIXES) -> str:
    """Return the path's suffix in lower case. Raise if it is no format or the folder is missing."""
    if not isinstance(path, str | os.PathLike):
        raise ModflowError(f"save takes a path such as 'net.graphml', not {path!r}.")
    target = Path(path).expanduser()
    suffix = target.suffix.lower()
    if suffix not in suffixes:
        raise ModflowError(
            f"The suffix of {os.fspath(path)!r} names no format. "
            f"Use one of {', '.join(suffixes)}.{suggestion(suffix, suffixes)}"
        )
    if not os.path.isdir(target.parent):
        raise ModflowError(
            f"Cannot write {target}: there is no folder {target.parent}. Make it first."
        )
    return suffix


def _write_atomically(path: Path, content: bytes) -> None:
    """Write a temporary file beside `path` and rename it, keeping an old file's permissions."""
    target = Path(os.path.realpath(path))  # Replace a symlink's target, not the symlink.
    temporary = target.with_name(f".modflow-{secrets.token_hex(6)}")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:
        raise ModflowError(
            f"Cannot write {path}: {error.strerror or error}. Choose a writable location."
        ) from error
    finally:
        with suppress(OSError):
            temporary.unlink()
