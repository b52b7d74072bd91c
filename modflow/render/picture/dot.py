"""Writing a scene as a `.dot` file without positions, for Graphviz to lay out.

The colours and the labels that are defined here also serve `placed.py`.
"""

from __future__ import annotations

import html
import textwrap
from collections.abc import Iterator
from itertools import count

from modflow.render.picture.scene import Cluster, Scene, Tile
from modflow.wording import printable

# Graphviz lays out each edge label as a node, and takes minutes for a thousand. With more arrows
# than this, skips get no label and Graphviz is told to try less hard.
_MOST_LABELS = 400
GREY = "#5F6670"
ACCENT = "#3B4A8C"
_DETAIL = "#444A52"
_HEAD = f"""\
  graph [fontname="Helvetica", fontsize=10, bgcolor=white, pad=0.2, nodesep=0.3, ranksep=0.1,
    labelloc=t];
  node [fontname="Helvetica", fontsize=10, shape=box, style="rounded,filled", height=0.25,
    width=0.4, margin="0.1,0.04"];
  edge [fontname="Helvetica", fontsize=8, color="{GREY}", fontcolor="{GREY}", arrowsize=0.55];"""


def to_dot(scene: Scene) -> str:
    """Return the DOT source of a scene, with its title, key and notes as the graph's label."""
    key = font(" ", 8, GREY).join(
        font(f"■ {text}" if fill else text, 8, _key_color(scene, fill, border))
        for text, fill, border in scene.key()
    )
    texts = _wrapped([*scene.line_key(), *scene.notes], 90)
    heading = [f"<b>{font(scene.title, 12, 'black')}</b>", *filter(None, [key]), *texts]
    lines = ["digraph modflow {", _HEAD, f"  label=<{'<br/>'.join(heading)}<br/> >;"]
    lines += _statements(scene.content, 1, count())
    is_crowded = len(scene.arrows) > _MOST_LABELS
    if is_crowded:
        lines.append("  graph [nslimit=2, mclimit=0.3, ranksep=0.25];")
    for arrow in scene.arrows:
        is_labelled = arrow.label and not (is_crowded and arrow.skip)
        options = [f'label=" {arrow.label}"'] if is_labelled else []
        if arrow.skip:
            options.append("style=dashed")
        if arrow.repeat:
            options.append(
                f'label=" next", constraint=false, color="{ACCENT}", fontcolor="{ACCENT}"'
            )
        lines.append(f"  n{arrow.source} -> n{arrow.target} [{', '.join(options)}];")
    return "\n".join([*lines, "}\n"])


def tile_label(tile: Tile) -> str:
    """Return a tile's HTML-like label: its name and type, and below them its details."""
    first = font(tile.name, 10, "black") + font(tile.type and f"  {tile.type}", 8, _DETAIL)
    return "<br/>".join([first, *(font(line, 8, _DETAIL) for line in tile.details)])


def _key_color(scene: Scene, fill: str, border: str) -> str:
    """Return the colour for an entry of the key, with grey in place of an invisible white."""
    return (fill if scene.scale else border).replace("#FFFFFF", "#C5C9CF") or GREY


def _statements(content: list[Tile | Cluster], level: int, numbers: Iterator[int]) -> Iterator[str]:
    """Yield the lines for tiles and nested clusters. `numbers` gives each cluster its id."""
    indent = "  " * level
    for item in content:
        if isinstance(item, Tile):
            colors = f'color="{item.family.color}", fillcolor="{item.fill}"'
            yield f"{indent}n{item.key} [label=<{tile_label(item)}>, {colors}];"
            continue
        if item.is_repeat:
            lines = [f"<b>{font(f'{item.name}  {item.type}', 10, ACCENT)}</b>"]
            lines += _wrapped(item.remarks, 60)
            look = f'color="{ACCENT}"; penwidth=1.6; fillcolor="#F1F3FB"'
        else:
            lines = [font(item.name, 9, "black") + font(item.type and f"  {item.type}", 8, GREY)]
            look = (
                f'color="#C5C9CF"; penwidth=0.8; fillcolor="{"#FAFAFA" if level % 2 else "white"}"'
            )
        label = "".join(f'{line}<br align="left"/>' for line in lines)
        yield f"{indent}subgraph cluster_{next(numbers)} {{"
        yield f'{indent}  label=<{label}>; labeljust=l; style="rounded,filled"; margin=7; {look};'
        yield from _statements(item.content, level + 1, numbers)
        yield f"{indent}}}"


def _wrapped(texts: list[str], width: int) -> list[str]:
    return [font(line, 8, GREY) for text in texts for line in textwrap.wrap(printable(text), width)]


def font(text: str, size: int, color: str) -> str:
    """Return text as an element of an HTML-like label, escaped so that it stays plain text."""
    if not text:
        return ""  # Graphviz rejects an empty element.
    # Graphviz expands escapes such as \N even in HTML labels, and its lexer stumbles on "]".
    escaped = html.escape(printable(text)).replace("\\", "\\\\").replace("]", "&#93;")
    return f'<font point-size="{size}" color="{color}">{escaped}</font>'
