"""List the tensors that `compare` compares: the results of paired nodes, layers and outputs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ubelt import group_items

from modflow.analysis.matching.moves import Labels, is_move
from modflow.analysis.matching.operands import (
    shape_of,
)
from modflow.analysis.matching.pairing import Pairing
from modflow.analysis.matching.wiring import Node, Wiring
from modflow.record import Result


@dataclass(frozen=True, eq=False)
class Probe:
    """One tensor of a run.

    Attributes:
        name: The id of the node that it belongs to.
        result: The operation that makes it.
        channels: The channels to compare, if not all.
        projection: "query", "key" or "value", for a tensor inside `nn.MultiheadAttention`.
        key: The key in the state dict, if a parameter itself is compared.
        is_output: Whether it is read after the run, so that later in-place ops count.
    """

    name: str
    result: Result
    channel_dims: tuple[int, ...] = ()
    channels: Labels | None = None
    projection: str | None = None
    key: str | None = None
    is_output: bool = False


@dataclass(eq=False)
class Check:
    """One comparison, which holds if any of its pairs of probes agrees.

    Attributes:
        node: The node of the first wiring whose result is compared, if there is one.
        broadcasts: Whether one side may lack the batch dimension.
        is_tie: Whether the options are the partners among which the wiring leaves a choice.
        errors: The relative error of each pair that was seen, or None if its sizes differ.
        shapes: The shapes of the latest pair that was seen.
        non_finite: Whether each side of that pair has a NaN or an infinity.
    """

    options: list[tuple[Probe, Probe]]
    node: int | None
    broadcasts: bool = False
    is_tie: bool = False
    errors: dict[int, float | None] = field(default_factory=dict)
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    non_finite: tuple[bool, bool] = (False, False)

    @property
    def error(self) -> float | None:
        return min((x for x in self.errors.values() if x is not None), default=None)

    @property
    def best(self) -> tuple[Probe, Probe]:
        return self.options[next(at for at, x in self.errors.items() if x == self.error)]


def checks_of(pairing: Pairing, *, with_integers: bool) -> list[Check]:
    """Return the checks in the first model's execution order, with those of the outputs last."""
    found = [*_node_checks(pairing), *_layer_checks(pairing)]
    found.sort(key=lambda check: check.options[0][0].result[0])
    return found + list(_output_checks(pairing, with_integers))


def _node_checks(pairing: Pairing) -> Iterator[Check]:
    a, b = pairing.wirings
    for ours, theirs in pairing.alignment.pairs:
        if len(ours) > 1 or len(theirs) > 1:
            continue  # Nothing tells which channels belong together, so the next layer decides.
        node = a.nodes[ours[0]]
        # The values decide a choice that the wiring leaves.
        tied = [at for left, right in pairing.alignment.choices if ours[0] in left for at in right]
        options = []
        for other in (b.nodes[at] for at in tied or theirs):
            is_weight = any(_is_weight(*each) for each in ((a, node), (b, other)))
            if node.key == other.key:
                options.append((_probe(a, node, is_weight), _probe(b, other, is_weight)))
            # A fused layer is right if its whole result is, even if a wrong reshape follows.
            is_fused = node.channels is not None or other.channels is not None
            widths = [x.matrix.outputs for x in (node, other) if x.matrix and not x.projection]
            if is_fused and len(widths) == 2 and widths[0] == widths[1]:
                options.append((_probe(a, node, is_whole=True), _probe(b, other, is_whole=True)))
        if options:
            yield Check(options, ours[0], not node.reads_input, bool(tied))


def _is_weight(wiring: Wiring, node: Node) -> bool:
    return wiring.weights.rows[node.row].held is not None


def _probe(wiring: Wiring, node: Node, is_weight: bool = False, *, is_whole: bool = False) -> Probe:
    """Return the probe for a node's result, or with `is_weight` for its table."""
    keys = [key for x in node.slots.values() for key in wiring.weights.keys(x.tensors[0])]
    name = next(iter([wiring.record.steps[at].name for at in node.steps] + keys), node.kind)
    if is_weight:
        return Probe(name, (node.row, 0), key=next(iter(keys), ""))
    channels = None if is_whole else node.channels
    return Probe(name, (node.row, 0), node.channel_dims, channels, node.projection)


def _layer_checks(pairing: Pairing) -> Iterator[Check]:
    """Yield a check for two layers of one class that go on computing after their last weight."""
    tails = [_final_results(wiring) for wiring in pairing.wirings]
    for ours, theirs in pairing.pairs:
        if len(ours) == len(theirs) == 1 and ours[0] in tails[0] and theirs[0] in tails[1]:
            (kind, probe), (other_kind, other) = tails[0][ours[0]], tails[1][theirs[0]]
            if kind == other_kind:
                yield Check([(probe, other)], None, broadcasts=True)


def _final_results(wiring: Wiring) -> dict[int, tuple[str, Probe]]:
    """For each layer that computes more after its last weight, return its class and last op."""
    record, of_nodes = wiring.record, {node.row for node in wiring.nodes}
    last = {
        row.step: at
        for at, row in enumerate(wiring.weights.rows)
        if row.kind == "op" and row.step is not None and not is_move(row)
    }
    return {
        step: (record.module_of(each.call).classes[0], Probe(each.name, (at, 0)))
        for step, at in last.items()
        if (each := record.steps[step]).kind == "layer" and at not in of_nodes
    }


def _output_checks(pairing: Pairing, with_integers: bool) -> Iterator[Check]:
    """Yield a check for each two outputs of one size that have the same pairs before them."""
    sides: list[dict[Any, list[tuple[Any, int, Probe]]]] = []
    for side, wiring in enumerate(pairing.wirings):
        paired = {at: n for n, pair in enumerate(pairing.alignment.pairs) for at in pair[side]}
        outputs = []
        for at, node in enumerate(wiring.nodes):
            row = wiring.weights.rows[node.row]
            for operand, result in zip(row.operands, row.results, strict=False):
                if (
                    node.kind == "output"
                    and operand
                    and (with_integers or "float" in (result.dtype or ""))
                ):
                    before = frozenset(
                        n for x, n in paired.items() if wiring.ancestors[at] >> x & 1
                    )
                    size = math.prod(shape_of(wiring.record, operand))
                    outputs.append(((before, size), at, Probe(row.name, operand, is_output=True)))
        sides.append(group_items(outputs, lambda output: output[0]))
    if [len(side) for side in sides] == [1, 1] and not any(map(pairing.unpaired, (0, 1))):
        # Models with the same layers and one kind of output each must agree on its size too.
        sides = [{None: outputs} for side in sides for outputs in side.values()]
    for place, ours in sides[0].items():
        for _, at, probe in ours:
            theirs = sides[1].get(place, [])
            label = pairing.a.nodes[at].label
            same = [x for x in theirs if label and pairing.b.nodes[x[1]].label == label]
            # Of several outputs on this side alone, any may be the one that the other side has.
            if same or (theirs and len(theirs) >= len(ours)):
                yield Check([(probe, replace(other)) for _, _, other in same or theirs], at)
