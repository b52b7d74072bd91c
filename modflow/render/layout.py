"""Which nodes of a graph are shown, nested in their modules, with each repeat shown once.

A repeat is a series of blocks that are alike, such as `layers.0` to `layers.79`. Only its first
block is shown, under the heading `layers.[0-79]`, and the shown `layers.0.mlp` stands for the `mlp`
of all 80 blocks. Those 80 nodes are called its copies. Connections that one block cannot show
become remarks, such as "mlp → attn of the next".

A layout has no coordinates: the text, the pictures and the page each position it in their own way.
The graph is not changed.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

import networkx as nx
from ubelt import group_items

from modflow.analysis.repeats.boxes import Box, nest
from modflow.analysis.repeats.finder import Edges, Repeat, RepeatFinder
from modflow.record import common_parts
from modflow.render import labels
from modflow.render.labels import ops_text, relative
from modflow.render.skips import ShownSkips
from modflow.views.view import View, op_groups
from modflow.wording import fans

LONG = 48  # With `collapse=None`, a graph of more nodes than this shows each repeat once.
_LONGEST_LIST = 32  # A repeat's heading lists its modules' names up to this many characters.


class Layout:
    """The boxes and edges to show for one graph. A node is known by its position in the graph.

    Args:
        view: The trace behind the graph, or None if networkx has dropped it.
        collapse: Whether to show each repeat once. None does so only for a long graph.
        every_block: Whether to look for repeats inside a repeat's later blocks too, for an output
            in which the reader can open those.
        title: A title to use instead of the graph's own.
        skips: Whether to show skip connections. In an unreduced graph those are the edges with
            `skip=True`, and in a reduced graph they come from `hidden_skips`.
    """

    def __init__(
        self,
        graph: nx.DiGraph[str],
        view: View | None,
        collapse: bool | None,
        *,
        every_block: bool = False,
        title: str | None = None,
        skips: bool = True,
    ) -> None:
        self.shows_skips = skips
        self.graph, self.view, self.title = graph, view, title or labels.title(graph)
        self.ids = list(graph)
        self.position = {node: at for at, node in enumerate(graph)}
        self.facts: list[dict[str, Any]] = [facts for _, facts in graph.nodes(data=True)]
        modules = view.record.modules if view else []
        # The type and configuration of each module that is not a layer, by path.
        self.kinds = {m.path: (m.type, m.config) for m in modules if m.path and m.role != "layer"}
        self.kinds |= graph.graph.get(labels.MODULE_TYPES, {})
        self.root = nest(graph)
        if len(graph) > LONG if collapse is None else collapse:
            finder = RepeatFinder(graph, view, self.kinds)
            self.root.items = finder.fold(self.root.items, every_block=every_block)

        # For each shown node: the nodes that it stands for, itself first, and the repeats around
        # it, outermost first.
        self.copies: dict[int, list[int]] = {}
        self.around: dict[int, tuple[Repeat, ...]] = {}
        self._find_copies(self.root.items, ())
        self._shown_as = {copy: at for at, copies in self.copies.items() for copy in copies}
        self._boxes_around: dict[int, tuple[Box, ...]] = {}
        self._find_boxes_around(self.root.items, ())

    def edges(self) -> dict[tuple[int, int], bool]:
        """Return the edges between shown nodes, each with whether it is a skip.

        Edges from one block of a repeat to another are left out, and `remarks` describes them.
        """
        found: dict[tuple[int, int], bool] = {}
        for source, target, skip in self.graph.edges(data="skip", default=False):
            pair = self.position[source], self.position[target]
            if (self.shows_skips or not skip) and not isinstance(self.hidden_by(*pair), Repeat):
                shown = self._shown_as[pair[0]], self._shown_as[pair[1]]
                found[shown] = found.get(shown, True) and bool(skip)
        return found

    @cached_property
    def skips(self) -> ShownSkips:
        """The skips that the reduction hides, as this layout shows them."""
        return ShownSkips(self.graph, self.view, self.position, self.around, self.prefix)

    def skip_arrows(self) -> list[tuple[int, int]]:
        """Return the skips that reduction hides, as pairs of shown nodes.

        Each leads from the node at which it branches off to the node in which the paths join.
        """
        pairs = self.skips.pairs(self.shown_as) if self.shows_skips else ()
        shown = (pair for pair in pairs if not isinstance(self.hidden_by(*pair), Repeat))
        return list(dict.fromkeys((self._shown_as[a], self._shown_as[b]) for a, b in shown))

    def edge_changes(self) -> dict[tuple[int, int], str]:
        """Return "added" or "removed" for each shown edge of a diff that only one model has."""
        return {
            (self._shown_as[self.position[source]], self._shown_as[self.position[target]]): change
            for source, target, change in self.graph.edges(data=labels.CHANGE, default="")
            if change
        }

    def family(self, position: int) -> labels.Family:
        facts = self.facts[position]
        is_module = self.is_closed(position) and labels.CHANGE not in facts
        return labels.MODULE if is_module else labels.family(facts)

    def hidden_by(self, source: int, target: int) -> Box | None:
        """Return the innermost box that hides an edge while that box is closed, or None.

        A closed module hides all edges inside it. A closed repeat shows its first block, and hides
        the edges inside it that touch a later block.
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
        """Return whether a node stands for a whole module with layers inside it."""
        view, node = self.view, self.ids[position]
        if view is None or node not in view.call:
            return labels.IS_CLOSED in self.facts[position]
        return view.record.module_of(view.call[node]).role == "container"

    def shown_as(self, position: int) -> int:
        """Return the position of the shown node that stands for the node at `position`."""
        return self._shown_as[position]

    def shapes(self, position: int, which: str = "out_shapes") -> list[list[object]]:
        """Return a shown node's shapes, with `*` for each size that differs among its copies.

        `which` is the node attribute to read: "in_shapes" or "out_shapes".
        """
        variants = {tuple(self.facts[copy].get(which, ())) for copy in self.copies[position]}
        shapes: list[list[object]] = [list(s) for s in self.facts[position].get(which, ())]
        for variant in variants if len(variants) > 1 else ():
            for shape, other in zip(shapes, variant, strict=False):
                shape[:] = [a if a == b else "*" for a, b in zip(shape, other, strict=False)]
        return shapes

    def ops(self, position: int) -> list[str]:
        """Return the ops folded into a shown node."""
        return list(self._ops(position).values())

    def ops_with_skips(self, position: int, within: str = "") -> list[str]:
        """Return `ops`, where each that joins a hidden skip names its source: `add ← bn1`.

        If the node itself joins one, the list starts with `skip ← bn1`. The path `within` is cut
        from the names.
        """
        ops = self._ops(position)
        own = []
        for op, text in self.skips.named(position, within) if self.shows_skips else ():
            if op is None:
                own.append(f"skip ← {text}")
            elif op in ops:
                ops[op] += f" & {text}" if "←" in ops[op] else f" ← {text}"
        return [*own, *ops.values()]

    def _ops(self, position: int) -> dict[int, str]:
        """Return the ops to show for a node, by their index in its attribute `ops`.

        In a repeat, ops that the second block lacks are left out. One-time work such as preparing a
        mask is often folded into the first block, and would seem to run in each.
        """
        ops = dict(enumerate(self.facts[position].get("ops", [])))
        if self.around[position]:
            left = Counter(self.facts[position + self.around[position][0].size].get("ops", ()))
            for at, name in reversed(list(ops.items())):
                left[name] -= 1
                if left[name] < 0:
                    del ops[at]
        return ops

    def brief_ops_texts(self, ops: list[str]) -> list[str]:
        """Return ever shorter texts for these ops, as `labels.brief_ops_texts` does."""
        return labels.brief_ops_texts(ops, self.view.record.rearranging if self.view else ())

    def ops_within(self, ops: list[str], most: int) -> str:
        """Return the fullest text for these ops that has at most `most` characters."""
        return next((text for text in self.brief_ops_texts(ops) if len(text) <= most), "")

    def params(self, start: int, end: int) -> int:
        """Count the parameters of the nodes from `start` up to `end`, with shared ones once."""
        if self.view is None:
            return sum(facts.get("params", 0) for facts in self.facts[start:end])
        return self.view.record.count(set().union(*map(self.view.weights, self.ids[start:end])))[0]

    def macs(self, start: int, end: int) -> int:
        return sum(facts.get("macs") or 0 for facts in self.facts[start:end])

    def mean_macs(self, position: int) -> int:
        """Return the multiply-adds of a shown node, as the mean over its copies."""
        copies = self.copies[position]
        return sum(self.facts[copy].get("macs") or 0 for copy in copies) // len(copies)

    def class_name(self, position: int) -> str:
        """Return the class to show for a node. The name of an input, output or op says it all."""
        facts = self.facts[position]
        return "" if facts.get("kind") in ("input", "output", "op") else str(facts.get("type", ""))

    def type_of(self, box: Box) -> str:
        """Return the class name of a box's module, or the type of its single node."""
        if box.items:
            return self.kinds.get(box.path, ("",))[0]
        return str(self.facts[box.start].get("type", ""))

    def name(self, position: int, within: str = "") -> str:
        return relative(str(self.ids[position]), within)

    def heading(self, repeat: Repeat) -> tuple[str, str]:
        """Return a repeat's name and its count, such as `layers.[0-79]` and `80 × Block`."""
        counts = Counter(self.type_of(_outermost_named(item)) for item in repeat.blocks[0])
        types = [name if n == 1 else f"{n} {name}" for name, n in counts.items() if name]
        paths = [_outermost_named(item).path for block in repeat.blocks for item in block]
        return _name_as_ranges(paths), f"{len(repeat.blocks)} × {' + '.join(types)}".rstrip()

    def prefix(self, repeat: Repeat) -> str:
        """Return the path to strip from the names inside a repeat, such as `layers.0`."""
        first = repeat.blocks[0]
        if len(first) == 1 and first[0].items:
            return first[0].path
        parents = {item.path.rpartition(".")[0] for item in first}
        return parents.pop() if len(parents) == 1 else ""

    def remarks(self, repeat: Repeat, *, between_blocks: bool = True) -> list[str]:
        """Return phrases for the connections and ops that a repeat's first block cannot show.

        With `between_blocks=False`, edges to just the next block are left out, for a picture, which
        draws them as arrows. A picture does not name skips beside their ops, so it gets phrases for
        those that enter every block.
        """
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
        into_each = self.skips.into_each(repeat, with_joining_ops=not between_blocks)
        remarks += phrases(repeat.into_each | into_each, "{} → {} of each")
        if self.shows_skips and not between_blocks:
            remarks += self.skips.from_further_back(repeat)
        remarks += phrases(repeat.out_of_each, "{} of each → {}")
        if repeat.epilogue and self.view:
            ops = [
                name + (self.skips.joined_by(steps) if self.shows_skips else "")
                for name, steps in op_groups(self.view.record, repeat.epilogue)
            ]
            remarks.append(f"then {ops_text(ops)}")
        return remarks

    def _find_copies(self, items: Iterable[Box], around: tuple[Repeat, ...]) -> None:
        """Fill in `copies` and `around` for the nodes in these boxes."""
        for item in items:
            if item.items:
                self._find_copies(
                    item.items, (*around, item) if isinstance(item, Repeat) else around
                )
                continue
            copies = [item.start]
            for repeat in around:
                shifts = range(0, repeat.end - repeat.start, repeat.size)
                copies = [copy + shift for copy in copies for shift in shifts]
            self.copies[item.start], self.around[item.start] = copies, around

    def _find_boxes_around(self, items: Iterable[Box], around: tuple[Box, ...]) -> None:
        """Note the boxes around every node, including those in a repeat's later blocks."""
        for item in items:
            if not item.items:
                self._boxes_around[item.start] = around
                continue
            inner = (*around, item)
            self._find_boxes_around(item.items, inner)
            if isinstance(item, Repeat):
                later = range(item.start + item.size, item.end)
                self._boxes_around.update(dict.fromkeys(later, inner))
                for block in item.others:
                    self._find_boxes_around(block, inner)


def _outermost_named(box: Box) -> Box:
    """Return the box that names a block: `convs.3`, if the box `convs` holds nothing else.

    Boxes with a single item are unwrapped until a path ends in a number.
    """
    while len(box.items) == 1 and not re.search(r"\d$", box.path):
        box = box.items[0]
    return box


def _name_as_ranges(paths: list[str]) -> str:
    """Return one short name for many paths, by the last number in each.

    For example, `h.0`, `h.1` and `h.2` give `h.[0-2]`, and `h.0`, `h.2` and `h.4` give `h.[0,2,4]`.
    """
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
