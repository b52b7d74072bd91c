"""Drawing a sheet as SVG, PNG or PDF, with the Graphviz library inside pygraphviz's wheel."""

from __future__ import annotations

import math
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from modflow.errors import import_extra
from modflow.render.picture.placed import to_placed_dot
from modflow.render.picture.sheet import Sheet

_MOST_PIXELS, _LONGEST_SIDE = 25e6, 30_000
_WARNING_PREFIXES = (b"Fontconfig warning", b"Warning: ")
_graphviz_lock = threading.Lock()  # Graphviz keeps global state.


def draw(sheet: Sheet, suffix: str) -> bytes:
    """Return the contents of a picture file. `suffix` is ".svg", ".png" or ".pdf".

    A PNG has two pixels for each point, or fewer if the image would be too large.
    """
    pygraphviz = import_extra("pygraphviz", "draw", f"Drawing a {suffix} picture")
    with _graphviz_lock, _without_native_warnings(), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # They concern routing and scaling.
        graph = pygraphviz.AGraph(string=to_placed_dot(sheet))
        if suffix == ".png":
            most = math.sqrt(_MOST_PIXELS / (sheet.width * sheet.height))
            graph.graph_attr["dpi"] = 72 * min(
                2, most, _LONGEST_SIDE / max(sheet.width, sheet.height)
            )
        return bytes(graph.draw(format=suffix[1:], prog="nop2"))


@contextmanager
def _without_native_warnings() -> Iterator[None]:
    """Filter out the harmless warnings that Graphviz and fontconfig write to stderr.

    They come from C code, so the file descriptor is redirected. Other output is passed on.
    """
    original = os.dup(2)
    with tempfile.TemporaryFile() as captured:
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            captured.seek(0)
            others = [line for line in captured if not line.startswith(_WARNING_PREFIXES)]
            sys.stderr.write(b"".join(others).decode(errors="replace"))
