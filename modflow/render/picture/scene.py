"""The contents of a picture, without positions: tiles, clusters around them, and arrows.

A scene holds the final texts and colours, so that Graphviz and Mermaid show the same things. Its
texts are shortened and free of control characters, but each writer must still escape them.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ubelt import group_items

from modflow.analysis.repeats.boxes import Box
from modflow.analysis.repeats.finder import Repeat
from modflow.render.colors import Measure, Scale, number_text
from modflow.render.labels import (
    CHANGE,
    CHANGE_TEXT,
    FAMILIES,
    MODULE,
    SIGNS,
    Family,
    notes,
    relative,
)
from modflow.render.layout import Layout
from modflow.render.skips import MOST_SOURCES
from modflow.views.carried import Carried
from modflow.wording import macs_text, plural, printable, rounded, shapes_text, shorten

_LONGEST_LINE, _LONGEST_NAME, _LONGEST_REMARK, _LONGEST_NOTE = 36, 100, 140, 400
_PLAIN_CONTAINERS = ("Sequential", "ModuleList", "ModuleDict")
_NO_VALUE = "#F0F0F0"


@dataclass
class Tile:
    """The box for one node. `key` is the node's position, and `value` decides its colour."""

    key: int
    name: str
    type: str
    details: list[str]
    family: Family
    value: float | None = None
    fill: str = ""


@dataclass
class Cluster:
    """A titled frame around the tiles of a module, or of a repeat's first block."""

    name: str
    type: str
    is_repeat: bool = False
    remarks: list[str] = field(default_factory=list)
    content: list[Tile | Cluster] = field(default_factory=list)


@dataclass
class Arrow:
    """An edge between two tiles, which are given by their keys. Its label is a shape."""

    source: int
    target: int
    label: str
    skip: bool
    repeat: Cluster | None = None  # The repeat to whose next block the arrow leads, if any.
    change: str | None = None  # In a diff, "added" or "removed".
    joins: bool = False  # Whether it is a hidden skip, which ends where the paths join.


