"""A scene with a place for everything, in points."""

from __future__ import annotations

import textwrap
import unicodedata
from dataclasses import dataclass

from modflow.render.picture import arranging
from modflow.render.picture.arranging import Cell, Columns, Edge
from modflow.render.picture.scene import Arrow, Cluster, Scene, Tile

NAME, SMALL, TITLE = 10, 8, 11  # font sizes
LINE = 1.25
MARGIN = 10
PAGE = 510, 757  # A4 within margins of 15 mm
LEAST_NAME = 6.05
_LEAST_WIDTH = 440
_MOST_COLUMNS = 6
_WIDTHS = {
    **dict.fromkeys("iljI.,:;|!' ", 0.32),
    **dict.fromkeys("tfr()[]-/", 0.41),
    **dict.fromkeys("_scz*vxyk", 0.57),
    **dict.fromkeys("×→<>+wM", 0.85),
    **dict.fromkeys("mW…", 1.0),
}


def text_width(text: str, size: float) -> float:
    """As in DejaVu Sans, the widest font that commonly stands in for Helvetica."""

    def width(character: str) -> float:
        is_wide = unicodedata.east_asian_width(character) in "WF"
        return 1.05 if is_wide else _WIDTHS.get(character, 0.72 if character.isupper() else 0.64)

    return size * sum(map(width, text))


def remark_lines(cluster: Cluster) -> list[str]:
    width = min(48, 24 + sum(map(len, cluster.remarks)) // 8)
    return [line for remark in cluster.remarks for line in textwrap.wrap(remark, width)]


@dataclass
class Heading:
    """What stands above the drawing. The key has rows of a text, a fill, a border and a width."""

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
    """It takes as many columns as make it largest on the page."""

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.tiles: dict[int, tuple[Tile, Cell]] = {}
        self.frames: dict[int, tuple[Cluster, Cell]] = {}  # outer ones first
        self._ports: dict[int, dict[str, float]] = {}
        for arrow in scene.arrows:
            if arrow.label:
                self._ports.setdefault(arrow.source, {})[arrow.label] = 0
        root = Cell(0, children=list(map(self._cell, scene.content)) or [Cell(1, 1)])
        self.edges = list(map(self._edge, scene.arrows))
        arranging.arrange(root, self.edges)
        can_wrap = not any(edge.loop is root for edge in self.edges)
        choices = [Columns(root, count + 1) for count in range(_MOST_COLUMNS if can_wrap else 1)]
        # A further column must be worth the detour, and a small drawing needs none.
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
        self._columns.place(self.edges)

    def _scale(self, columns: Columns) -> float:
        width = max(columns.width, _LEAST_WIDTH)
        height = columns.height + Heading.of(self.scene, width).height
        return min(PAGE[0] / (width + 2 * MARGIN), PAGE[1] / (height + 2 * MARGIN))

    def _cell(self, item: Tile | Cluster) -> Cell:
        first = text_width(item.name, NAME) + text_width(item.type and f"  {item.type}", SMALL)
        if isinstance(item, Cluster):
            lines = remark_lines(item)
            width = max(
                [
                    first * (1.2 if item.is_repeat else 1),
                    *(text_width(line, SMALL) for line in lines),
                ]
            )
            cell = Cell(width, 3 + LINE * (NAME + SMALL * len(lines)) - arranging.PADDING / 2)
            self.frames[id(item)] = item, cell
            cell.children = list(map(self._cell, item.content))
            return cell
        width = max([first, *(text_width(line, SMALL) for line in item.details)]) + 10
        cell = Cell(
            max(width, self._spread_ports(item.key)), 5 + LINE * (NAME + SMALL * len(item.details))
        )
        self.tiles[item.key] = item, cell
        return cell

    def _spread_ports(self, key: int) -> float:
        """Each shape leaves at a place of its own, with room for its label. Returns the width."""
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
        return Edge(*ends, ports.get(arrow.label, min(ports.values(), default=0)), arrow.skip, loop)
