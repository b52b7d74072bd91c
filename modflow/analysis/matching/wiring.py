"""Define `Wiring`, the graph on which two models are paired.

Its nodes are the uses of weights, and the model's inputs and outputs. Ops without weights are no
nodes, so a fault among them leaves the graph as it is. They only leave *marks* on the edges. An
attention block has the same wiring whether it is written out, fused or an `nn.MultiheadAttention`:

    norm ─► map ──query──┐
         ─► map ──key────┼─► map
         ─► map ──value──┘

An edge that a longer path implies is left out, so a missing skip connection changes nothing either.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

from modflow.analysis.matching.moves import Labels
from modflow.analysis.matching.uses import Matrix
from modflow.analysis.matching.weights import Held, Weights
from modflow.record import Record, Result


class Detail(IntEnum):
    """How closely a mark describes an op. The coarser it is, the more spellings it fits."""

    ROLE = 0  # which operand a value becomes, such as the key of attention or a place in `cat`
    NONLINEAR = 1  # that some activation is applied
    NAME = 2  # the op's name


Group = tuple[list[int], list[int]]  # some nodes of the first model, and some of the second
Mark = tuple[Detail, str]
Route = tuple[Mark, ...]  # the marks of the ops between two nodes
Flow = dict[int, Route]  # the nearest nodes upstream of a tensor, each with its route


@dataclass
class Slot:
    """The weights that a node uses in one role."""

    value: Result  # the prepared value that the op was passed
    tensors: tuple[Held, ...]
    rows: Labels | None = None  # the rows that belong to this node, if it is a piece
    arithmetic: tuple[str, ...] = ()  # what the model computes from the weights before the op
    is_computed: bool = False  # as under weight norm; `value` is then the weight, not the operand


@dataclass
class Node:
    """One use of weights, one piece of a fused projection, an input or an output."""

    kind: str
    key: Hashable  # Two nodes can be paired only if their keys are equal.
    row: int  # the operation whose result is the node's, bias included
    slots: dict[str, Slot] = field(default_factory=dict)
    steps: list[int] = field(default_factory=list)  # the layers and parameters that it is part of
    data: Result | None = None
    matrix: Matrix | None = None
    channel_dims: tuple[int, ...] = ()
    channels: Labels | None = None  # those of the result of `row` that are this node's, if not all
    projection: str | None = None  # "query", "key" or "value", inside `nn.MultiheadAttention`
    label: Hashable = None  # an input's or output's name, if both models use it; or a given pair
    place: int | None = None  # an input's position among the arguments
    is_any_expert: bool = False  # It is one of several experts, and the run does not show which.
    sources: Flow = field(default_factory=dict)
    reads_input: bool = False
    first_row: int = field(init=False)  # the operation that it starts with, before any bias

    def __post_init__(self) -> None:
        self.first_row = self.row

    @property
    def is_input_or_output(self) -> bool:
        return self.kind in ("input", "output")

    @property
    def width(self) -> int:
        """The number of channels that a map or a scale gives."""
        return self.key[1]  # type: ignore[index,no-any-return]


def _richness(route: Route) -> tuple[bool, int]:
    """Rank the routes from one node, as in `x * x.sigmoid()`, by how much they say."""
    return any(detail is Detail.NONLINEAR for detail, _ in route), len(route)


class Wiring:
    """The nodes of one model, in execution order. Nodes refer to each other by index."""

    def __init__(self, record: Record) -> None:
        self.record, self.weights = record, Weights(record)
        self.nodes: list[Node] = []
        self.ancestors: list[int] = []  # a bitset for each node

    def add(self, node: Node, flow: Flow) -> int:
        """Add a node that `flow` feeds, and return its index."""
        # One model may take a mask that the other lacks, so inputs count only at the start.
        inner = {at: route for at, route in flow.items() if not self.nodes[at].is_input_or_output}
        node.sources = inner if any(self.nodes[at].reads_input for at in inner) else flow
        node.reads_input = node.kind == "input" or (
            node.kind != "table" and any(self.nodes[at].reads_input for at in flow)
        )
        bits = 0
        for source in flow:
            bits |= self.ancestors[source] | 1 << source
        self.nodes.append(node)
        self.ancestors.append(bits)
        return len(self.nodes) - 1

    def merge(self, flows: Iterable[Flow]) -> Flow:
        """Return the flow of a value that is made from several, without implied sources."""
        merged: Flow = {}
        implied = 0
        for flow in flows:
            for source, route in flow.items():
                if source not in merged or _richness(route) > _richness(merged[source]):
                    merged[source] = route
                if self.nodes[source].kind != "table":  # The ids of a lookup stay in the flow.
                    implied |= self.ancestors[source]
        return {source: route for source, route in merged.items() if not implied >> source & 1}

    @cached_property
    def targets(self) -> list[Flow]:
        """The nodes that each node feeds. An output counts only for a node that feeds no other.

        So it does not matter whether a model also returns its cache or its hidden states.
        """
        found: list[Flow] = [{} for _ in self.nodes]
        for at, node in enumerate(self.nodes):
            for source, route in node.sources.items():
                if node.kind != "output" or all(
                    self.nodes[x].is_input_or_output for x in found[source]
                ):
                    found[source][at] = route
        return found

    @cached_property
    def descendants(self) -> list[int]:
        """A bitset for each node."""
        found = [0] * len(self.nodes)
        for at in reversed(range(len(self.nodes))):
            for target in self.targets[at]:
                found[at] |= found[target] | 1 << target
        return found

    def names(self, nodes: Iterable[int]) -> list[str]:
        """Return the ids of the layers and parameters that these nodes are part of, in order."""
        steps = sorted({step for at in nodes for step in self.nodes[at].steps})
        return [self.record.steps[step].name for step in steps]


@dataclass(frozen=True)
class Direction:
    """A wiring as seen from its inputs forwards, or from its outputs backwards."""

    wiring: Wiring
    before: list[Flow]
    after: list[Flow]
    all_before: list[int]  # a bitset for each node

    @classmethod
    def of(cls, wiring: Wiring, *, forward: bool) -> Direction:
        sources = [
            {at: route for at, route in node.sources.items() if index in wiring.targets[at]}
            for index, node in enumerate(wiring.nodes)
        ]
        if forward:
            return cls(wiring, sources, wiring.targets, wiring.ancestors)
        return cls(wiring, wiring.targets, sources, wiring.descendants)
