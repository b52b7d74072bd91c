"""Tell apart nodes that have the same size and the same nodes before them.

The q, k and v projections of a block are such lookalikes. Each is described by the routes that lead
from it, up to where all of them have met again. Lookalikes are compared by a coarse description
first, and by a finer one only if that leaves a tie. So a wrong activation does not hide that one of
two projections has an activation and the other has none.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from itertools import groupby

import networkx as nx
from ubelt import group_items

from modflow.analysis.matching.wiring import Detail, Direction, Group, Route, Wiring

Description = frozenset[Hashable]
_MOST_VISITED = 400  # nodes in one description
_COMMUTATIVE = ("add", "mul")
# The descriptions, from the coarsest to the finest.
_LEVELS = (
    "given",  # the pair that the user has put the node's layer in
    "roles",  # the nodes that it leads to, and which operands it becomes on the way
    "distances",  # also how far away those are, and which weights it has
    "nonlinear",  # also where an activation lies on the way
    "labels",  # the names of the inputs and outputs that it is connected to
    "places",  # the positions of those inputs
    "names",  # the names of the ops on the way
    "upstream ops",  # all ops before it, with their arguments
    "downstream ops",  # all ops after it
)


def filtered(route: Route, detail: Detail) -> Route:
    """Return the marks of a route that are no finer than `detail`, without direct repeats."""
    return tuple(mark for mark, _ in groupby(mark for mark in route if mark[0] <= detail))


class OpHashes:
    """Hashes of the ops before and after each op. They break ties if both models run the same."""

    def __init__(self, wiring: Wiring) -> None:
        self._rows = wiring.record.operations or []
        self._labels = {
            node.row: node.label or node.place for node in wiring.nodes if node.is_input_or_output
        }

    @cached_property
    def upstream(self) -> list[int]:
        found: list[int] = []
        for at, row in enumerate(self._rows):
            reads = [(found[source], slot) for source, slot in row.reads]
            name = self._labels.get(at, row.name)
            facts = name, str(row.arguments), *(each.shape for each in row.results)
            found.append(hash((*facts, *(sorted(reads) if name in _COMMUTATIVE else reads))))
        return found

    @cached_property
    def downstream(self) -> list[int]:
        found = [0] * len(self._rows)
        for at in reversed(range(len(found))):
            row = self._rows[at]
            for place, (source, slot) in enumerate(row.reads):
                place = 0 if row.name in _COMMUTATIVE else place
                found[source] += hash((found[at], self.upstream[at], place, slot))
        return found


class Lookalikes:
    """Describes some nodes of one model, to tell them from each other.

    Args:
        pair_of: The number of the pair that each paired node is in.
    """

    def __init__(
        self, nodes: list[int], direction: Direction, pair_of: Mapping[int, int], hashes: OpHashes
    ) -> None:
        self.nodes, self._direction = nodes, direction
        self._pair_of, self._hashes = pair_of, hashes
        self._reached: dict[int, list[tuple[int, Route, int]]] = {}

    def describe(self, at: int, level: str) -> Description:
        """Return what is known of a node at one of `_LEVELS`."""
        nodes = self._direction.wiring.nodes
        node = nodes[at]
        if level == "given":
            return frozenset({node.label})
        if level.endswith("ops"):
            if node.row < 0:
                return frozenset()
            hashes = self._hashes.upstream if level == "upstream ops" else self._hashes.downstream
            first = None if node.channels is None else int(node.channels[0])
            return frozenset({(hashes[node.row], first, node.projection)})
        detail = {"nonlinear": Detail.NONLINEAR, "names": Detail.NAME}.get(level, Detail.ROLE)
        around = [(-1, route, other) for other, route in self._direction.before[at].items()]
        if at not in self._reached:
            self._reached[at] = list(self._reach(at))
        found: set[Hashable] = {("kernel", node.matrix.kernel)} if node.matrix else set()
        for distance, route, other in around + self._reached[at]:
            identity = self._pair_of.get(other) if distance < 0 else None
            found.add(
                (
                    filtered(route, detail),
                    nodes[other].key if identity is None else identity,
                    distance if level == "distances" else distance < 0,
                    nodes[other].label if level == "labels" else None,
                    nodes[other].place if level == "places" else None,
                )
            )
        return frozenset(found | (node.slots.keys() if level == "distances" else set()))

    def _reach(self, start: int) -> Iterator[tuple[int, Route, int]]:
        """Yield each node's distance, route and index, up to the nodes that all lookalikes feed."""
        direction, everyone = self._direction, sum(1 << at for at in self.nodes)
        pending, seen = deque[tuple[int, Route, int]]([(0, (), start)]), {start}
        while pending and len(seen) < _MOST_VISITED:
            distance, route, at = pending.popleft()
            for other, marks in direction.after[at].items():
                yield (step := (distance + 1, route + marks, other))
                have_met = direction.all_before[other] & everyone == everyone
                # One model may have a norm where the other has none, so look past that.
                is_near_norm = direction.wiring.nodes[other].kind == "scale" and distance < 2
                if other not in seen and (is_near_norm or not have_met):
                    seen.add(other)
                    pending.append(step)


def best_pairs(a: Lookalikes, b: Lookalikes) -> list[Group]:
    """Return the nodes that resemble each other most. More than one on a side is a tie.

    A node whose best partner prefers another is left out, or joins a tie whose sides are unequal.
    """
    groups = [(a.nodes, b.nodes)]
    for level in _LEVELS:
        decided = [group for group in groups if len(group[0]) == len(group[1]) == 1]
        groups = decided + [
            part for group in groups if group not in decided for part in _split(group, a, b, level)
        ]
    if all(len(left) == len(right) for left, right in groups):
        return groups
    even = [group for group in groups if len(group[0]) == len(group[1])]
    taken = [{at for group in even for at in group[side]} for side in (0, 1)]
    return [
        *even,
        ([x for x in a.nodes if x not in taken[0]], [x for x in b.nodes if x not in taken[1]]),
    ]


def _split(group: Group, a: Lookalikes, b: Lookalikes, level: str) -> Iterator[Group]:
    """Split a tie into smaller ones, by the description at one level."""
    left = group_items(group[0], lambda at: a.describe(at, level))
    right = group_items(group[1], lambda at: b.describe(at, level))
    for equal in [each for each in left if each in right]:
        yield left.pop(equal), right.pop(equal)
    overlap = {((0, x), (1, y)): len(x & y) / len(x | y) for x in left for y in right}
    best: dict[tuple[int, Description], float] = {}
    for ends, value in overlap.items():
        best.update({end: max(value, best.get(end, 0)) for end in ends})
    mutual = [(x, y) for (x, y), value in overlap.items() if best[x] == value == best[y]]
    for part in nx.connected_components(nx.Graph(mutual)):
        yield (
            sorted(at for side, each in part if side == 0 for at in left[each]),
            sorted(at for side, each in part if side == 1 for at in right[each]),
        )
