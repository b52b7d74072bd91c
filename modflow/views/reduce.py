"""Edges between chosen nodes of a DAG, with or without those that a longer path implies."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator
from typing import Any, TypeVar

import networkx as nx

from modflow.options import over_limit

N = TypeVar("N", bound=Hashable)

_FEW = 64


def producers_by_node(graph: nx.DiGraph[N]) -> dict[N, dict[N, Any]]:
    """Return what `graph.pred` shows, but as plain dicts, over which a loop is twice as quick."""
    return graph._pred  # type: ignore[attr-defined, no-any-return]


def sources(
    graph: nx.DiGraph[N], kept: Container[N], *, reduce: bool
) -> Iterator[tuple[N, list[N]]]:
    """Yield each kept node with the kept nodes that reach it through other nodes alone.

    With `reduce`, a source that is an ancestor of another is dropped as soon as the two meet.
    That is the transitive reduction, and a residual stream never builds its quadratic edge set.
    """
    order: list[N] = []
    # What a node hands to its consumers: its nearest kept ancestors as positions in `order`,
    # and a bitset of all that lie behind those. Freed after the last consumer.
    offered: dict[N, tuple[list[int], int]] = {}
    waiting = {node: len(consumers) for node, consumers in graph.adjacency()}
    for node, producers in producers_by_node(graph).items():
        parts = list(map(offered.__getitem__, producers))
        nearest, behind = parts[0] if len(parts) == 1 else _merged(parts)
        for producer in producers:
            waiting[producer] -= 1
            if not waiting[producer]:
                del offered[producer]
        if node in kept:
            yield node, list(map(order.__getitem__, nearest))
            if reduce:
                for at in nearest:
                    behind |= 1 << at
            nearest = [len(order)]
            order.append(node)
        if waiting[node]:
            offered[node] = nearest, behind


def _merged(parts: list[tuple[list[int], int]]) -> tuple[list[int], int]:
    """All at once, since merging one by one is quadratic where thousands of results are stacked."""
    candidates: set[int] = set()
    behind = 0
    for nearest, further in parts:
        candidates.update(nearest)
        behind |= further
    if len(candidates) < _FEW:
        return sorted(at for at in candidates if not behind >> at & 1), behind
    bits = f"{behind:b}"[::-1]  # a shift would copy the whole number for each
    return sorted(at for at in candidates if bits[at : at + 1] != "1"), behind


def edges(
    graph: nx.DiGraph[N], kept: Container[N], *, reduce: bool, limit: int
) -> list[tuple[N, N, bool]]:
    """The edges between kept nodes as (source, target, skip); a reduced graph has no skips."""
    direct = sources(graph, kept, reduce=True)
    if reduce:
        return [(source, node, False) for node, found in direct for source in found]
    count = 0
    for _, found in sources(graph, kept, reduce=False):  # counted first, as that takes no memory
        count += len(found)
        if count > limit:
            raise over_limit(
                "edges",
                f"The unreduced graph has more than {limit:,} edges: on a residual stream every "
                "layer feeds all later ones. reduce=True and fold='joins' stay small.",
                10 * limit,
            )
    every = sources(graph, kept, reduce=False)
    marked = []
    for (node, found), (_, needed) in zip(every, direct, strict=True):
        unimplied = set(needed)
        marked += [(source, node, source not in unimplied) for source in found]
    return marked