class Scene:
    """Everything that a picture of a layout shows.

    Args:
        measure: The number by which to colour the tiles. Without it, colours show the layers'
            families.
        largest_cluster: A module with more than this share of all tiles gets no cluster.
        with_summaries: Whether a closed module's tile has its shapes and costs.
    """

    def __init__(
        self,
        layout: Layout,
        measure: Measure | None = None,
        largest_cluster: float = 1,
        *,
        with_summaries: bool = True,
    ) -> None:
        self._layout, self._measure, self._with_summaries = layout, measure, with_summaries
        self._most_in_cluster = largest_cluster * len(layout.copies)
        self._repeats: list[tuple[Repeat, Cluster]] = []
        self.tiles: list[Tile] = []
        self.content = list(self._content_of(layout.root.items, ""))
        self.arrows = list(self._arrows())
        self.junctions: list[int] = []  # The keys of the points that `bundle` adds.
        self.title = shorten(printable(layout.title), _LONGEST_NOTE)
        self.notes = [shorten(printable(f"note: {x}"), _LONGEST_NOTE) for x in notes(layout.graph)]
        values = [tile.value for tile in self.tiles if tile.value is not None]
        self.scale = (
            Scale(shorten(printable(measure.name), _LONGEST_NAME), values) if measure else None
        )
        for tile in self.tiles:
            tile.fill = tile.family.tint
            if self.scale:
                tile.fill = _NO_VALUE if tile.value is None else self.scale.color(tile.value)

    def key(self) -> list[tuple[str, str, str]]:
        """Return the entries of the colour key, each as a text, a fill and a border colour."""
        if self.scale:
            stops = [(text, color, MODULE.color) for text, color in self.scale.stops()]
            return [(f"{self.scale.name}:", "", ""), *stops]
        used = {tile.family for tile in self.tiles}
        return [(each.meaning, each.tint, each.color) for each in FAMILIES if each in used]

    def line_key(self) -> list[str]:
        """Return an explanation for each special kind of arrow or label that the scene has."""
        shapes = [arrow.label for arrow in self.arrows]
        shapes += [line for tile in self.tiles if tile.family is MODULE for line in tile.details]
        meanings = {
            "dashed: a skip, beside a longer path": any(
                x.skip and not x.joins for x in self.arrows
            ),
            "dashed: a skip, to the box in which it joins": any(x.joins for x in self.arrows),
            f"of more than {MOST_SOURCES} skips into a box, only the nearest is drawn": (
                self._layout.shows_skips and self._layout.skips.are_too_many()
            ),
            "blue: to the next block": any(arrow.repeat for arrow in self.arrows),
            "thick arrow, +: added": any(arrow.change == "added" for arrow in self.arrows),
            "dotted arrow, -: removed": any(arrow.change == "removed" for arrow in self.arrows),
            "*: differs between blocks": any("*" in text for text in shapes),
        }
        return [text for text, applies in meanings.items() if applies]

    def bundle(self) -> None:
        """Route arrows through a junction where several tiles all feed the same other tiles.

        This turns m × n arrows into m + n, which helps to stay under Mermaid's limit on edges.
        """
        plain = [arrow for arrow in self.arrows if not arrow.skip and not arrow.repeat]
        leaving = group_items(plain, lambda arrow: arrow.source)
        alike = group_items(leaving, lambda tile: tuple(sorted(a.target for a in leaving[tile])))
        for targets, sources in alike.items():
            if len(sources) * len(targets) > len(sources) + len(targets):
                self.junctions.append(point := len(self._layout.ids) + len(self.junctions))
                bundled = {id(arrow) for source in sources for arrow in leaving[source]}
                self.arrows = [arrow for arrow in self.arrows if id(arrow) not in bundled]
                self.arrows += [replace(leaving[source][0], target=point) for source in sources]
                self.arrows += [Arrow(point, target, "", False) for target in targets]

    def _content_of(self, items: list[Box], within: str) -> Iterator[Tile | Cluster]:
        """Yield the tiles and clusters for these boxes, named relative to the path `within`."""
        layout = self._layout
        for item in items:
            if isinstance(item, Repeat):
                yield self._repeat(item, within)
            elif not item.items:
                self.tiles.append(tile := self._tile(item, within))
                yield tile
            elif len(item.items) == 1 or _tile_count(item) > self._most_in_cluster:
                yield from self._content_of(item.items, within)  # This module gets no cluster.
            else:
                content = list(self._content_of(item.items, item.path))
                kind = "" if layout.type_of(item) in _PLAIN_CONTAINERS else layout.type_of(item)
                yield Cluster(_name_within(item.path, within), _one_line(kind), content=content)

    def _repeat(self, repeat: Repeat, within: str) -> Cluster:
        """Return a repeat's cluster: its first block, under a title with the count and costs."""
        layout = self._layout
        name, count = layout.heading(repeat)
        times, _, types = count.partition("×")
        costs = _costs_text(
            layout.params(repeat.start, repeat.end), layout.macs(repeat.start, repeat.end)
        )
        is_one_tile = repeat.size == 1
        remarks = ["" if is_one_tile else types.strip(), costs and f"{costs} in all"]
        remarks += layout.remarks(repeat, between_blocks=False)
        texts = [shorten(printable(remark), _LONGEST_REMARK) for remark in remarks if remark]
        cluster = Cluster(_name_within(name, within), f"{times}×", True, texts)
        self._repeats.append((repeat, cluster))
        is_one_module = len(repeat.items) == 1 and repeat.items[0].path == layout.prefix(repeat)
        inner = repeat.items[0].items if is_one_module else repeat.items
        cluster.content = list(self._content_of(inner, layout.prefix(repeat) or within))
        return cluster

    def _tile(self, item: Box, within: str) -> Tile:
        """Return a node's tile. Within a repeat, its value is the mean over the blocks."""
        layout, at = self._layout, item.start
        facts, is_closed = layout.facts[at], layout.is_closed(at)
        kind = layout.class_name(at)
        details = [printable(layout.ops_within(layout.ops(at), _LONGEST_LINE))]
        if is_closed and self._with_summaries:
            shapes = (
                shapes_text(layout.shapes(at, side), 1) for side in ("in_shapes", "out_shapes")
            )
            details[:0] = [
                " → ".join(filter(None, shapes)),
                _costs_text(facts.get("params"), layout.mean_macs(at)),
            ]
        value = None
        if measure := self._measure:
            copies = (
                measure.of(layout.ids[c], layout.facts[c], layout.view) for c in layout.copies[at]
            )
            if values := [each for each in copies if each is not None]:
                value = sum(values) / len(values)
                details.append(f"{_one_line(measure.name)}: {number_text(value)}" if value else "")
        name = f"{SIGNS.get(facts.get(CHANGE, ''), '')} {_name_within(layout.name(at), within)}"
        for text in facts.get(CHANGE_TEXT, ()):
            details += textwrap.wrap(shorten(printable(text), _LONGEST_REMARK), _LONGEST_LINE)
        details = list(filter(None, details))
        return Tile(at, name.removeprefix(" "), _one_line(kind), details, layout.family(at), value)

    def _arrows(self) -> Iterator[Arrow]:
        """Yield the edges, the hidden skips, and the arrows from a repeat's block to the next."""
        layout = self._layout
        carried = Carried(layout.view) if layout.view else None
        changes = layout.edge_changes()
        for (source, target), skip in layout.edges().items():
            # Ops folded into the source may change the shape, so the label is the target's input
            # shape if it has only one. Otherwise the trace tells which result the edge carries.
            arriving, shapes = layout.shapes(target, "in_shapes"), layout.shapes(source)
            if len(arriving) == 1 and layout.graph.in_degree(layout.ids[target]) == 1:
                shapes = arriving
            elif carried and (len(shapes) > 1 or layout.is_closed(source)):
                ends = (layout.ids[copy] for copy in reversed(layout.copies[source]))
                found = next(
                    filter(None, (carried.shapes(end, layout.ids[target]) for end in ends)), []
                )
                is_varied = any("*" in shape for shape in shapes) and len(shapes) == 1
                shapes = shapes if is_varied else [list(shape) for shape in found]
            has_summary = self._with_summaries and layout.is_closed(source)
            if has_summary and len(shapes) == 1 and shapes == layout.shapes(source):
                shapes = []  # A closed box already shows its only result.
            change = changes.get((source, target))
            label = SIGNS[change] if change else shapes_text(shapes, most=1)
            yield Arrow(source, target, label, skip, change=change)
        yield from (Arrow(*pair, "", True, joins=True) for pair in layout.skip_arrows())
        for repeat, cluster in self._repeats:
            ends_of = (map(layout.shown_as, edge) for edge in repeat.to_next - repeat.to_all_later)
            for source, target in sorted(set(map(tuple, ends_of))):
                yield Arrow(source, target, "", False, cluster)


def _costs_text(params: int | None, macs: int) -> str:
    count = params and (f"{rounded(params)} parameters" if params > 1 else plural(1, "parameter"))
    return ", ".join(filter(None, (count or "", macs_text(macs))))


def _one_line(text: str) -> str:
    return shorten(printable(text), _LONGEST_LINE)


def _name_within(name: str, within: str) -> str:
    """Return a name relative to its cluster. A bare number keeps its parent, as in `mlp.0`."""
    short = relative(name, within)
    short = printable(
        relative(name, within.rpartition(".")[0]) if short[:1] in "0123456789[" else short
    )
    half = _LONGEST_NAME // 2
    return short if len(short) <= _LONGEST_NAME else f"{short[: half - 1]}…{short[-half:]}"


def _tile_count(box: Box) -> int:
    return sum(map(_tile_count, box.items)) or 1
