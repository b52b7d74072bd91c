"""Computes the multiply-adds and output bytes of a view's nodes, and which nodes share weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache
from math import prod

from modflow.record import Record, Shape, item_size


def macs_by_node(record: Record, members: Mapping[str, Iterable[int]]) -> dict[str, int] | None:
    """Return the multiply-adds of each node, or None if the record has no costs.

    Every step is counted once, so the sum is the model's total in any view.

    Args:
        members: The steps that each node stands for, with the nodes in execution order.
    """
    if record.step_macs is None:
        return None
    node_of = {step: node for node, steps in members.items() for step in steps}
    macs = dict.fromkeys(members, 0)
    node = next(iter(members), "")
    for step, count in enumerate(record.step_macs):
        node = node_of.get(step, node)  # A step in no node counts towards the node before it.
        if count and macs:
            macs[node] += count
    return macs


@lru_cache(maxsize=2**10)
def total_bytes(shapes: tuple[Shape, ...], dtypes: tuple[str, ...] | None) -> int | None:
    """Return the total size of tensors with these shapes and dtypes, or None without dtypes."""
    if dtypes is None:
        return None
    return sum(
        [prod(shape) * item_size(dtype) for shape, dtype in zip(shapes, dtypes, strict=False)]
    )


def tied_nodes(record: Record, weights: Mapping[str, Iterable[int]]) -> dict[str, list[str]]:
    """Return, for each node that shares a weight, the other nodes that hold it.

    Args:
        weights: The weights of each node. Pass one node for each path, or the repeated calls of a
            layer would count as tied to each other.
    """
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
