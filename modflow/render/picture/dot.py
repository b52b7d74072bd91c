"""A scene in Graphviz's language."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Iterator
from itertools import count

from modflow.render.picture.scene import Cluster, Scene, Tile
from modflow.wording import printable

_MOST_LABELS = 400  # Graphviz places each as a node, and takes minutes over a thousand
_GREY = "#5F6670"
_ACCENT = "#3B4A8C"
_HEAD = f"""\
  graph [fontname="Helvetica", fontsize=10, bgcolor=white, pad=0.2, nodesep=0.3, ranksep=0.1,
    labelloc=t];
  node [fontname="Helvetica", fontsize=10, shape=box, style="rounded,filled", height=0.25,
    width=0.4, margin="0.1,0.04"];
  edge [fontname="Helvetica", fontsize=8, color="{_GREY}", fontcolor="{_GREY}", arrowsize=0.55];"""


def to_dot(scene: Scene) -> str:
    heading = [f"<b>{_font(scene.title, 12, 'black')}</b>", *_wrapped(scene.notes, 90)]
    lines = ["digraph modflow {", _HEAD, f"  label=<{'<br/>'.join(heading)}<br/> >;"]
    lines += _content(scene.content, 1, count())
    lines += (f'  n{point} [shape=point, width=0.07, color="{_GREY}"];' for point in scene.points)
    is_crowded = len(scene.arrows) > _MOST_LABELS
    if is_crowded:
        lines.append("  graph [nslimit=2, mclimit=0.3, ranksep=0.25];")
    for arrow in scene.arrows:
        is_labelled = arrow.label and not (is_crowded and arrow.skip)
        options = [f'label=" {arrow.label}"'] if is_labelled else []
        if arrow.target in scene.points:
            options.append("arrowhead=none")
        if arrow.skip:
            options.append("style=dashed")
        if arrow.to_next_block:
            options.append(f'constraint=false, color="{_ACCENT}", fontcolor="{_ACCENT}"')
        lines.append(f"  n{arrow.source} -> n{arrow.target} [{', '.join(options)}];")
    return "\n".join([*lines, "}\n"])


def _content(content: list[Tile | Cluster], level: int, numbers: Iterator[int]) -> Iterator[str]:
    indent = "  " * level
    for item in content:
        if isinstance(item, Tile):
            label = _font(item.name, 10, "black") + _font(item.type and f"  {item.type}", 8, _GREY)
            if item.detail:
                label += f"<br/><i>{_font(item.detail, 8, _GREY)}</i>"
            colors = f'color="{item.family.color}", fillcolor="{item.family.tint}"'
            yield f"{indent}n{item.key} [label=<{label}>, {colors}];"
            continue
        if item.is_repeat:
            lines = [f"<b>{_font(f'{item.name}  {item.type}', 10, _ACCENT)}</b>"]
            lines += _wrapped(item.remarks, 60)
            look = f'color="{_ACCENT}"; penwidth=1.6; fillcolor="#F1F3FB"'
        else:
            lines = [_font(item.name, 9, "black") + _font(item.type and f"  {item.type}", 8, _GREY)]
            look = (
                f'color="#C5C9CF"; penwidth=0.8; fillcolor="{"#FAFAFA" if level % 2 else "white"}"'
            )
        label = "".join(f'{line}<br align="left"/>' for line in lines)
        yield f"{indent}subgraph cluster_{next(numbers)} {{"
        yield f'{indent}  label=<{label}>; labeljust=l; style="rounded,filled"; margin=7; {look};'
        yield from _content(item.content, level + 1, numbers)
        yield f"{indent}}}"


def _wrapped(texts: list[str], width: int) -> list[str]:
    return [
        _font(line, 8, _GREY) for text in texts for line in textwrap.wrap(printable(text), width)
    ]


def _font(text: str, size: int, color: str) -> str:
    if not text:
        return ""  # Graphviz rejects an empty element
    # Graphviz expands \N and its kin even in HTML labels, and its lexer stumbles on brackets.
    escaped = html.escape(printable(text)).replace("\\", "\\\\").replace("]", "&#93;")
    return f'<font point-size="{size}" color="{color}">{escaped}</font>'
