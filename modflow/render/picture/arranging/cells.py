"""The data that the steps of arranging share: boxes, rows and edges, and the gaps between them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

PADDING = 7.0  # Between a frame's border and its contents.
ROW_GAP = 25.0  # The least space between two rows.
GAP = 12.0  # Between two boxes in a row.
SLOT_GAP = 6.0  # Between a slot and its neighbour in a row.
STEM = 13.0  # An edge runs straight this far below its source, beside its label.
Point = tuple[float, float]


@dataclass(eq=False)
class Cell:
    """Something that takes a place in a row: a tile, a frame, or a slot through which edges pass.

    A frame has `children`, in execution order. It is made with the size of its title, and
    `arrange` enlarges it to hold them. A slot has neither width nor height.
    """

    width: float
    height: float = 0
    children: list[Cell] = field(default_factory=list)
    axis: float = 0  # The distance from its left side to where it lines up with other rows.
    entry: float = 0  # The distance from its left side to the leftmost edge that enters it.
    # Its top left corner: within its frame at first, and in the picture after `Columns.place`.
    x: float = 0
    y: float = 0
    order: int = 0  # Its index among its frame's children.
    row: int = 0  # The index of its row in that frame.
    is_skip: bool = False  # Whether it is a slot for skip edges.
    weight: float = 0.001  # When cells overlap, the heavier one is pushed aside less.
    title_width: float = 0
    chain: tuple[Cell, ...] = ()  # The frames around it from the root inwards, and then itself.
    # Two ordered sets of the cells whose edges lead into it. It lines up with `above` only.
    above: dict[Cell, None] = field(default_factory=dict)
    skips: dict[Cell, None] = field(default_factory=dict)
    passages: list[Passage] = field(default_factory=list)  # The edges within a frame.
    rows: list[Row] = field(default_factory=list)


@dataclass(eq=False)
class Row:
    """The cells that stand side by side in a frame. Edges that run together share a slot."""

    cells: list[Cell] = field(default_factory=list)
    slots: dict[Hashable, Cell] = field(default_factory=dict)
    top: float = 0
    height: float = 0


@dataclass(eq=False)
class Edge:
    """An arrow from one tile to another."""

    source: Cell
    target: Cell
    port: float = 0  # How far to the right of its source's middle it starts.
    is_skip: bool = False
    loop: Cell | None = None  # For an edge that leads back up: the frame in which it turns.
    landing: float = 0  # How far to the right of its target's middle it ends.
    passages: list[Passage] = field(default_factory=list)  # In order, from source to target.
    points: list[Point] = field(default_factory=list)

    @property
    def bundle(self) -> Hashable:
        """A key that is equal for edges that may be drawn as one line until they part."""
        return self.source, self.port, self.is_skip


@dataclass(eq=False)
class Passage:
    """The part of an edge that lies directly within one frame.

    `start` and `end` are children of the frame. `start` is None if the edge enters at the top,
    and `end` is None if it leaves at the bottom. `slots` are its places in the rows between.
    """

    edge: Edge
    frame: Cell
    start: Cell | None
    end: Cell | None
    slots: list[Cell] = field(default_factory=list)
