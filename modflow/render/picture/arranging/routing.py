"""Turning an edge into points, once every cell has its place in the picture.

A route is a series of vertical stretches, each given by its two ends. It starts with a stem below
the source, runs down through each of the edge's slots, and ends on top of the target. `placed.py`
draws the bends from each stretch to the next. An edge that loops back, or that continues in the
next column, has a stretch that runs upwards.
"""

from __future__ import annotations

from modflow.render.picture.arranging.cells import PADDING, STEM, Edge, Point
from modflow.render.picture.arranging.columns import Columns


def route(edge: Edge, columns: Columns) -> list[Point]:
    """Return the edge's points. Taken two at a time, they are the vertical stretches."""
    source, target = edge.source, edge.target
    x, y = source.x + source.width / 2 + edge.port, source.y + source.height
    points = [(x, y), (x, y + STEM)]
    next_top: float | None = None  # Where the next stretch starts, if that is above its own cell.

    def go_down(x: float, top: float, bottom: float) -> None:
        nonlocal next_top
        points.extend([(x, top if next_top is None else next_top), (x, bottom)])
        next_top = None

    def go_up(x: float, bottom: float, top: float) -> None:
        nonlocal next_top
        points[-1] = points[-1][0], bottom
        points.extend([(x, bottom), (x, top)])
        next_top = top

    for passage in edge.passages:
        frame, rows = passage.frame, passage.frame.rows
        if passage.start:  # Bend only below the tallest box in the row.
            row = rows[passage.start.row]
            points[-1] = points[-1][0], max(points[-1][1], row.top + row.height + STEM)
        elif edge.loop is frame:
            side = max(cell.x + cell.width for row in rows for cell in row.cells) + PADDING
            go_up(side, points[-1][1] + PADDING, rows[0].top - STEM)
        for cell in [*passage.slots, *filter(None, [passage.end])]:
            if frame is columns.root and cell.row in columns.starts[1:]:
                go_up(*columns.lane(edge, cell.row))
            if not cell.height:  # This is a slot.
                go_down(cell.x, cell.y, cell.y + rows[cell.row].height + STEM)
            elif next_top is None:  # Bend above the outermost frame that the edge enters.
                next_top = cell.y
    go_down(target.x + target.width / 2 + edge.landing, target.y, target.y)
    return points
