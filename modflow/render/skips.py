"""Name the hidden skips of a layout, in a way that is true for every block of a repeat.

A repeat shows only its first block, whose skip may start at `stem`. In the later blocks the same op
may take `stem` again, or the result of the block before, or something else. So the source of each
block's skip is looked up, and the name says which of these holds:

    for block in blocks: h = block(h) + stem_result     add ← stem
    for block in blocks: h = block(h) + h               add ← block input
    for block in blocks: p, h = h, block(h) + p         add ← fc of 2 blocks earlier
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

import networkx as nx

from modflow.analysis.repeats.finder import Edges, Repeat
from modflow.render.labels import relative
from modflow.views.joins import Skip, hidden_skips
from modflow.views.view import View

MOST_SOURCES = 3  # Of a join with more skips, as in a DenseNet, only the nearest is shown.
_BLOCK_INPUT = "block input"


class ShownSkips:
    """The hidden skips of one graph. As in `Layout`, a node is known by its position.

    If the user has removed nodes or edges, a skip is left out unless both of its ends are still
    there and connected.

    Args:
        around: The repeats around each shown node, outermost first.
        prefix: Returns the path that is cut from the names inside a repeat.
    """

    def __init__(
        self,
        graph: nx.DiGraph[str],
        view: View | None,
        position: Mapping[str, int],
        around: Mapping[int, tuple[Repeat, ...]],
        prefix: Callable[[Repeat], str],
    ) -> None:
        self._graph, self._ids, self._position = graph, list(graph), position
        self._around, self._prefix = around, prefix
        self._into: dict[int, list[Skip]] = {}  # The skips that join in each node.
        for skip in _remaining(graph, view) if view else ():
            self._into.setdefault(position[skip.target], []).append(skip)
        self._by_step = {skip.step: skip for skips in self._into.values() for skip in skips}

    def pairs(self, shown_as: Callable[[int], int]) -> Iterator[tuple[int, int]]:
        """Yield the source and the target of each skip that a picture draws."""
        for target, skips in self._into.items():
            shown = shown_as(target)
            epilogues = {step for repeat in self._around[shown] for step in repeat.epilogue}
            for skip in skips:
                if shown in self._into or skip.step in epilogues:
                    drawn = skip.sources[-1 if len(skip.sources) > MOST_SOURCES else 0 :]
                    yield from ((self._position[source], target) for source in drawn)

    def are_too_many(self) -> bool:
        """Return whether `pairs` leaves out some sources of a shown node's join."""
        shown = (skip for at in self._around for skip in self._into.get(at, ()))
        return any(len(skip.sources) > MOST_SOURCES for skip in shown)

    def named(self, target: int, within: str) -> Iterator[tuple[int | None, str]]:
        """Yield each skip of a shown node as the index of its op and a text for its sources."""
        for number, skip in enumerate(self._into.get(target, ())):
            names = (self._name(target, number, at, within) for at in range(len(skip.sources)))
            yield skip.op, _listed(names)

    def joined_by(self, steps: Iterable[int]) -> str:
        """Return " ← " and the sources if one of these op steps joins a skip, or else ""."""
        found = [self._by_step[step] for step in steps if step in self._by_step]
        return f" ← {_listed(x for skip in found for x in skip.sources)}" if found else ""

    def into_each(self, repeat: Repeat, *, with_joining_ops: bool) -> Edges:
        """Return the connections from outside a repeat that all its later blocks have as skips.

        A decoder's cross-attention is an example. The encoder feeds it in every block, but the
        reduction keeps at most the first of those edges.

        Args:
            with_joining_ops: Whether to include those that are a skip in the first block too.
        """

        def skips_into(target: int) -> set[str]:
            return {source for skip in self._into.get(target, ()) for source in skip.sources}

        found = set()
        for at in range(repeat.start, repeat.start + repeat.size):
            sources = skips_into(at) if with_joining_ops else set()
            sources.update(self._graph.pred[self._ids[at]])
            sources.intersection_update(*map(skips_into, _in_each_block(repeat, at)[1:]))
            found |= {(self._position[source], at) for source in sources}
        return {(source, at) for source, at in found if source < repeat.start}

    def from_further_back(self, repeat: Repeat) -> Iterator[str]:
        """Yield a phrase for each skip into a repeat's first block that the others do not share."""
        for target in range(repeat.start, repeat.start + repeat.size):
            for number, skip in enumerate(self._into.get(target, ())):
                for at in range(len(skip.sources))[-MOST_SOURCES:]:
                    name = self._name_in(repeat, target, number, at)
                    if name not in (None, _BLOCK_INPUT):
                        yield f"{name} → {relative(skip.target, self._prefix(repeat))}"

    def _name(self, target: int, number: int, at: int, within: str) -> str:
        """Name source number `at` of a node's skip `number`, without the leading path `within`."""
        source = self._into[target][number].sources[at]
        for repeat in reversed(self._around[target]):
            if name := self._name_in(repeat, target, number, at):
                return name
            if self._position[source] >= repeat.start:
                is_within = not within or source.startswith(f"{within}.")
                return relative(source, within if is_within else self._prefix(repeat))
        return relative(source, within)

    def _name_in(self, repeat: Repeat, target: int, number: int, at: int) -> str | None:
        """Describe a source that differs between the blocks, or return None if its name will do.

        The name will do for a source in the same block, and for one that all blocks share.
        """
        skip = self._into[target][number]
        first = self._position[skip.sources[at]]
        if first >= repeat.start:
            return None
        sources = []
        for copy in _in_each_block(repeat, target):
            twins = self._into.get(copy, [])[number:]
            if not twins:
                return f"{skip.sources[at]} in the first block"
            # The sources are counted from the nearest, since a later block may have more.
            sources.append(self._position[twins[0].sources[at - len(skip.sources) :][0]])
        if set(sources) == {first}:
            return None
        inside = [x - n * repeat.size for n, x in enumerate(sources) if x >= repeat.start]
        back, offset = divmod(inside[0] - repeat.start, repeat.size) if inside else (0, 0)
        if len(set(inside)) != 1 or len(inside) != len(sources) + back:
            return f"{skip.sources[at]} in the first block"
        if back == -1 and any(repeat.start + offset == source for source, _ in repeat.to_next):
            return _BLOCK_INPUT
        name = relative(self._ids[repeat.start + offset], self._prefix(repeat))
        return (
            f"{name} of the previous block" if back == -1 else f"{name} of {-back} blocks earlier"
        )


def _in_each_block(repeat: Repeat, position: int) -> range:
    """Return the positions of a node of the first block and of its twins in the other blocks."""
    return range(position, repeat.end, repeat.size)


def _listed(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    if len(unique) > MOST_SOURCES:
        unique = [unique[-1], f"{len(unique) - 1} more"]
    return " & ".join(unique)


def _remaining(graph: nx.DiGraph[str], view: View) -> Iterator[Skip]:
    """Yield the view's skips, with only the sources that the user's edits have left connected."""
    lost_an_edge = any(
        a in graph and b in graph and not graph.has_edge(a, b) for a, b in view.edges
    )
    for skip in (skip for skip in hidden_skips(view) if skip.target in graph):
        if sources := tuple(
            source
            for source in skip.sources
            if source in graph and (not lost_an_edge or nx.has_path(graph, source, skip.target))
        ):
            yield skip._replace(sources=sources)
