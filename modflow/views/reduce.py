"""Edges between chosen nodes of a DAG, with or without those that a longer path implies."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator
from typing import TypeVar

import networkx as nx

from modflow.options import over_limit

N = TypeVar("N", bound=Hashable)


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
    waiting = dict(graph.out_degree())
    for node, producers in graph.pred.items():
        nearest: list[int] = []
        behind = 0
        for producer in producers:
            more, further = offered[producer]
            if nearest:
                behind |= further
                nearest = sorted(at for at in {*nearest, *more} if not behind >> at & 1)
            else:
                nearest, behind = more, further
            waiting[producer] -= 1
            if not waiting[producer]:
                del offered[producer]
        if node in kept:
            yield node, [order[at] for at in nearest]
            if reduce:
                for at in nearest:
                    behind |= 1 << at
            nearest = [len(order)]
            order.append(node)
        if waiting[node]:
            offered[node] = nearest, behind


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
