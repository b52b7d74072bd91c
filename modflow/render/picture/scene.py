"""A layout as the things that a picture is made of: tiles, clusters around them, and arrows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ubelt import group_items

from modflow.analysis.repeats.boxes import Box
from modflow.analysis.repeats.finder import Repeat
from modflow.render.labels import Family, family, title
from modflow.render.layout import Layout, relative
from modflow.wording import plural, shapes_text, shorten

_LONGEST_LINE = 36
_MERE_LISTS = ("Sequential", "ModuleList", "ModuleDict")


@dataclass
class Tile:
    key: int
    name: str
    type: str
    detail: str
    family: Family


@dataclass
class Cluster:
    name: str
    type: str
    is_repeat: bool = False
    remarks: list[str] = field(default_factory=list)
    content: list[Tile | Cluster] = field(default_factory=list)


@dataclass
class Arrow:
    source: int
    target: int
    label: str
    skip: bool
    to_next_block: bool = False


class Scene:
    def __init__(self, layout: Layout, most_tiles: int | None = None) -> None:
        """Where there would be more than `most_tiles`, the innermost modules are drawn closed."""
        self._layout = layout
        self._closed_below = 0
        while True:
            self._tile_of: dict[int, int] = {}
            self._closed: set[int] = set()
            self._repeats: list[Repeat] = []
            self.content = list(self._place(layout.root.items, ""))
            self.size = len(set(self._tile_of.values()))
            is_last = self._closed_below >= _height(layout.root) - 1
            if most_tiles is None or self.size <= most_tiles or is_last:
                break
            self._closed_below += 1
        self.arrows = list(self._arrows())
        self.points: list[int] = []
        self.title = title(layout.graph)
        self.notes = [f"note: {note}" for note in layout.graph.graph.get("notes", ())]
        if self._closed:
            self.notes.append("The innermost modules are drawn closed; collapse=True opens them.")

    def bundle(self) -> None:
        """Where several tiles all feed the same several others, let the arrows meet in a point."""
        plain = [arrow for arrow in self.arrows if not arrow.skip and not arrow.to_next_block]
        leaving = group_items(plain, lambda arrow: arrow.source)
        alike = group_items(leaving, lambda tile: tuple(sorted(a.target for a in leaving[tile])))
        for targets, sources in alike.items():
            if len(sources) * len(targets) > len(sources) + len(targets):
                self.points.append(point := len(self._layout.ids) + len(self.points))
                bundled = {id(arrow) for source in sources for arrow in leaving[source]}
                self.arrows = [arrow for arrow in self.arrows if id(arrow) not in bundled]
                self.arrows += [replace(leaving[source][0], target=point) for source in sources]
                self.arrows += [Arrow(point, target, "", False) for target in targets]

    def _place(self, items: list[Box], within: str) -> Iterator[Tile | Cluster]:
        layout = self._layout
        for item in items:
            if isinstance(item, Repeat):
                self._repeats.append(item)
                name, count = layout.heading(item)
                times, _, types = count.partition("×")
                params = plural(layout.params(item.start, item.end), "parameter")
                remarks = [types.strip(), params, *layout.remarks(item, between_blocks=False)]
                cluster = Cluster(
                    _short(name, within), f"{times}×", True, list(filter(None, remarks))
                )
                is_one_module = len(item.items) == 1 and item.items[0].path == layout.prefix(item)
                inner = item.items[0].items if is_one_module else item.items
                cluster.content = list(self._place(inner, layout.prefix(item) or within))
                yield cluster
            elif len(item.items) == 1:  # a cluster around one thing says nothing
                yield from self._place(item.items, within)
            elif item.items and _height(item) > self._closed_below:
                content = list(self._place(item.items, item.path))
                kind = "" if layout.type_of(item) in _MERE_LISTS else layout.type_of(item)
                yield Cluster(_short(item.path, within), kind, content=content)
            else:
                yield self._tile(item, within)

    def _tile(self, item: Box, within: str) -> Tile:
        layout = self._layout
        shown = (at for at in range(item.start, item.end) if at in layout.copies)
        self._tile_of.update(dict.fromkeys(shown, item.start))
        if item.items:
            self._closed.add(item.start)
            size = plural(item.end - item.start, "layer")
            largest = max(layout.facts[item.start : item.end], key=lambda f: f.get("params", 0))
            name = _short(item.path, within)
            return Tile(item.start, name, layout.type_of(item), size, family(largest))
        facts = layout.facts[item.start]
        kind = "" if facts.get("kind") in ("input", "output", "op") else layout.type_of(item)
        detail = shorten(layout.brief(layout.ops(item.start)), _LONGEST_LINE)
        return Tile(
            item.start, _short(layout.name(item.start), within), kind, detail, family(facts)
        )

    def _arrows(self) -> Iterator[Arrow]:
        layout, tile_of = self._layout, self._tile_of
        arrows: dict[tuple[int, int], Arrow] = {}
        for (source, target), skip in layout.edges().items():
            pair = tile_of[source], tile_of[target]
            if pair[0] != pair[1] or pair[0] not in self._closed:
                # What arrives, where that is clear: the source's ops may have changed the shape.
                arriving = layout.shapes(target, "in_shapes")
                is_clear = len(arriving) == 1 and layout.graph.in_degree(layout.ids[target]) == 1
                label = shapes_text(arriving if is_clear else layout.shapes(source), most=1)
                arrows.setdefault(pair, Arrow(*pair, label, skip)).skip &= skip
        yield from arrows.values()
        for repeat in self._repeats:
            ends = (map(layout.shown_as, edge) for edge in repeat.to_next - repeat.to_all_later)
            for source, target in sorted({(tile_of[a], tile_of[b]) for a, b in ends}):
                yield Arrow(source, target, "next", False, to_next_block=True)


def _short(name: str, within: str) -> str:
    """The name inside its cluster. A bare number keeps its parent: `mlp.0`."""
    short = relative(name, within)
    return relative(name, within.rpartition(".")[0]) if short[:1].isdigit() else short


def _height(box: Box) -> int:
    """How many clusters lie within each other here."""
    return (len(box.items) > 1) + max(map(_height, box.items), default=0)
