"""Putting a frame's children into rows, and placing the cells of one row from left to right.

Each cell wants to stand right below the cells that feed it. Neighbours that would then overlap are
joined into a run, which moves as one piece to the weighted mean of the places that its cells want.
If two tiles of width 40 and equal weight both want to be centred at 0, they end up centred at -26
and 26, with `GAP` between them.
"""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean

from modflow.render.picture.arranging.cells import GAP, SLOT_GAP, Cell, Row

_WIDEST_ROW = 680.0  # Boxes that do not fit side by side in this width continue in another row.


def assign_rows(frame: Cell) -> list[Row]:
    """Return a frame's rows, and set each child's `row`.

    A child goes below all children that feed it. A child that nothing feeds, such as a parameter,
    goes just above its first reader.
    """
    inner = [(p.start, p.end) for p in frame.passages if p.start and p.end]
    fed = {passage.end for passage in frame.passages}
    latest: dict[Cell, int] = {}
    for start, end in sorted(inner, key=lambda pair: pair[1].order):
        end.row = max(end.row, start.row + 1)
    for start, end in inner:
        latest[start] = min(latest.get(start, end.row), end.row - 1)
    for cell in latest.keys() - fed:
        cell.row = latest[cell]
    rows: list[Row] = []
    level, width = -1, 0.0
    for child in sorted(frame.children, key=lambda child: child.row):
        width += child.width + GAP
        if child.row != level or width > _WIDEST_ROW:
            level, width = child.row, child.width
            rows.append(Row())
        child.row = len(rows) - 1
        rows[-1].cells.append(child)
    return rows


@dataclass
class _Run:
    """Neighbouring cells that move as one, each with its distance from the run's `left`."""

    members: list[tuple[Cell, float]]
    left: float
    width: float
    weight: float


def spread(cells: list[Cell]) -> None:
    """Sort a row from left to right, with the slots of skips last, and set each cell's x."""
    wanted = {}
    for cell in cells:
        # A box lines up with the boxes that feed it, and with slots only if there are no boxes.
        boxes = [other for other in cell.above if other.height and cell.height]
        wanted[cell] = fmean([other.x + other.axis for other in boxes or cell.above] or [0])
    cells.sort(key=lambda cell: (cell.is_skip, wanted[cell]))
    runs: list[_Run] = []
    for cell in cells:
        run = _Run([(cell, 0.0)], wanted[cell] - cell.axis, cell.width, cell.weight)
        while runs:
            last = runs[-1]
            are_boxes = last.members[-1][0].height and run.members[0][0].height
            offset = last.width + (GAP if are_boxes else SLOT_GAP)
            if last.left + offset <= run.left:
                break
            weight = last.weight + run.weight
            last.left = (last.left * last.weight + (run.left - offset) * run.weight) / weight
            last.members += [(each, place + offset) for each, place in run.members]
            last.width, last.weight = offset + run.width, weight
            run = runs.pop()
        runs.append(run)
    for run in runs:
        for cell, place in run.members:
            cell.x = run.left + place


def confine(cells: list[Cell]) -> None:
    """Push a row's cells back towards x = 0 if they have drifted off the page but fit on it."""
    half = 0.57 * _WIDEST_ROW
    if sum(cell.width + SLOT_GAP for cell in cells) <= 2 * half:
        bound = half
        for cell in reversed(cells):
            cell.x = min(cell.x, bound - cell.width)
            bound = cell.x - SLOT_GAP
        bound = -half
        for cell in cells:
            cell.x = max(cell.x, bound)
            bound = cell.x + cell.width + SLOT_GAP
