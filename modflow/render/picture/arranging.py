"""Layered layout of nested boxes, in one column or several. `page/arrange.js` does the same.

Each frame is laid out by itself, innermost first. An edge keeps a slot in every row that it passes
and bends only between rows, so it crosses no box; and it enters a frame to the right of the title.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

PADDING, ROW_GAP, GAP, SLOT_GAP, LANE = 7.0, 23.0, 12.0, 6.0, 5.0
STEM = 11.0  # an edge runs straight this far below its source, beside its label
_MOST_EXTRA_GAP = 16.0
_WIDEST_ROW = 680.0  # what does not fit side by side goes on in a further row
Point = tuple[float, float]


@dataclass(eq=False)
class Cell:
    """A tile, a slot for edges, or a frame with `children` below a title of the size given."""

    width: float
    height: float = 0
    children: list[Cell] = field(default_factory=list)
    axis: float = 0  # where it lines up with those above and below, from its left
    entry: float = 0  # the leftmost place at which an edge comes in
    x: float = 0
    y: float = 0
    order: int = 0
    row: int = 0
    is_skip: bool = False
    weight: float = 0.001  # how firmly it keeps its place: boxes that lead on stay in line
    title_width: float = 0
    chain: tuple[Cell, ...] = ()
    above: dict[Cell, None] = field(default_factory=dict)
    skips: dict[Cell, None] = field(default_factory=dict)  # above it too, but not to line up with
    passages: list[Passage] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)


@dataclass(eq=False)
class Row:
    cells: list[Cell] = field(default_factory=list)
    slots: dict[Hashable, Cell] = field(default_factory=dict)
    top: float = 0
    height: float = 0


@dataclass(eq=False)
class Edge:
    """It leaves `port` to the right of the source's middle. A `loop` goes round that frame."""

    source: Cell
    target: Cell
    port: float = 0
    is_skip: bool = False
    loop: Cell | None = None
    passages: list[Passage] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)


@dataclass(eq=False)
class Passage:
    """An edge's way through one frame: from a child or the top, to a child or the bottom."""

    edge: Edge
    frame: Cell
    start: Cell | None
    end: Cell | None
    slots: list[Cell] = field(default_factory=list)


def arrange(root: Cell, edges: Sequence[Edge]) -> None:
    """Size the frames, and place each cell within its frame."""
    frames: list[Cell] = []

    def visit(cell: Cell, chain: tuple[Cell, ...]) -> None:
        cell.chain, cell.axis, cell.entry = (*chain, cell), cell.width / 2, cell.width / 2
        for order, child in enumerate(cell.children):
            child.order = order
            visit(child, cell.chain)
        if cell.children:
            frames.append(cell)

    visit(root, ())
    for edge in edges:
        _add_passages(edge)
    for frame in frames:
        _arrange_frame(frame)


def _add_passages(edge: Edge) -> None:
    up, down = edge.source.chain, edge.target.chain
    split = next(
        (at for at, (a, b) in enumerate(zip(up, down, strict=False)) if a is not b), len(up) - 1
    )
    if edge.loop is None and up[split].order >= down[split].order:
        edge.loop = up[split - 1]
    ways: list[tuple[Cell, Cell | None, Cell | None]]
    if edge.loop:
        split = len(edge.loop.chain)
        ways = [(edge.loop, up[split], None), (edge.loop, None, down[split])]
    else:
        ways = [(up[split - 1], up[split], down[split])]
    ways[:0] = [(up[at - 1], up[at], None) for at in range(len(up) - 1, split, -1)]
    ways += [(down[at - 1], None, down[at]) for at in range(split + 1, len(down))]
    edge.passages = [Passage(edge, *way) for way in ways]
    for passage in edge.passages:
        passage.frame.passages.append(passage)


