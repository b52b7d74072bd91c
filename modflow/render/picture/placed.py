"""Writing a sheet as DOT source in which every position is given, so Graphviz only draws it.

Frames, titles and the key are all written as nodes of a fixed size, and each edge as a finished
spline. `dot.py` writes the other kind of DOT source, which Graphviz lays out itself.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from modflow.render.labels import CHANGE, family
from modflow.render.picture import sheet as sizes
from modflow.render.picture.arranging.cells import PADDING, STEM, Point
from modflow.render.picture.dot import ACCENT, GREY, font, tile_label
from modflow.render.picture.sheet import LINE, NAME, SMALL, TITLE, Sheet, text_width

_TIP, _CORNER = 5.0, 5.0  # The length of an arrowhead, and the radius of a round corner.
_CHANGED_TILES = {
    "added": ", penwidth=2.2",
    "removed": ', penwidth=1.6, style="rounded,filled,dashed"',
    "changed": ', penwidth=1.6, style="filled"',
}
_CHANGED_ARROWS = {
    "added": f'penwidth=2, color="{family({CHANGE: "added"}).color}"',
    "removed": f'penwidth=1.6, style=dotted, color="{family({CHANGE: "removed"}).color}"',
}


def to_placed_dot(sheet: Sheet) -> str:
    """Place a sheet's cells and edges, and return the source for Graphviz's `nop2` engine."""
    sheet.place()
    head = f"""digraph modflow {{
  graph [bgcolor=white, pad={sizes.MARGIN / 72:.3f}, outputorder=nodesfirst, notranslate=true,
    fontname="Helvetica", bb="0,0,{sheet.width:.1f},{sheet.height:.1f}"];
  node [fontname="Helvetica", shape=box, style="rounded,filled", fixedsize=true, margin=0];
  edge [fontname="Helvetica", fontsize={SMALL}, color="{GREY}", fontcolor="{GREY}",
    arrowsize=0.5];"""
    writer = _Writer(sheet)
    return "\n".join(
        [head, *writer.frames(), *writer.heading(), *writer.tiles(), *writer.edges(), "}\n"]
    )


class _Writer:
    """Yields the DOT statements for each part of a sheet. Later statements are drawn on top."""

    def __init__(self, sheet: Sheet) -> None:
        self._sheet, self._texts = sheet, 0

    def heading(self) -> Iterator[str]:
        heading, left = self._sheet.heading, -self._sheet.left
        top = -heading.height
        yield self._text(
            [f"<b>{font(line, TITLE, 'black')}</b>" for line in heading.title],
            left,
            top,
            self._sheet.width,
            height := LINE * TITLE * len(heading.title),
        )
        top += height + 4
        for row in heading.key:
            x = left
            for text, fill, border, width in row:
                look = (
                    f'color="{border}", fillcolor="{fill}"' if fill else "penwidth=0, style=solid"
                )
                yield self._node(font(text, SMALL, "black"), look, x, top, width, 13)
                x += width + 4
            top += 17
        if heading.notes:
            lines = [font(line, SMALL, GREY) for line in heading.notes]
            yield self._text(lines, left, top, self._sheet.width, LINE * SMALL * len(lines))

    def frames(self) -> Iterator[str]:
        for number, (cluster, cell) in enumerate(self._sheet.frames.values()):
            look = f'color="{ACCENT}", penwidth=1.4, fillcolor="#F1F3FB"'
            lines = [f"<b>{font(f'{cluster.name}  {cluster.type}', NAME, ACCENT)}</b>"]
            if not cluster.is_repeat:
                fill = "white" if len(cell.chain) % 2 else "#FAFAFA"
                look = f'color="#C5C9CF", penwidth=0.8, fillcolor="{fill}"'
                lines = [
                    font(cluster.name, NAME, "black")
                    + font(cluster.type and f"  {cluster.type}", SMALL, GREY)
                ]
            lines += [font(line, SMALL, GREY) for line in sizes.remark_lines(cluster)]
            place = self._box(cell.x, cell.y, cell.width, cell.height)
            yield f'frame{number} [label="", class=frame, {look}, {place}];'
            yield self._text(
                lines,
                cell.x + PADDING,
                cell.y + 4,
                cell.title_width,
                LINE * (NAME + SMALL * (len(lines) - 1)),
            )

    def tiles(self) -> Iterator[str]:
        for key, (tile, cell) in self._sheet.tiles.items():
            look = f'color="{tile.family.color}", fillcolor="{tile.fill}"'
            look += _CHANGED_TILES.get(tile.family.name, "")
            place = self._box(cell.x, cell.y, cell.width, cell.height)
            yield f"n{key} [label=<{tile_label(tile)}>, class=tile, {look}, {place}];"

    def edges(self) -> Iterator[str]:
        """Yield the arrows. Those that leave one tile with the same shape share one label."""
        labelled = set()
        for arrow, edge in zip(self._sheet.scene.arrows, self._sheet.edges, strict=True):
            *points, (x, y) = edge.points
            curve = _curve([*points[:-1], (x, min(points[-1][1], y - _TIP - 1)), (x, y - _TIP)])
            options = [f'pos="e,{self._at(x, y)} {" ".join(self._at(*point) for point in curve)}"']
            if arrow.label and (arrow.source, arrow.label) not in labelled:
                labelled.add((arrow.source, arrow.label))
                x, y = points[0]
                place = self._at(x + 3.5 + text_width(arrow.label, SMALL) / 2, y + STEM / 2 + 1)
                options.append(f'label="{arrow.label}", lp="{place}"')
            options += ["style=dashed"] * arrow.skip + [f'color="{ACCENT}"'] * bool(arrow.repeat)
            options += [_CHANGED_ARROWS[arrow.change]] if arrow.change else []
            yield f"n{arrow.source} -> n{arrow.target} [{', '.join(options)}];"

    def _text(self, lines: Sequence[str], x: float, y: float, width: float, height: float) -> str:
        """Return a borderless node with left-aligned lines of text."""
        label = "".join(f'{line}<br align="left"/>' for line in lines)
        cell = f'<td align="left" width="{width:.0f}">{label}</td>'
        table = f'<table border="0" cellpadding="0" cellspacing="0"><tr>{cell}</tr></table>'
        return self._node(table, "shape=none, style=solid", x, y, width, height)

    def _node(self, label: str, look: str, *box: float) -> str:
        """Return a node for a piece of text. `look` has its DOT attributes."""
        self._texts += 1
        return f"text{self._texts} [label=<{label}>, {look}, {self._box(*box)}];"

    def _box(self, x: float, y: float, width: float, height: float) -> str:
        """Return a rectangle's DOT attributes: its centre in points and its size in inches."""
        middle = self._at(x + width / 2, y + height / 2)
        return f'pos="{middle}", width={width / 72:.3f}, height={height / 72:.3f}'

    def _at(self, x: float, y: float) -> str:
        """Return a point of the drawing in Graphviz's coordinates, in which y grows upwards."""
        sheet = self._sheet
        return f"{x + sheet.left:.1f},{sheet.height - sheet.heading.height - y:.1f}"


def _curve(points: Sequence[Point]) -> list[Point]:
    """Return the control points of a cubic Bézier spline that follows an edge's route.

    Taken two at a time, `points` are vertical stretches. The spline runs straight along each, and
    in an S-curve to the start of the next.
    """
    curve = [points[0]]

    def straight(to: Point) -> None:
        curve.extend([curve[-1], to, to])

    for start, end in zip(points[1::2], points[2::2], strict=False):
        if abs(end[0] - start[0]) < 0.3:
            continue
        if abs(end[1] - start[1]) < 0.1:  # A horizontal step gets round corners.
            following = points[points.index(end) + 1]
            for before, corner, after in ((curve[-1], start, end), (start, end, following)):
                straight(_towards(corner, before))
                curve.extend([corner, corner, _towards(corner, after)])
        else:
            straight(start)
            middle = (start[1] + end[1]) / 2
            curve.extend([(start[0], middle), (end[0], middle), end])
    straight(points[-1])
    return curve


def _towards(corner: Point, other: Point) -> Point:
    """Return the point `_CORNER` away from a corner towards `other`, but at most halfway."""
    share = min(0.5, _CORNER / (math.dist(corner, other) or 1))
    return corner[0] + (other[0] - corner[0]) * share, corner[1] + (other[1] - corner[1]) * share
