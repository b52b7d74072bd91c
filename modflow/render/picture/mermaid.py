"""Writing a scene as a Mermaid flowchart, for sites such as GitHub to lay out and draw."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import count

from modflow.render.labels import FAMILIES
from modflow.render.picture.scene import Cluster, Scene, Tile
from modflow.wording import printable

# Mermaid refuses a larger chart, unless the site that shows it has raised these limits.
_MOST_EDGES, _MOST_CHARACTERS = 500, 50_000


def fits(scene: Scene) -> bool:
    """Return whether Mermaid would draw the scene with its default limits."""
    return len(scene.arrows) < _MOST_EDGES and len(to_mermaid(scene)) < _MOST_CHARACTERS


def to_mermaid(scene: Scene) -> str:
    """Return the flowchart's source. The notes and the colour key are nodes of the chart."""
    lines = [
        "flowchart TD",
        f"  %% {_escape(scene.title)}",
        *_statements(scene.content, 1, count()),
    ]
    lines += (f'  n{point}((" "))' for point in scene.junctions)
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


def _statements(content: list[Tile | Cluster], level: int, numbers: Iterator[int]) -> Iterator[str]:
    """Yield the lines for tiles and nested clusters. `numbers` gives each cluster its id."""
    indent = "  " * level
    for item in content:
        heading = _escape(f"{item.name}  {item.type}".strip())
        if isinstance(item, Tile):
            detail = "".join(f"<br/><i>{_escape(line)}</i>" for line in item.details)
            yield f'{indent}n{item.key}("{heading}{detail}"):::is_{item.family.name}'
            continue
        number = next(numbers)
        yield f'{indent}subgraph frame{number}["{heading}"]'
        if item.remarks:  # A subgraph's title has room for one line only, so these get a node.
            text = "<br/>".join(map(_escape, item.remarks))
            yield f'{indent}  remarks{number}["{text}"]:::is_op'
        yield from _statements(item.content, level + 1, numbers)
        yield f"{indent}end"


def _escape(text: str) -> str:
    """Return text with entities for all that Mermaid could read as HTML, Markdown or syntax."""
    return re.sub(r"[^\w .,×→…-]|__|\b_|_\b|^\d+\.", _entities, printable(text))


def _entities(match: re.Match[str]) -> str:
    return "".join(f"#{ord(character)};" for character in match[0])