def _arrange_frame(frame: Cell) -> None:
    rows = frame.rows = _rows(frame)
    for passage in frame.passages:
        edge, above = passage.edge, passage.start
        for cell, weight in ((above, 1), (passage.end, 0.02)):
            if cell:
                cell.weight = max(cell.weight, weight)
        bundle = edge.source, edge.port, edge.is_skip, edge.loop, passage.start is None
        for at in range(
            above.row + 1 if above else 0, passage.end.row if passage.end else len(rows)
        ):
            if bundle not in rows[at].slots:
                rows[at].slots[bundle] = Cell(0, row=at, is_skip=edge.is_skip)
                rows[at].cells.append(rows[at].slots[bundle])
            passage.slots.append(slot := rows[at].slots[bundle])
            slot.above.update({above: None} if above else {})
            above = slot
        if above and passage.end:
            (passage.end.skips if edge.is_skip else passage.end.above)[above] = None

    frame.title_width = frame.width
    has_loop = any(passage.edge.loop is frame for passage in frame.passages)
    top = frame.height + PADDING + STEM * has_loop
    for row in rows:
        _spread(row.cells)
        if len(frame.chain) == 1:
            _confine(row.cells)
        # Edges that go far sideways need room, or they could not be told apart.
        moves = (c.x + c.axis - a.x - a.axis for c in row.cells for a in (*c.above, *c.skips))
        top += min(_MOST_EXTRA_GAP, max(map(abs, moves), default=0) / 10)
        row.top, row.height = top, max(cell.height for cell in row.cells)
        top += row.height + ROW_GAP
    cells = [cell for row in rows for cell in row.cells]
    entries = [
        p.slots[0] if p.slots else p.end
        for p in frame.passages
        if p.start is None and p.edge.loop is not frame
    ]
    entry = min((cell.x + cell.entry for cell in entries if cell), default=None)
    shift = PADDING - min(cell.x for cell in cells)
    if entry is not None:
        shift = max(shift, frame.width + 2 * PADDING - entry)
    for cell in cells:
        cell.x, cell.y = cell.x + shift, rows[cell.row].top
    right = max(cell.x + cell.width for cell in cells) + PADDING * (1 + has_loop)
    frame.width = max(frame.width + 2 * PADDING, right)
    frame.height = top - ROW_GAP + STEM + PADDING * (0.5 + has_loop)
    frame.axis, frame.entry = shift, frame.width if entry is None else entry + shift


def _rows(frame: Cell) -> list[Row]:
    """Each box goes below all that feeds it; one that nothing feeds, just above its reader."""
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


def _spread(cells: list[Cell]) -> None:
    """Put each cell under what is above it, and push overlapping runs apart evenly."""
    wish = {}
    for cell in cells:
        boxes = [other for other in cell.above if other.height and cell.height]
        wish[cell] = fmean([other.x + other.axis for other in boxes or cell.above] or [0])
    cells.sort(key=lambda cell: (cell.is_skip, wish[cell]))
    runs: list[
        tuple[list[tuple[Cell, float]], float, float, float]
    ] = []  # cells, left, width, weight
    for cell in cells:
        run = [(cell, 0.0)], wish[cell] - cell.axis, cell.width, cell.weight
        while runs:
            members, left, width, weight = runs[-1]
            offset = width + (GAP if members[-1][0].height and run[0][0][0].height else SLOT_GAP)
            if left + offset <= run[1]:
                break
            runs.pop()
            left = (left * weight + (run[1] - offset) * run[3]) / (weight + run[3])
            members += [(each, place + offset) for each, place in run[0]]
            run = members, left, offset + run[2], weight + run[3]
        runs.append(run)
    for members, left, _, _ in runs:
        for cell, place in members:
            cell.x = left + place


def _confine(cells: list[Cell]) -> None:
    """Keep a row from drifting off the page, if it fits there."""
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


