"""What is shown of a graph: its boxes, with each repeat standing once. The graph is not changed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import networkx as nx
from ubelt import group_items

from modflow.analysis.repeats.boxes import Box, nest
from modflow.analysis.repeats.finder import Edges, Repeat, RepeatFinder
from modflow.record import common_parts
from modflow.render import labels
from modflow.render.labels import ops_text
from modflow.views.view import View, op_names
from modflow.wording import fans

LONG = 48  # nodes; from here on, `collapse=None` shows repeats once
_LONGEST_LIST = 32  # characters of names in a repeat's heading


class Layout:
    """One graph arranged for display. Text, pictures and the page all draw from this.

    Nodes go by their position in execution order. With `every_block`, repeats are also found
    inside the later blocks of a repeat, for an output that can open those.
    """

    def __init__(
        self,
        graph: nx.DiGraph[str],
        view: View | None,
        collapse: bool | None,
        *,
        every_block: bool = False,
        title: str | None = None,
    ) -> None:
        self.graph, self.view, self.title = graph, view, title or labels.title(graph)
        self.ids = list(graph)
        self.position = {node: at for at, node in enumerate(graph)}
        self.facts: list[dict[str, Any]] = [facts for _, facts in graph.nodes(data=True)]
        modules = view.record.modules if view else []
        self.kinds = {m.path: (m.type, m.config) for m in modules if m.path and m.role != "layer"}
        self.root = nest(graph)
        if len(graph) > LONG if collapse is None else collapse:
            finder = RepeatFinder(graph, view, self.kinds)
            self.root.items = finder.fold(self.root.items, every_block=every_block)

        # For each shown node, by position: all that it stands for, and the repeats around it.
        self.copies: dict[int, list[int]] = {}
        self.around: dict[int, tuple[Repeat, ...]] = {}
        self._collect(self.root.items, ())
        self._shown_as = {copy: at for at, copies in self.copies.items() for copy in copies}
        self._boxes_around: dict[int, tuple[Box, ...]] = {}
        self._index(self.root.items, ())

    def edges(self) -> dict[tuple[int, int], bool]:
        """The edges between shown nodes, and whether each is a skip.

        Those from one block of a repeat to another are in its `remarks` instead.
        """
        found: dict[tuple[int, int], bool] = {}
        for source, target, skip in self.graph.edges(data="skip", default=False):
            pair = self.position[source], self.position[target]
            if not isinstance(self.hidden_by(*pair), Repeat):
                shown = self._shown_as[pair[0]], self._shown_as[pair[1]]
                found[shown] = found.get(shown, True) and bool(skip)
        return found

    def hidden_by(self, source: int, target: int) -> Box | None:
        """The innermost box that hides this edge while it is closed.

        A closed module hides all edges inside it. A closed repeat shows its first block, and hides
        the edges that touch a later one.
        """
        hiding: Box | None = None
        for box in self._boxes_around[source]:
            if not box.start <= target < box.end:
                break
            if isinstance(box, Repeat):
                if max(source, target) >= box.start + box.size:
                    hiding = box
            elif len(box.items) > 1:
                hiding = box
        return hiding

    def is_closed(self, position: int) -> bool:
        """Whether a node stands for a module with layers inside it."""
        view, node = self.view, self.ids[position]
        if view is None or node not in view.call:
            return False
        return view.record.module_of(view.call[node]).role == "container"

    def shown_as(self, position: int) -> int:
        return self._shown_as[position]

    def shapes(self, position: int, which: str = "out_shapes") -> list[list[object]]:
        """A shown node's shapes, with `*` where the blocks of a repeat differ."""
        variants = {tuple(self.facts[copy].get(which, ())) for copy in self.copies[position]}
        shapes: list[list[object]] = [list(s) for s in self.facts[position].get(which, ())]
        for variant in variants if len(variants) > 1 else ():
            for shape, other in zip(shapes, variant, strict=False):
                shape[:] = [a if a == b else "*" for a, b in zip(shape, other, strict=False)]
        return shapes

    def ops(self, position: int) -> list[str]:
        """A shown node's ops, without those that only the first block hosts, such as a mask's."""
        ops: list[str] = self.facts[position].get("ops", [])
        if not self.around[position]:
            return ops
        left = Counter(self.facts[position + self.around[position][0].size].get("ops", ()))
        kept = []
        for name in reversed(ops):
            if left[name]:
                left[name] -= 1
                kept.append(name)
        return kept[::-1]

    def brief(self, ops: list[str]) -> str:
        """Ops as text, without those that only rearrange values if there are many."""
        return ops_text(ops, self.view.record.rearranging if self.view else ())

    def params(self, start: int, end: int) -> int:
        """The parameters of a stretch of nodes, each tensor once."""
        if self.view is None:
            return sum(facts.get("params", 0) for facts in self.facts[start:end])
        return self.view.record.count(set().union(*map(self.view.weights, self.ids[start:end])))[0]

    def macs(self, start: int, end: int) -> int:
        return sum(facts.get("macs") or 0 for facts in self.facts[start:end])

    def mean_macs(self, position: int) -> int:
        """A shown node's multiply-adds; in a repeat whose blocks differ, their mean."""
        copies = self.copies[position]
        return sum(self.facts[copy].get("macs") or 0 for copy in copies) // len(copies)

    def type_of(self, box: Box) -> str:
        if box.items:
            return self.kinds.get(box.path, ("",))[0]
        return str(self.facts[box.start].get("type", ""))

    def name(self, position: int, within: str = "") -> str:
        return relative(str(self.ids[position]), within)

    def heading(self, repeat: Repeat) -> tuple[str, str]:
        """A repeat's name, as in `layers.[0-79]`, and its count with the blocks' types."""
        types = dict.fromkeys(self.type_of(_outermost_named(item)) for item in repeat.blocks[0])
        paths = [_outermost_named(item).path for block in repeat.blocks for item in block]
        return _ranges(paths), f"{len(repeat.blocks)} × {' + '.join(filter(None, types))}".rstrip()

    def prefix(self, repeat: Repeat) -> str:
        """The path that the names inside a repeat go without."""
        first = repeat.blocks[0]
        if len(first) == 1 and first[0].items:
            return first[0].path
        parents = {item.path.rpartition(".")[0] for item in first}
        return parents.pop() if len(parents) == 1 else ""

    def remarks(self, repeat: Repeat, *, between_blocks: bool = True) -> list[str]:
        """The connections that one block cannot show."""
        prefix = self.prefix(repeat)

        def phrases(edges: Edges, template: str) -> Iterator[str]:
            for sources, common in fans(sorted(edges)):
                ends = (", ".join(self.name(at, prefix) for at in end) for end in (sources, common))
                yield template.format(*ends)

        remarks = [] if repeat.to_next else ["side by side"]
        first, second = ([item.path for item in block] for block in repeat.blocks[:2])
        if first == second:
            remarks.append("the same layers each time")
        if between_blocks:
            remarks += phrases(repeat.to_next - repeat.to_all_later, "{} → {} of the next")
        remarks += phrases(repeat.to_all_later, "{} → {} of all later ones")
        remarks += phrases(repeat.into_each, "{} → {} of each")
        remarks += phrases(repeat.out_of_each, "{} of each → {}")
        if repeat.epilogue and self.view:
            remarks.append(f"then {ops_text(op_names(self.view.record, repeat.epilogue))}")
        return remarks

    def _collect(self, items: Iterable[Box], around: tuple[Repeat, ...]) -> None:
        for item in items:
            if item.items:
                self._collect(item.items, (*around, item) if isinstance(item, Repeat) else around)
                continue
            copies = [item.start]
            for repeat in around:
                shifts = range(0, repeat.end - repeat.start, repeat.size)
                copies = [copy + shift for copy in copies for shift in shifts]
            self.copies[item.start], self.around[item.start] = copies, around

    def _index(self, items: Iterable[Box], around: tuple[Box, ...]) -> None:
        for item in items:
            if not item.items:
                self._boxes_around[item.start] = around
                continue
            inner = (*around, item)
            self._index(item.items, inner)
            if isinstance(item, Repeat):
                later = range(item.start + item.size, item.end)
                self._boxes_around.update(dict.fromkeys(later, inner))
                for block in item.others:
                    self._index(block, inner)


