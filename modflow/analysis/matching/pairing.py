"""Pair the layers and loose parameters of two records, from the alignment of their wirings.

A layer may be several nodes of the wiring, as a fused `qkv` is, and a node may be several layers,
as a weight and a bias that are loose parameters are. Layers that are linked through paired nodes
form one pair.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from functools import cached_property

import networkx as nx
from ubelt import group_items

from modflow.analysis.matching.alignment import align
from modflow.analysis.matching.building import wiring_of_ops
from modflow.analysis.matching.coarse import wiring_of_steps
from modflow.analysis.matching.experts import mark_experts
from modflow.analysis.matching.wiring import Group, Wiring
from modflow.errors import ModflowError, suggestion
from modflow.record import Record

_NAMED = ("layer", "parameter")


class Pairing:
    """The pairing of two records. A layer or a parameter is known by its index in `steps`.

    Args:
        given: Pairs of node ids that are known beforehand.
        ignore_invalid_pairs: Whether to pass over a given pair that cannot hold, instead of
            raising.

    Attributes:
        node_pairs: The pairs of wiring nodes that no choice affects.
        pairs: The pairs of steps that no choice affects, in the first record's order.
        choices: The steps that could be paired in more than one way.
    """

    def __init__(
        self, a: Record, b: Record, given: Mapping[str, str], *, ignore_invalid_pairs: bool = False
    ) -> None:
        has_ops = a.has_shapes_and_ops and b.has_shapes_and_ops
        self.a, self.b = self.wirings = tuple(
            map(wiring_of_ops if has_ops else wiring_of_steps, (a, b))
        )
        self._label_inputs_and_outputs()
        if has_ops:
            mark_experts(self.a, self.b)
        self.alignment = align(self.a, self.b, self._given_nodes(given, ignore_invalid_pairs))
        self.choices = self._linked(self.alignment.choices)
        tied = [{at for group in self.choices for at in group[side]} for side in (0, 1)]
        self.node_pairs = [
            pair
            for pair in self.alignment.pairs
            if all(tied[side].isdisjoint(self._steps(side, pair[side])) for side in (0, 1))
            and not any(pair[0][0] in choice[0] for choice in self.alignment.choices)
        ]
        self.pairs = self._linked(self.node_pairs)
        self.pairs = sorted(self.pairs + self._pairs_without_nodes())

    @cached_property
    def guessed_pairs(self) -> list[Group]:
        """All pairs of steps, with each choice decided by the execution order."""
        certain = {at for ours, _ in self.pairs for at in ours}
        linked = self._linked(self.alignment.pairs)
        return self.pairs + [pair for pair in linked if certain.isdisjoint(pair[0])]

    def unpaired(self, side: int) -> list[int]:
        """Return the layers and parameters of one record that are in no pair and no choice."""
        placed = {at for group in self.pairs + self.choices for at in group[side]}
        steps = self.wirings[side].record.steps
        return [at for at, step in enumerate(steps) if step.kind in _NAMED and at not in placed]

    def names(self, side: int, steps: list[int]) -> list[str]:
        return [self.wirings[side].record.steps[at].name for at in steps]

    def _label_inputs_and_outputs(self) -> None:
        """Label inputs and outputs by name if the models share those, or number the inputs."""
        for kind in ("input", "output"):
            ends = [[at for at, x in enumerate(w.nodes) if x.kind == kind] for w in self.wirings]
            names = [w.names(nodes) for w, nodes in zip(self.wirings, ends, strict=True)]
            has_same_names = {*names[0]} <= {*names[1]} or {*names[1]} <= {*names[0]}
            for wiring, nodes in zip(self.wirings, ends, strict=True):
                for place, at in enumerate(nodes):
                    if has_same_names:
                        wiring.nodes[at].label = kind, *wiring.names([at])
                    elif kind == "input" and len(ends[0]) == len(ends[1]):
                        wiring.nodes[at].place = place

    def _given_nodes(self, given: Mapping[str, str], ignore_invalid_pairs: bool) -> list[Group]:
        """Return the pairs of wiring nodes in the layers that are known to be pairs."""
        nodes_of = [_nodes_by_name(wiring) for wiring in self.wirings] if given else []
        pairs: dict[int, int] = {}
        for names in given.items():
            for name, found, which in zip(names, nodes_of, ("first", "second"), strict=True):
                if not isinstance(name, str) or name not in found:
                    hint = suggestion(name, found)
                    raise ModflowError(f"The {which} model has no node {name!r}.{hint}")
            ours, theirs = nodes_of[0][names[0]], nodes_of[1][names[1]]
            nodes = [self.a.nodes[x] for x in ours], [self.b.nodes[x] for x in theirs]
            if Counter(x.key for x in nodes[0]) == Counter(x.key for x in nodes[1]):
                pairs.update(zip(ours, theirs, strict=True) if len(ours) == 1 else ())
                for node in nodes[0] + nodes[1]:  # The wiring pairs the pieces of a fused layer.
                    node.label, node.is_any_expert = names[0], False
            elif not ignore_invalid_pairs:
                raise ModflowError(
                    f"{names[0]!r} cannot be paired with {names[1]!r}: their weights differ in "
                    "size or in kind. Give two layers that do the same job."
                )
        partners = {theirs: ours for ours, theirs in pairs.items()}
        if len(partners) < len(pairs) and not ignore_invalid_pairs:
            raise ModflowError("given names one layer of the second model as the partner of two.")
        return [([ours], [theirs]) for theirs, ours in partners.items()]

    def _steps(self, side: int, nodes: list[int]) -> list[int]:
        return [step for at in nodes for step in self.wirings[side].nodes[at].steps]

    def _linked(self, groups: list[Group]) -> list[Group]:
        """Return the steps of groups of nodes. Groups that share a step become one."""
        graph: nx.Graph[tuple[int, int]] = nx.Graph()
        for group in groups:
            sides = [[(side, at) for at in self._steps(side, group[side])] for side in (0, 1)]
            if all(sides):
                nx.add_path(graph, sides[0] + sides[1])
        return sorted(
            ([at for side, at in part if side == 0], [at for side, at in part if side == 1])
            for part in map(sorted, nx.connected_components(graph))
        )

    def _pairs_without_nodes(self) -> list[Group]:
        """Pair the layers that use no weight, such as a rotary embedding, by their neighbours."""
        sides = [_places_without_nodes(w, self.pairs, side) for side, w in enumerate(self.wirings)]
        return [
            ([ours], [theirs])
            for place, steps in sides[0].items()
            if len(steps) == len(sides[1].get(place, ()))
            for ours, theirs in zip(steps, sides[1][place], strict=True)
        ]


def _nodes_by_name(wiring: Wiring) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {x.name: [] for x in wiring.record.steps if x.kind != "op"}
    for at, node in enumerate(wiring.nodes):
        for name in () if node.is_input_or_output else wiring.names([at]):
            found[name].append(at)
    return found


def _places_without_nodes(
    wiring: Wiring, pairs: list[Group], side: int
) -> dict[Hashable, list[int]]:
    """Group the layers that are no nodes by their shapes and the pairs before and after them."""
    steps, with_nodes = wiring.record.steps, {at for node in wiring.nodes for at in node.steps}
    plain = [at for at, step in enumerate(steps) if step.kind == "layer" and at not in with_nodes]
    if not plain:
        return {}
    bit = {at: 1 << number for number, pair in enumerate(pairs) for at in pair[side]}
    before, after = [0] * len(steps), [0] * len(steps)
    edges = [(source, at) for at, step in enumerate(steps) for source, _ in step.inputs]
    for source, at in edges:
        before[at] |= before[source] | bit.get(source, 0)
    for source, at in reversed(edges):
        after[source] |= after[at] | bit.get(at, 0)

    def place(at: int) -> Hashable:
        return before[at], after[at], *(shape[1:] for shape in steps[at].out_shapes)

    return dict(group_items(plain, place))
