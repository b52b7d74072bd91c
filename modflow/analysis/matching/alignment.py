"""Pair the nodes of two wirings.

A sweep visits both graphs in topological order. It pairs two nodes if their weights have the same
size, their paired ancestors correspond, and a successor has the same size. An extra node stops both
the forward and the backward sweep. A third sweep pairs the rest, skipping as few nodes as it can.

    a:  conv  norm        head       forwards: conv;  backwards: head
    b:  conv  norm  gate  head       the last sweep pairs the norms, and skips the gate

Tables, and whatever else does not depend on the input, are paired last, by the nodes they feed.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from ubelt import group_items

from modflow.analysis.matching.fronts import Front, Place
from modflow.analysis.matching.ties import Lookalikes, OpHashes, best_pairs, filtered
from modflow.analysis.matching.wiring import Detail, Direction, Group, Wiring

# What a doubtful pair costs, in skipped nodes.
_COST_IF_SUCCESSORS_DIFFER, _COST_IF_ANCESTORS_DIFFER = 2.5, 1.5


class _Sweep(NamedTuple):
    forward: bool
    skips: bool = False
    detail: Detail | None = None  # how closely the routes to the next nodes must agree
    is_eager: bool = False  # whether to pair two nodes whatever follows them


_FROM_INPUTS = (_Sweep(True), _Sweep(False), _Sweep(True, skips=True))
# Where equal layers follow each other, their order alone does not say which one is extra.
_OTHER_PLANS = (
    (_Sweep(True, detail=Detail.NAME), _Sweep(False, detail=Detail.NAME), *_FROM_INPUTS),
    (_Sweep(False), _Sweep(True), _Sweep(False, skips=True)),
    (_Sweep(True, skips=True, is_eager=True),),
    (_Sweep(False, skips=True, is_eager=True),),
)


@dataclass
class Alignment:
    """The paired nodes of two wirings.

    Attributes:
        pairs: One node on each side, or else a projection whose rows could not be followed,
            against several. Within a choice, the nodes are paired in execution order.
        choices: The nodes that could be paired in more than one way.
        could_shift: Whether leaving other nodes of a repeated kind unpaired would fit as well.
    """

    pairs: list[Group] = field(default_factory=list)
    choices: list[Group] = field(default_factory=list)
    could_shift: bool = False


def align(a: Wiring, b: Wiring, given: Sequence[Group] = ()) -> Alignment:
    """Pair the nodes of two wirings, starting from the pairs in `given`."""
    hashes = OpHashes(a), OpHashes(b)
    attempts = [_Aligner((a, b), hashes, given).run(_FROM_INPUTS)]
    if attempts[0].has_spare_lookalike():
        attempts += [_Aligner((a, b), hashes, given).run(plan) for plan in _OTHER_PLANS]
    scores = [attempt.score() for attempt in attempts] if attempts[1:] else [(0, 0)]
    best, *rivals = (x for x, score in zip(attempts, scores, strict=True) if score == max(scores))
    best.found.could_shift = any(
        rival.unambiguous_pairs() != best.unambiguous_pairs() for rival in rivals
    )
    return best.found


class _Aligner:
    def __init__(
        self,
        wirings: tuple[Wiring, Wiring],
        hashes: tuple[OpHashes, OpHashes],
        given: Sequence[Group],
    ) -> None:
        self.found, self._wirings, self._hashes = Alignment(), wirings, hashes
        self._pair_of: tuple[dict[int, int], dict[int, int]] = ({}, {})
        self._fronts: list[Front] = []
        self._keys = [Counter(node.key for node in wiring.nodes) for wiring in wirings]
        for group in given:
            self._pair(group)

    def run(self, plan: Sequence[_Sweep]) -> _Aligner:
        for sweep in plan:
            self._sweep(sweep, reads_input=True)
        self._sweep(_Sweep(False, skips=True), reads_input=False)
        return self

    def has_spare_lookalike(self) -> bool:
        """Tell whether a node without a partner has the size of one that has a partner."""
        for wiring, paired in zip(self._wirings, self._pair_of, strict=True):
            keys = {wiring.nodes[at].key for at in paired}
            if any(node.key in keys and at not in paired for at, node in enumerate(wiring.nodes)):
                return True
        return False

    def score(self) -> tuple[int, int]:
        """Return the number of pairs, and of those that feed like nodes through the same ops."""

        def ops(wiring: Wiring, at: int) -> set[Hashable]:
            return {
                (wiring.nodes[target].key, filtered(route, Detail.NAME))
                for target, route in wiring.targets[at].items()
            }

        (a, b), pairs = self._wirings, self.found.pairs
        return len(pairs), sum(ops(a, left[0]) == ops(b, right[0]) for left, right in pairs)

    def unambiguous_pairs(self) -> list[Group]:
        tied = {at for left, _ in self.found.choices for at in left}
        return sorted(pair for pair in self.found.pairs if pair[0][0] not in tied)

    def _sweep(self, sweep: _Sweep, reads_input: bool) -> None:
        """Pair what one sweep can, among the nodes that depend on the input or those that don't."""
        waiting = [
            [
                at
                for at, node in enumerate(wiring.nodes)
                if node.reads_input == reads_input
                and not node.is_input_or_output
                and at not in paired
            ]
            for wiring, paired in zip(self._wirings, self._pair_of, strict=True)
        ]
        if not all(waiting):
            return
        self._fronts = [
            Front(Direction.of(wiring, forward=sweep.forward), nodes, paired)
            for wiring, nodes, paired in zip(self._wirings, waiting, self._pair_of, strict=True)
        ]
        while all(front.ready for front in self._fronts):
            if not self._pair_ready(sweep) and not (
                sweep.skips and (self._pair_unsplit() or self._skip_ahead())
            ):
                break

    def _pair_ready(self, sweep: _Sweep) -> bool:
        """Pair the ready nodes that leave no doubt, and return whether there were any."""
        left, right = (group_items(sorted(x.ready), x.ready.__getitem__) for x in self._fronts)
        count = len(self.found.pairs)
        for place in [each for each in left if each in right]:
            for group in self._best_pairs((left[place], right[place])):
                is_tie = self._is_tie(group)
                ours, theirs = (
                    front.next_keys(nodes[0], sweep.detail)
                    for front, nodes in zip(self._fronts, group, strict=True)
                )
                is_alike = sweep.is_eager or ours == theirs or ours & theirs
                if is_alike and (sweep.skips or not is_tie):
                    self._choose(group)
        return len(self.found.pairs) > count

    def _pair_unsplit(self) -> bool:
        """Pair a projection whose rows could not be followed with several of the same total size.

        This happens when a wrong reshape scrambles the result of a fused projection.
        """
        maps: list[dict[tuple[int, int], list[int]]] = [{}, {}]
        for front, found in zip(self._fronts, maps, strict=True):
            for at, (_, paired_before) in sorted(front.ready.items()):
                if matrix := front.nodes[at].matrix:
                    found.setdefault((paired_before, matrix.inputs), []).append(at)
        for place in [each for each in maps[0] if each in maps[1]]:
            group = maps[0][place], maps[1][place]
            widths = {
                sum(front.nodes[at].width for at in nodes)
                for front, nodes in zip(self._fronts, group, strict=True)
            }
            if len(widths) == 1 and (len(group[0]) == 1) != (len(group[1]) == 1):
                self._pair(group)
                return True
        return False

    def _skip_ahead(self) -> bool:
        """Skip to the pair that costs least, and return whether there is one."""
        for depth in (8, 64, math.inf):
            cost, nodes = min(self._candidates(depth), default=(math.inf, ()))
            if nodes and cost <= depth:
                break
        else:
            return False
        lookalikes = []
        for front, node in zip(self._fronts, nodes, strict=True):
            front.skip_to(node)
            lookalikes.append(
                [x for x in sorted(front.ready) if front.ready[x] == front.ready[node]]
            )
        for group in self._best_pairs((lookalikes[0], lookalikes[1])):
            self._choose(group)
        return True

    def _candidates(self, depth: float) -> Iterator[tuple[float, tuple[int, ...]]]:
        """Yield the cost and the two nodes of each pair that could come next."""
        sides = []
        for front in self._fronts:
            nearest: dict[tuple[Place, frozenset[Hashable]], tuple[int, int]] = {}
            for skipped, at, place in sorted(front.ahead(depth)):
                nearest.setdefault((place, front.next_keys(at)), (skipped, at))
            sides.append(group_items(nearest.items(), lambda item: item[0][0].key))
        for key in sides[0].keys() & sides[1].keys():
            for ours, theirs in product(sides[0][key], sides[1][key]):
                ((place, following), (skipped, at)), ((other, next_), (more, to)) = ours, theirs
                is_only_table = self._keys[0][key] == self._keys[1][key] == 1 and (
                    self._fronts[0].nodes[at].kind == "table"
                )
                if place == other or following & next_ or is_only_table:
                    doubt = _COST_IF_SUCCESSORS_DIFFER * (
                        following != next_ and not following & next_
                    )
                    yield (
                        skipped + more + doubt + _COST_IF_ANCESTORS_DIFFER * (place != other),
                        (at, to),
                    )

    def _best_pairs(self, group: Group) -> list[Group]:
        if len(group[0]) == len(group[1]) == 1 or self._has_any_expert(group):
            return [group]
        sides = zip(group, self._fronts, self._pair_of, self._hashes, strict=True)
        return best_pairs(*(Lookalikes(x, y.direction, paired, z) for x, y, paired, z in sides))

    def _has_any_expert(self, group: Group) -> bool:
        sides = zip(self._wirings, group, strict=True)
        return any(wiring.nodes[at].is_any_expert for wiring, nodes in sides for at in nodes)

    def _is_tie(self, group: Group) -> bool:
        return len(group[0]) > 1 or len(group[1]) > 1 or self._has_any_expert(group)

    def _choose(self, group: Group) -> None:
        """Pair the nodes in order. For a tie, record a choice of all nodes that depend on it."""
        if self._is_tie(group):
            left, right = (_branches(*side) for side in zip(group, self._fronts, strict=True))
            self.found.choices.append((left, right))
        for ours, theirs in zip(*group, strict=False):
            self._pair(([ours], [theirs]))

    def _pair(self, group: Group) -> None:
        for nodes, paired in zip(group, self._pair_of, strict=True):
            paired.update(dict.fromkeys(nodes, len(self.found.pairs)))
        self.found.pairs.append(group)
        for nodes, front in zip(group, self._fronts, strict=False):
            front.pass_nodes(nodes)


def _branches(tied: list[int], front: Front) -> list[int]:
    """Return tied nodes, those that follow only some of them, and the tables that feed these."""
    everyone, wiring = sum(1 << at for at in tied), front.direction.wiring
    found = set(tied)
    for at, before in enumerate(front.direction.all_before):
        if 0 < before & everyone != everyone and not front.nodes[at].is_input_or_output:
            found.add(at)
    for at in reversed(range(len(front.nodes))):
        targets = wiring.targets[at]
        if not front.nodes[at].reads_input and targets and found.issuperset(targets):
            found.add(at)
    return sorted(found)
