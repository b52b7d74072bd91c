"""A scene as a Mermaid flowchart."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import count

from modflow.render.labels import FAMILIES
from modflow.render.picture.scene import Cluster, Scene, Tile
from modflow.wording import printable

_MOST_EDGES, _MOST_CHARACTERS = 500, 50_000  # Mermaid refuses more, unless its host raises them


def fits(scene: Scene) -> bool:
    return len(scene.arrows) < _MOST_EDGES and len(to_mermaid(scene)) < _MOST_CHARACTERS


def to_mermaid(scene: Scene) -> str:
    lines = ["flowchart TD", f"  %% {_escape(scene.title)}", *_content(scene.content, 1, count())]
    lines += (f'  n{point}((" "))' for point in scene.points)
    for arrow in scene.arrows:
        line = "-.->" if arrow.skip else "==>" if arrow.repeat else "-->"
        text = "next" if arrow.repeat else arrow.label
        label = f'|"{_escape(text)}"|' if text else ""
        lines.append(f"  n{arrow.source} {line}{label} n{arrow.target}")
    if texts := [*(text for text in scene.line_key() if "blue" not in text), *scene.notes]:
        lines.append(f'  notes["{"<br/>".join(map(_escape, texts))}"]')
    lines.append('  subgraph key["key"]')
    for at, (text, fill, border) in enumerate(scene.key()):
        lines.append(f'    key{at}("{_escape(text)}")')
        lines += [f"    style key{at} fill:{fill},stroke:{border},color:#000"] if fill else []
    lines.append("  end")
    lines += (f"  style n{tile.key} fill:{tile.fill}" for tile in scene.tiles if scene.scale)
    lines += (
        f"  classDef is_{each.name} fill:{each.tint},stroke:{each.color},color:#000"
        for each in FAMILIES
    )
    return "\n".join([*lines, ""])


def _content(content: list[Tile | Cluster], level: int, numbers: Iterator[int]) -> Iterator[str]:
    indent = "  " * level
    for item in content:
        heading = _escape(f"{item.name}  {item.type}".strip())
        if isinstance(item, Tile):
            detail = "".join(f"<br/><i>{_escape(line)}</i>" for line in item.details)
            yield f'{indent}n{item.key}("{heading}{detail}"):::is_{item.family.name}'
            continue
        number = next(numbers)
        yield f'{indent}subgraph frame{number}["{heading}"]'
        if item.remarks:  # a title has room for one line only
            text = "<br/>".join(map(_escape, item.remarks))
            yield f'{indent}  remarks{number}["{text}"]:::is_op'
        yield from _content(item.content, level + 1, numbers)
        yield f"{indent}end"


def _escape(text: str) -> str:
    """All but plain characters become entities: labels may hold HTML, Markdown and directives."""
    return re.sub(r"[^\w .,×→…-]|__|\b_|_\b|^\d+\.", _entities, printable(text))


def _entities(match: re.Match[str]) -> str:
    return "".join(f"#{ord(character)};" for character in match[0])