def relative(name: str, within: str) -> str:
    return name.removeprefix(within + ".") if within else name


def _outermost_named(box: Box) -> Box:
    """Of `convs` that holds only `convs.3` in this stretch, the latter."""
    while len(box.items) == 1 and not re.search(r"\d$", box.path):
        box = box.items[0]
    return box


def _ranges(paths: list[str]) -> str:
    """Name many paths at once. The last number of each is the one that counts up."""
    parsed = [re.fullmatch(r"(.*?)(\d*)(\D*)", path, re.DOTALL) for path in dict.fromkeys(paths)]
    parts = [match.groups() for match in parsed if match]
    names = []
    for (head, tail), group in group_items(parts, lambda part: (part[0], part[2])).items():
        digits = [part[1] for part in group]
        steps = {int(b) - int(a) for a, b in pairwise(digits) if a and b}
        if len(digits) == 1:
            names.append(head + digits[0] + tail)
        elif steps in ({1}, {-1}):
            names.append(f"{head}[{digits[0]}-{digits[-1]}]{tail}")
        else:
            listed = digits if len(digits) <= 3 else [*digits[:2], "…", digits[-1]]
            names.append(f"{head}[{','.join(listed)}]{tail}")
    if len(names) == 1:
        return names[0]
    parent = ".".join(common_parts(*(name.rpartition(".")[0] for name in names)))
    short = [relative(name, parent) for name in names]
    listed = short if len(", ".join(short)) <= _LONGEST_LIST else [short[0], "…"]
    return f"{parent}.({', '.join(listed)})" if parent else ", ".join(listed)
