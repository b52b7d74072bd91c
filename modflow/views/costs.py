"""What the nodes of a view cost, and which of them share weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache
from math import prod

from modflow.record import Record, Shape, item_size


def macs_by_node(record: Record, members: Mapping[str, Iterable[int]]) -> dict[str, int] | None:
    """`members` are the steps of each node. The sum is the model's, whatever a view leaves out."""
    if record.step_macs is None:
        return None
    node_of = {step: node for node, steps in members.items() for step in steps}
    macs = dict.fromkeys(members, 0)
    node = next(iter(members), "")
    for step, count in enumerate(record.step_macs):
        node = node_of.get(step, node)  # a step in no node goes to the node before it
        if count and macs:
            macs[node] += count
    return macs


@lru_cache(maxsize=2**10)
def total_bytes(shapes: tuple[Shape, ...], dtypes: tuple[str, ...] | None) -> int | None:
    if dtypes is None:
        return None
    return sum(
        [prod(shape) * item_size(dtype) for shape, dtype in zip(shapes, dtypes, strict=False)]
    )


def tied_nodes(record: Record, weights: Mapping[str, Iterable[int]]) -> dict[str, list[str]]:
    """For nodes that share a weight: the others that hold it. `weights` has one node per path."""
    if not record.shared_memory:
        return {}
    holders: dict[int, dict[str, None]] = {}
    for node, held in weights.items():
        for weight in held:
            holders.setdefault(record.memory_of(weight), {})[node] = None
    order = {node: position for position, node in enumerate(weights)}
    tied = {}
    for node, held in weights.items():
        groups = (holders[record.memory_of(weight)] for weight in held)
        if others := set().union(*groups) - {node}:
            tied[node] = sorted(others, key=order.__getitem__)
    return tied