class Columns:
    """The root's rows, shared out over columns that stand side by side."""

    def __init__(self, root: Cell, count: int) -> None:
        self._root, rows = root, root.rows
        self._crossing: list[dict[Hashable, None]] = [{} for _ in rows]  # into each row from above
        for passage in root.passages:
            if passage.start and passage.end:
                for at in range(passage.start.row + 1, passage.end.row + 1):
                    self._crossing[at][_lane(passage.edge)] = None
        starts = [0]
        for column in range(1, count):
            wish = root.height * column / count
            places = range(starts[-1] + 1, len(rows))
            starts += sorted(
                places, key=lambda at: abs(rows[at].top - wish) + 60 * len(self._crossing[at])
            )[:1]
        self.starts, self.shifts, self.bottoms, self.rights = (
            starts,
            list[Point](),
            list[float](),
            list[float](),
        )
        self._lanes = [len(self._crossing[at]) for at in starts] + [0]
        self._top = (max(self._lanes) + 2) * LANE if len(starts) > 1 else 0
        self.width = self.height = 0.0
        for column, (start, end) in enumerate(pairwise([*starts, len(rows)])):
            cells = [cell for row in rows[start:end] for cell in row.cells]
            left, right = min(cell.x for cell in cells), max(cell.x + cell.width for cell in cells)
            self.shifts.append((self.width - left, self._top - rows[start].top))
            self.rights.append(self.width + right - left + GAP)
            self.bottoms.append(
                rows[end - 1].top + rows[end - 1].height + self.shifts[-1][1] + STEM
            )
            self.width = self.rights[-1] + (self._lanes[column + 1] * LANE + GAP) * (
                end < len(rows)
            )
            self.height = max(self.height, self.bottoms[-1] + (self._lanes[column + 1] + 1) * LANE)

    def place(self, edges: Sequence[Edge]) -> None:
        """Give every cell its place in the picture, and every edge its points."""
        root, shift_of = self._root, []
        for column, (start, end) in enumerate(pairwise([*self.starts, len(self._root.rows)])):
            shift_of += [self.shifts[column]] * (end - start)
        for row, (right, down) in zip(root.rows, shift_of, strict=True):
            _move(row, right, down)
        for edge in edges:
            self._route(edge)

    def _route(self, edge: Edge) -> None:
        """Points come in pairs, each an upright stretch. Between two pairs the edge bends."""
        source, target = edge.source, edge.target
        x, y = source.x + source.width / 2 + edge.port, source.y + source.height
        points, top = edge.points, None
        points += [(x, y), (x, y + STEM)]

        def descend(x: float, start: float, end: float) -> None:
            nonlocal top
            points.extend([(x, start if top is None else top), (x, end)])
            top = None

        for passage in edge.passages:
            frame, rows = passage.frame, passage.frame.rows
            if passage.start:
                row = rows[passage.start.row]
                points[-1] = points[-1][0], max(points[-1][1], row.top + row.height + STEM)
            elif edge.loop is frame:
                bottom, top = points[-1][1] + PADDING, rows[0].top - STEM
                side = max(cell.x + cell.width for row in rows for cell in row.cells) + PADDING
                points[-1] = points[-1][0], bottom
                points += [(side, bottom), (side, top)]
            for cell in [*passage.slots, *filter(None, [passage.end])]:
                if frame is self._root and cell.row and cell.row in self.starts:
                    top = self._wrap(edge, self.starts.index(cell.row), points)
                if cell.height:
                    top = cell.y if top is None else top
                else:
                    descend(cell.x, cell.y, cell.y + rows[cell.row].height + STEM)
        descend(target.x + target.width / 2, target.y, target.y)

    def _wrap(self, edge: Edge, column: int, points: list[Point]) -> float:
        """Lead an edge up beside a column. Returns the height at which it turns into the next."""
        lane = list(self._crossing[self.starts[column]]).index(_lane(edge))
        bottom, x = (
            self.bottoms[column - 1] + (lane + 1) * LANE,
            self.rights[column - 1] + lane * LANE,
        )
        points[-1] = points[-1][0], bottom
        points += [(x, bottom), (x, top := self._top - (lane + 2) * LANE)]
        return top


def _lane(edge: Edge) -> Hashable:
    return edge.source, edge.port, edge.is_skip


def _move(row: Row, right: float, down: float) -> None:
    row.top += down
    for cell in row.cells:
        cell.x, cell.y = cell.x + right, cell.y + down
        for inner in cell.rows:
            _move(inner, cell.x, cell.y)
