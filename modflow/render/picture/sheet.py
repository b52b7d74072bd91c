"""A scene with a size and a position for everything, measured in points.

This file estimates how large each text is, makes a cell of that size for each tile and cluster, and
has `arranging/` place the cells. `fitting.py` asks a sheet whether it is legible on one page, and
`placed.py` writes it out for Graphviz.
"""

from __future__ import annotations

import textwrap
import unicodedata
from dataclasses import dataclass

from modflow.render.picture.arranging.cells import PADDING, Cell, Edge
from modflow.render.picture.arranging.columns import Columns
from modflow.render.picture.arranging.frames import arrange
from modflow.render.picture.arranging.routing import route
from modflow.render.picture.scene import Arrow, Cluster, Scene, Tile

NAME, SMALL, TITLE = 10, 8, 11  # Font sizes.
LINE = 1.25  # The height of a line of text, as a multiple of its font size.
MARGIN = 10
PAGE = 510, 757  # An A4 page within margins of 15 mm.
LEAST_NAME = 6.05  # The smallest legible font size for names, once the picture is scaled to PAGE.
_LEAST_WIDTH = 440
_MOST_COLUMNS = 6
# The widths of unusually narrow or wide characters, as shares of the font size.
_WIDTHS = {
    **dict.fromkeys("iljI.,:;|!' ", 0.32),
    **dict.fromkeys("tfr()[]-/", 0.41),
    **dict.fromkeys("_scz*vxyk", 0.57),
    **dict.fromkeys("×→<>+wM", 0.85),
    **dict.fromkeys("mW…", 1.0),
}


def text_width(text: str, size: float) -> float:
    """Estimate a text's width in DejaVu Sans, the widest font that often replaces Helvetica."""

    def width(character: str) -> float:
        is_wide = unicodedata.east_asian_width(character) in "WF"
        return 1.05 if is_wide else _WIDTHS.get(character, 0.72 if character.isupper() else 0.64)

    return size * sum(map(width, text))


def remark_lines(cluster: Cluster) -> list[str]:
    """Return a cluster's remarks wrapped into lines, which are longer if there is much text."""
    width = min(48, 24 + sum(map(len, cluster.remarks)) // 8)
    return [line for remark in cluster.remarks for line in textwrap.wrap(remark, width)]


@dataclass
class Heading:
    """The title, colour key and notes above the drawing, wrapped to the picture's width.

    `key` is a list of rows. Each entry of a row is a text, a fill colour, a border colour and a
    width.
    """

    title: list[str]
    notes: list[str]
    key: list[list[tuple[str, str, str, float]]]

    @classmethod
    def of(cls, scene: Scene, width: float) -> Heading:
        texts = [*filter(None, ["; ".join(scene.line_key())]), *scene.notes]
        notes = [line for text in texts for line in textwrap.wrap(text, int(width / SMALL / 0.55))]
        heading = cls(textwrap.wrap(scene.title, int(width / TITLE / 0.64)), notes, [[]])
        for text, fill, border in scene.key():
            entry = text, fill, border, text_width(text, SMALL) + 10
            if sum(each[3] + 4 for each in (*heading.key[-1], entry)) > width:
                heading.key.append([])
            heading.key[-1].append(entry)
        return heading

    @property
    def height(self) -> float:
        return LINE * (TITLE * len(self.title) + SMALL * len(self.notes)) + 17 * len(self.key) + 14


class Sheet:
    """A scene that is arranged in the number of columns that suits one page best.

    Attributes:
        tiles, frames: Each tile and cluster of the scene with its cell.
        edges: One for each of the scene's arrows, in the same order.
        scale: The factor by which the picture would be scaled to fill the page.
        left: The margin that centres a narrow drawing under the heading.
    """

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.tiles: dict[int, tuple[Tile, Cell]] = {}
        self.frames: dict[int, tuple[Cluster, Cell]] = {}  # Outer frames come first.
        # For each tile: the labels of its arrows, each with the offset at which they leave.
        self._ports: dict[int, dict[str, float]] = {}
        for arrow in scene.arrows:
            if arrow.label:
                self._ports.setdefault(arrow.source, {})[arrow.label] = 0
        root = Cell(0, children=list(map(self._cell, scene.content)) or [Cell(1, 1)])
        self.edges = list(map(self._edge, scene.arrows))
        arrange(root, self.edges)
        can_wrap = not any(edge.loop is root for edge in self.edges)
        choices = [Columns(root, count + 1) for count in range(_MOST_COLUMNS if can_wrap else 1)]
        # Each further column must enlarge the drawing by about 7%, as it makes edges longer.
        self._columns = max(
            choices, key=lambda each: min(self._scale(each), 1) * 0.93 ** len(each.starts)
        )
        self.scale = self._scale(self._columns)
        self.width = max(self._columns.width, _LEAST_WIDTH)
        self.heading = Heading.of(scene, self.width)
        self.height = self._columns.height + self.heading.height
        self.left = (self.width - self._columns.width) / 2

    @property
    def is_legible(self) -> bool:
        return NAME * self.scale >= LEAST_NAME

    def place(self) -> None:
        """Give the cells and edges their final positions. Call this once, before drawing."""
        self._columns.place()
        for edge in self.edges:
            edge.points = route(edge, self._columns)

    def _scale(self, columns: Columns) -> float:
        """Return the factor by which these columns and the heading would just fill the page."""
        width = max(columns.width, _LEAST_WIDTH)
        height = columns.height + Heading.of(self.scene, width).height
        return min(PAGE[0] / (width + 2 * MARGIN), PAGE[1] / (height + 2 * MARGIN))

    def _cell(self, item: Tile | Cluster) -> Cell:
        """Return a cell as large as a tile's text, or as a cluster's title with cells inside."""
        first = text_width(item.name, NAME) + text_width(item.type and f"  {item.type}", SMALL)
        if isinstance(item, Cluster):
            lines = remark_lines(item)
            width = max(
                [
                    first * (1.2 if item.is_repeat else 1),
                    *(text_width(line, SMALL) for line in lines),
                ]
            )
            cell = Cell(width, 3 + LINE * (NAME + SMALL * len(lines)) - PADDING / 2)
            self.frames[id(item)] = item, cell
            cell.children = list(map(self._cell, item.content))
            return cell
        width = max([first, *(text_width(line, SMALL) for line in item.details)]) + 12
        cell = Cell(
            max(width, self._spread_ports(item.key)), 6 + LINE * (NAME + SMALL * len(item.details))
        )
        self.tiles[item.key] = item, cell
        return cell

    def _spread_ports(self, key: int) -> float:
        """Give each shape that leaves a tile its own starting point, with room for its label.

        Returns the width that the tile needs for those points and labels.
        """
        ports = self._ports.get(key, {})
        widths = [text_width(label, SMALL) + 8 for label in ports]
        place = -sum(widths[:-1]) / 2
        for label, width in zip(ports, widths, strict=True):
            ports[label], place = place, place + width
        return 2 * place

    def _edge(self, arrow: Arrow) -> Edge:
        ends = self.tiles[arrow.source][1], self.tiles[arrow.target][1]
        loop = self.frames[id(arrow.repeat)][1] if arrow.repeat else None
        ports = self._ports.get(arrow.source, {})
        port = ports.get(arrow.label, min(ports.values(), default=0))
        # A hidden skip may run beside an edge between the same tiles, so it arrives further right.
        landing = min(16, ends[1].width / 4) if arrow.joins else 0
        return Edge(*ends, port, arrow.skip, loop, landing)
