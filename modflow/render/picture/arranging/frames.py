"""Sizing each frame and placing its children, innermost frame first.

An edge is first cut into passages, one for each frame that it runs through. The edge from
`layer1.bn` to `layer2.conv` has three: down to the bottom of `layer1`, from `layer1` to `layer2`
within the root, and from the top of `layer2` to `conv`. A frame can then be laid out from its own
children and passages alone.
"""

from __future__ import annotations

from collections.abc import Sequence

from modflow.render.picture.arranging.cells import PADDING, ROW_GAP, STEM, Cell, Edge, Passage
from modflow.render.picture.arranging.rows import assign_rows, confine, spread

_MOST_EXTRA_GAP = 16.0  # Added to `ROW_GAP` above a row whose edges come from far to the side.


def arrange(root: Cell, edges: Sequence[Edge]) -> None:
    """Size every frame under `root`, and place each cell relative to its own frame."""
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
    """Cut an edge into one passage for each frame that it leaves, crosses or enters.

    An edge whose target does not come after its source is a loop. It has two passages in the frame
    where it turns: one down to the bottom, and one from the top.
    """
    up, down = edge.source.chain, edge.target.chain
    # The depth at which source and target first lie in different cells.
    split = next(
        (at for at, (a, b) in enumerate(zip(up, down, strict=False)) if a is not b), len(up) - 1
    )
    if edge.loop is None and up[split].order >= down[split].order:
        edge.loop = up[split - 1]
    parts: list[tuple[Cell, Cell | None, Cell | None]]
    if edge.loop:
        split = len(edge.loop.chain)
        parts = [(edge.loop, up[split], None), (edge.loop, None, down[split])]
    else:
        parts = [(up[split - 1], up[split], down[split])]
    parts[:0] = [(up[at - 1], up[at], None) for at in range(len(up) - 1, split, -1)]
    parts += [(down[at - 1], None, down[at]) for at in range(split + 1, len(down))]
    edge.passages = [Passage(edge, *part) for part in parts]
    for passage in edge.passages:
        passage.frame.passages.append(passage)


def _arrange_frame(frame: Cell) -> None:
    """Lay out a frame whose children already have their final sizes."""
    frame.rows = assign_rows(frame)
    for passage in frame.passages:
        _reserve_slots(passage)
    has_loop = any(passage.edge.loop is frame for passage in frame.passages)
    bottom = _place_rows(frame, frame.height + PADDING + STEM * has_loop)
    _fit_around_rows(frame, bottom, has_loop)


def _reserve_slots(passage: Passage) -> None:
    """Give a passage a slot in each row that it crosses, and link each cell to the one above."""
    edge, above, rows = passage.edge, passage.start, passage.frame.rows
    # A box that feeds others is the hardest to push aside, so that the main path stays straight.
    for cell, weight in ((above, 1), (passage.end, 0.02)):
        if cell:
            cell.weight = max(cell.weight, weight)
    key = edge.bundle, edge.loop, passage.start is None
    for at in range(above.row + 1 if above else 0, passage.end.row if passage.end else len(rows)):
        if key not in rows[at].slots:
            rows[at].slots[key] = Cell(0, row=at, is_skip=edge.is_skip)
            rows[at].cells.append(rows[at].slots[key])
        passage.slots.append(slot := rows[at].slots[key])
        slot.above.update({above: None} if above else {})
        above = slot
    if above and passage.end:
        (passage.end.skips if edge.is_skip else passage.end.above)[above] = None


def _place_rows(frame: Cell, top: float) -> float:
    """Stack the rows from `top` down and set each cell's x. Return the last row's bottom."""
    for row in frame.rows:
        spread(row.cells)
        if len(frame.chain) == 1:  # This is the root.
            confine(row.cells)
        # Edges that go far sideways need room, or they could not be told apart.
        moves = (c.x + c.axis - a.x - a.axis for c in row.cells for a in (*c.above, *c.skips))
        top += min(_MOST_EXTRA_GAP, max(map(abs, moves), default=0) / 10)
        row.top, row.height = top, max(cell.height for cell in row.cells)
        top += row.height + ROW_GAP
    return top - ROW_GAP


def _fit_around_rows(frame: Cell, bottom: float, has_loop: bool) -> None:
    """Shift the cells inside the frame's border, and enlarge the frame to hold them.

    The cells move far enough to the right that edges from above pass beside the title. A frame
    with a loop gets extra room at the right and the bottom, where that edge runs back up.
    """
    frame.title_width = frame.width
    cells = [cell for row in frame.rows for cell in row.cells]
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
        cell.x, cell.y = cell.x + shift, frame.rows[cell.row].top
    right = max(cell.x + cell.width for cell in cells) + PADDING * (1 + has_loop)
    frame.width = max(frame.width + 2 * PADDING, right)
    frame.height = bottom + STEM + PADDING * (0.5 + has_loop)
    frame.axis, frame.entry = shift, frame.width if entry is None else entry + shift
