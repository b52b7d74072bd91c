"""Define `Front`, the position of a sweep through one wiring."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from modflow.analysis.matching.ties import filtered
from modflow.analysis.matching.wiring import Detail, Direction


class Place(NamedTuple):
    """What two nodes must share to be paired without doubt."""

    key: Hashable
    paired_before: int  # the pairs that come before the node, as a bitset


class Front:
    """Passes the nodes of a wiring in an order that follows its edges.

    Args:
        waiting: The nodes that wait for a partner. All others are passed as soon as they are met.
        pair_of: The number of the pair that each paired node is in. It grows during the sweep.

    Attributes:
        ready: The waiting nodes whose predecessors have all been passed, each with its place.
    """

    def __init__(self, direction: Direction, waiting: Iterable[int], pair_of: Mapping[int, int]):
        self.direction, self.nodes, self._pair_of = direction, direction.wiring.nodes, pair_of
        self.ready: dict[int, Place] = {}
        self._waiting = sum(1 << at for at in waiting)
        self._unpassed = [len(each) for each in direction.before]
        self._paired_before = [0] * len(self.nodes)
        self._meet([at for at, count in enumerate(self._unpassed) if not count])

    def pass_nodes(self, nodes: Iterable[int]) -> None:
        """Stop waiting for these nodes, whether they have a partner or not."""
        nodes = list(nodes)
        self._waiting &= ~sum(1 << at for at in nodes)
        self._meet([at for at in nodes if self.ready.pop(at, None)])

    def skip_to(self, node: int) -> None:
        """Leave all waiting nodes before this one without a partner."""
        before = self.direction.all_before[node] & self._waiting
        self.pass_nodes(at for at in range(before.bit_length()) if before >> at & 1)

    def next_keys(self, node: int, detail: Detail | None = None) -> frozenset[Hashable]:
        """Return the keys of the nodes that follow, and with `detail` the routes to them too."""
        return frozenset(
            (self.nodes[at].key, detail and filtered(route, detail))
            for at, route in self.direction.after[node].items()
            if not self.nodes[at].is_input_or_output
        )

    def ahead(self, depth: float) -> Iterator[tuple[int, int, Place]]:
        """Yield the waiting nodes that can be reached by skipping at most `depth` in a row.

        Each comes as the number of nodes to skip, its index, and the place that it would have.
        """
        unpassed, paired_before = dict[int, int](), dict[int, int]()
        pending = [(at, 0) for at in self.ready]
        for at, distance in pending:
            bits = paired_before.get(at, self._paired_before[at])
            if is_waiting := self._waiting >> at & 1:
                skipped = self.direction.all_before[at] & self._waiting
                yield skipped.bit_count(), at, Place(self.nodes[at].key, bits)
            for other in self.direction.after[at] if distance < depth else ():
                paired_before[other] = (
                    paired_before.get(other, self._paired_before[other]) | bits | self._bit(at)
                )
                unpassed[other] = unpassed.get(other, self._unpassed[other]) - 1
                if not unpassed[other]:
                    pending.append((other, distance + is_waiting))

    def _bit(self, node: int) -> int:
        return 1 << self._pair_of[node] if node in self._pair_of else 0

    def _meet(self, pending: list[int]) -> None:
        """Make these nodes ready if they wait, and otherwise go on to those after them."""
        while pending:
            at = pending.pop()
            if self._waiting >> at & 1:
                self.ready[at] = Place(self.nodes[at].key, self._paired_before[at])
                continue
            for other in self.direction.after[at]:
                self._paired_before[other] |= self._paired_before[at] | self._bit(at)
                self._unpassed[other] -= 1
                if not self._unpassed[other]:
                    pending.append(other)
