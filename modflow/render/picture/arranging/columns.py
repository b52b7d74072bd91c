"""Splitting a tall drawing into columns that stand side by side, as in a newspaper.

Only the root's rows are split, so no frame is cut. A new column starts near an even share of the
height, but preferably at a row that few edges enter. Each such edge leaves its column at the
bottom, runs up a lane between the columns, and enters the next column from the top:

    a  ╭─╮
    │  │ c
    b  │ │
    ╰──╯ d
"""

from __future__ import annotations

from collections.abc import Hashable
from itertools import pairwise

from modflow.render.picture.arranging.cells import GAP, STEM, Cell, Edge, Point, Row

_LANE = 5.0  # Between two edges that run up beside a column.
_COST_OF_A_LANE = 60  # A split is moved this far from the even height to save one lane.


class Columns:
    """One way to split an arranged root into at most `count` columns.

    Making one moves nothing, so several counts can be compared by their `width` and `height`.
    `starts` has the index of each column's first row.
    """

    def __init__(self, root: Cell, count: int) -> None:
        self.root, rows = root, root.rows
        # For each row, an ordered set of the bundles of edges that enter it from above.
        self._entering: list[dict[Hashable, None]] = [{} for _ in rows]
        for passage in root.passages:
            if passage.start and passage.end:
                for at in range(passage.start.row + 1, passage.end.row + 1):
                    self._entering[at][passage.edge.bundle] = None
        self.starts = self._choose_starts(count)

        lanes = [len(self._entering[at]) for at in self.starts] + [0]
        self._top = (max(lanes) + 2) * _LANE if len(self.starts) > 1 else 0
        self._shifts: list[Point] = []  # For each row, how far `place` moves it right and down.
        self._rights: list[float] = []  # For each column, the x of the first lane beside it.
        self._bottoms: list[float] = []
        self.width = self.height = 0.0
        for column, (start, end) in enumerate(pairwise([*self.starts, len(rows)])):
            cells = [cell for row in rows[start:end] for cell in row.cells]
            left, right = min(cell.x for cell in cells), max(cell.x + cell.width for cell in cells)
            down, leaving = self._top - rows[start].top, lanes[column + 1]
            self._shifts += [(self.width - left, down)] * (end - start)
            self._rights.append(self.width + right - left + GAP)
            self._bottoms.append(rows[end - 1].top + rows[end - 1].height + down + STEM)
            self.width = self._rights[-1] + (leaving * _LANE + GAP if end < len(rows) else 0)
            self.height = max(self.height, self._bottoms[-1] + (leaving + 1) * _LANE)

    def place(self) -> None:
        """Move every cell to its place in the picture. Call this once, on the chosen split."""
        for row, (right, down) in zip(self.root.rows, self._shifts, strict=True):
            _move(row, right, down)

    def lane(self, edge: Edge, row: int) -> tuple[float, float, float]:
        """Return the x, bottom and top of an edge's lane up to the column that starts at `row`."""
        before = self.starts.index(row) - 1
        number = list(self._entering[row]).index(edge.bundle)
        return (
            self._rights[before] + number * _LANE,
            self._bottoms[before] + (number + 1) * _LANE,
            self._top - (number + 2) * _LANE,
        )

    def _choose_starts(self, count: int) -> list[int]:
        rows, starts = self.root.rows, [0]
        for column in range(1, count):
            even = self.root.height * column / count
            costs = [
                (abs(rows[at].top - even) + _COST_OF_A_LANE * len(self._entering[at]), at)
                for at in range(starts[-1] + 1, len(rows))
            ]
            if costs:
                starts.append(min(costs)[1])
        return starts


def _move(row: Row, right: float, down: float) -> None:
    """Shift a row, and turn the positions inside its frames into positions in the picture."""
    row.top += down
    for cell in row.cells:
        cell.x, cell.y = cell.x + right, cell.y + down
        for inner in cell.rows:
            _move(inner, cell.x, cell.y)
