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
from modflow.analysis.matching.moves import Labels, shape_of
from modflow.analysis.matching.pairing import Pairing
from modflow.analysis.matching.weights import Held, squeezed
from modflow.analysis.matching.wiring import Node, Slot, Wiring
from modflow.record import Record


@dataclass
class Transfer:
    """Elements to copy. Those of several tensors are numbered through, and -1 is no element.

    Without `origins` and `places`, one whole tensor is reshaped into another.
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


def node_pairs(pairing: Pairing) -> Iterator[tuple[Node, Node]]:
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
    for ours, theirs in pairing.node_pairs:
        if len(ours) > 1 and not _joined([pairing.a.nodes[at] for at in ours]):
            yield from _unknown_rows(pairing, ours, theirs)
        if len(theirs) > 1 and not _joined([pairing.b.nodes[at] for at in theirs]):
            yield from _unknown_rows(pairing, ours, theirs)
    for a, b in node_pairs(pairing):
        for role, slot in b.slots.items():
            if role in a.slots:
                yield _transfer((pairing.a, a), (pairing.b, b), role)
            else:
                partner = ", ".join(pairing.names(0, a.steps)) or "its partner"
                yield Obstacle(slot.tensors, f"{partner} has no {role}")
    yield from _unused_tensors(pairing)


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
        "check the reshape there"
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
        if len(slot.tensors) > 1:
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
                None if slot.rows is None else slot.rows.tobytes(),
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


def used_tensors(wiring: Wiring) -> set[Held]:
    return {held for node in wiring.nodes for slot in node.slots.values() for held in slot.tensors}


def _unused_tensors(pairing: Pairing) -> Iterator[Transfer]:
    """Copy the tensors that the run did not use, where two modules of one class hold them.

    Examples are a batch norm's counter and a head that runs only in training. They have no wiring,
    but the same attribute of the same class has the same job.
    """
    a, b = pairing.wirings
    partners = _modules_of_one_class(pairing)
    used = used_tensors(a), used_tensors(b)
    spare = {key: x for x in a.weights.holders if x not in used[0] for key in a.weights.keys(x)}
    for held, holders in b.weights.holders.items():
        module: int | None = holders[0][0]
        while module is not None and module not in partners:
            module = b.record.modules[module].parent
        if held in used[1] or module is None or (partner := partners[module]) is None:
            continue
        inner = b.weights.keys(held)[0].removeprefix(b.record.modules[module].path or "")
        source = spare.get(f"{a.record.modules[partner].path}.{inner.lstrip('.')}".lstrip("."))
        if source and a.weights.info(source).shape == b.weights.info(held).shape:
            yield Transfer((source,), (held,))


def _modules_of_one_class(pairing: Pairing) -> dict[int, int | None]:
    """Map modules of the second model to the module of the first with the same class and job.

    The value is None where there are several.
    """
    a, b = pairing.a.record, pairing.b.record
    found: dict[int, int | None] = {0: 0} if _is_same_class(a, 0, b, 0) else {}
    for ours, theirs in pairing.pairs:
        first: int | None = a.calls[a.steps[ours[0]].call].module
        second: int | None = b.calls[b.steps[theirs[0]].call].module
        while first is not None and second is not None and len(ours) == len(theirs) == 1:
            if _is_same_class(a, first, b, second) and found.setdefault(second, first) != first:
                found[second] = None
            first, second = a.modules[first].parent, b.modules[second].parent
    return found


def _is_same_class(a: Record, first: int, b: Record, second: int) -> bool:
    """Tell whether one class decides the attributes of two modules. A `Sequential` does not."""
    ours, theirs = a.modules[first], b.modules[second]
    if ours.role == theirs.role == "layer":  # A subclass of a layer has its base's tensors too.
        return not {*ours.classes[:-1]}.isdisjoint(theirs.classes[:-1])
    return ours.classes[0] == theirs.classes[0] and not ours.classes[0].startswith("torch.nn.")
