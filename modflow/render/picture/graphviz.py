"""Pictures, drawn by the Graphviz inside pygraphviz's wheel."""

from __future__ import annotations

import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from modflow.errors import import_extra
from modflow.render.picture.dot import to_dot
from modflow.render.picture.scene import Scene

MOST_TILES = 120
_CHATTER = (b"Fontconfig warning", b"Warning: ")
_graphviz_lock = threading.Lock()  # Graphviz keeps global state


def draw(scene: Scene, suffix: str) -> bytes:
    pygraphviz = import_extra("pygraphviz", "draw", f"Drawing a {suffix} picture")
    scene.bundle()
    with _graphviz_lock, _without_chatter(), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # remarks on routing and scaling
        graph = pygraphviz.AGraph(string=to_dot(scene))
        if suffix == ".png":
            graph.graph_attr["dpi"] = 144 if scene.size < 40 else 96
        return bytes(graph.draw(format=suffix[1:], prog="dot"))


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
