"""Pictures, drawn by the Graphviz inside pygraphviz's wheel."""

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
_CHATTER = (b"Fontconfig warning", b"Warning: ")
_graphviz_lock = threading.Lock()  # Graphviz keeps global state


def draw(sheet: Sheet, suffix: str) -> bytes:
    pygraphviz = import_extra("pygraphviz", "draw", f"Drawing a {suffix} picture")
    with _graphviz_lock, _without_chatter(), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # remarks on routing and scaling
        graph = pygraphviz.AGraph(string=to_placed_dot(sheet))
        if suffix == ".png":
            most = math.sqrt(_MOST_PIXELS / (sheet.width * sheet.height))
            graph.graph_attr["dpi"] = 72 * min(
                2, most, _LONGEST_SIDE / max(sheet.width, sheet.height)
            )
        return bytes(graph.draw(format=suffix[1:], prog="nop2"))


@contextmanager
def _without_chatter() -> Iterator[None]:
    """Graphviz remarks on its routing, and the wheel's fontconfig on newer systems' files."""
    original = os.dup(2)
    with tempfile.TemporaryFile() as captured:
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            captured.seek(0)
            others = [line for line in captured if not line.startswith(_CHATTER)]
            sys.stderr.write(b"".join(others).decode(errors="replace"))
