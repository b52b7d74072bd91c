"""Say which elements of the first model's tensors go where in the second model's.

The weights of two paired nodes are brought into one form, a matrix of outputs by inputs, as arrays
of labels. Equal places in the two arrays then name the source and the target of each element. That
covers splitting, joining and transposing alike. A tensor that needs none of it is copied whole.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from modflow.analysis.matching.columns import column_order
from modflow.analysis.matching.moves import Labels
from modflow.analysis.matching.operands import (
    shape_of,
    squeezed,
)
from modflow.analysis.matching.pairing import Pairing
from modflow.analysis.matching.unused import unused_pairs
from modflow.analysis.matching.weights import Held
from modflow.analysis.matching.wiring import Node, Slot, Wiring


@dataclass
class Transfer:
    """Elements to copy from some tensors of the first model into some of the second.

    Element `origins[i]` of the flattened and concatenated sources goes to element `places[i]` of
    the flattened and concatenated targets. -1 marks a constant. Without `origins` and `places`, one
    whole tensor is reshaped into another.
    """

    sources: tuple[Held, ...]
    targets: tuple[Held, ...]
    origins: Labels | None = None
    places: Labels | None = None


@dataclass
class Obstacle:
    """Why some tensors of the second model cannot be filled from their partners."""

    targets: tuple[Held, ...]
    reason: str


def paired_nodes(pairing: Pairing) -> Iterator[tuple[Node, Node]]:
    """Yield the paired nodes. The pieces of one op are joined if their partner is not split."""
    for group in pairing.node_pairs:
        ours, theirs = (
            _joined([wiring.nodes[at] for at in nodes])
            for wiring, nodes in zip(pairing.wirings, group, strict=True)
        )
        if ours and theirs:
            yield ours, theirs


def transfers(pairing: Pairing) -> Iterator[Transfer | Obstacle]:
    """Yield what to copy, one use of weights at a time, so that few labels exist at once."""
    for group in pairing.node_pairs:
        sides = zip(pairing.wirings, group, strict=True)
        if not all(_joined([wiring.nodes[at] for at in nodes]) for wiring, nodes in sides):
            yield from _unknown_rows(pairing, *group)
    for a, b in paired_nodes(pairing):
        for role, slot in b.slots.items():
            if role in a.slots:
                yield _transfer((pairing.a, a), (pairing.b, b), role)
            else:
                partner = ", ".join(pairing.names(0, a.steps)) or "its partner"
                is_computed = (
                    any(x.is_computed for x in (slot, *a.slots.values())) and role != "bias"
                )
                how = "computes its weight in another way" if is_computed else f"has no {role}"
                yield Obstacle(slot.tensors, f"{partner} {how}")
    yield from (Transfer((source,), (target,)) for source, target in unused_pairs(pairing))


def _joined(nodes: list[Node]) -> Node | None:
    """Return a single node, or the whole of which the nodes are pieces, or else None."""
    if len(nodes) == 1:
        return nodes[0]
    if len({node.slots.get("weight") and node.slots["weight"].value for node in nodes}) > 1:
        return None
    slots = {role: replace(slot, rows=None) for role, slot in nodes[0].slots.items()}
    return replace(nodes[0], slots=slots, channels=None)


def _unknown_rows(pairing: Pairing, ours: list[int], theirs: list[int]) -> Iterator[Obstacle]:
    fused = pairing.a.names(ours) if len(ours) == 1 else pairing.b.names(theirs)
    reason = (
        f"the ops after {', '.join(fused)} do not show which of its rows belong to which partner; "
        "check for a wrong reshape there, or slice its result"
    )
    for at in theirs:
        yield from (Obstacle(slot.tensors, reason) for slot in pairing.b.nodes[at].slots.values())


def _transfer(a: tuple[Wiring, Node], b: tuple[Wiring, Node], role: str) -> Transfer | Obstacle:
    """Return the transfer between the slots that two paired nodes have for one role."""
    source, target = a[1].slots[role], b[1].slots[role]
    is_matrix = bool(a[1].matrix and b[1].matrix) and role.startswith("weight")
    columns = column_order(a, b) if is_matrix else None
    if columns is not None and np.array_equal(columns, np.arange(len(columns))):
        is_known, columns = True, None
    else:
        is_known = columns is not None
    unfit = Obstacle(target.tensors, f"it is laid out in another way than {_key(a[0], source)}")
    if a[1].matrix and b[1].matrix and is_matrix and not is_known:
        kernels = a[1].matrix.kernel, b[1].matrix.kernel
        is_same_rank = len(kernels[0]) == len(kernels[1])
        if (
            kernels[0] != kernels[1]
            if is_same_rank
            else squeezed(kernels[0]) != squeezed(kernels[1])
        ):
            return unfit
    if columns is None and _can_copy_whole(a, b, role, is_matrix):
        return Transfer(source.tensors, target.tensors)
    if source.is_computed or target.is_computed:
        return unfit
    origins, places = (_labels(*side, role, is_matrix) for side in (a, b))
    if origins is None or places is None:
        return unfit
    if a[1].kind == "table" and origins.ndim == 2 and origins.shape != places.shape:
        origins = origins.T
    if origins.shape != places.shape:
        return unfit
    origins = origins if columns is None else origins[:, columns]
    return Transfer(source.tensors, target.tensors, origins.ravel(), places.ravel())


def _can_copy_whole(
    a: tuple[Wiring, Node], b: tuple[Wiring, Node], role: str, is_matrix: bool
) -> bool:
    """Tell whether two slots are one tensor each, whose elements are used in the same order."""
    facts = []
    for wiring, node in (a, b):
        slot, weights = node.slots[role], wiring.weights
        if len(slot.tensors) > 1 or slot.rows is not None:
            return False
        info = weights.info(slot.tensors[0])
        is_plain = weights.rows[slot.value[0]].held is not None or (
            len(squeezed(info.shape)) < 2
            and math.prod(shape_of(wiring.record, slot.value)) == info.size
        )
        order = node.matrix.order if node.matrix and is_matrix else ()
        facts.append(
            (
                squeezed(info.shape),
                None if is_plain else weights.spelling(slot.value),
                None if list(order) == sorted(order) else order,
            )
        )
    return facts[0] == facts[1]


def _labels(wiring: Wiring, node: Node, role: str, is_matrix: bool) -> Labels | None:
    """Return the labels of a slot's elements, for a map as a matrix of outputs by inputs."""
    slot = node.slots[role]
    labels = wiring.weights.labels(slot.value, slot.tensors)
    if labels is None:
        return None
    if node.matrix and is_matrix:
        labels = labels.transpose(node.matrix.order).reshape(node.matrix.outputs, -1)
    else:
        labels = labels.ravel() if node.matrix else labels.squeeze()
    return labels if slot.rows is None else labels[slot.rows]


def _key(wiring: Wiring, slot: Slot) -> str:
    return next(iter(wiring.weights.keys(slot.tensors[0])), "its partner")
