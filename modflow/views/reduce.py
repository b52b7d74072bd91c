"""Finds the edges between the kept nodes of a DAG, and drops those that a longer path implies.

Two kept nodes are connected if a path joins them with no kept node in between. On a residual
stream, that connects every layer to all later ones, so building the edges first and reducing them
afterwards would take quadratic time and memory. Here both happen in one sweep.

Each node hands two things to its consumers: `nearest`, its nearest kept ancestors, and `behind`, a
bitset of the kept ancestors of those. Where paths meet, a node that is in both is dropped. With the
layers `a`, `b` and `c` kept:

                    # nearest   behind
    y = a(x)        # a
    z = b(y)        # b         a
    s = y + z       # b         a        `a` arrives from y, but is behind `b`
    c(s)            # its only source is `b`

Without reduction, `behind` stays empty, and `c` has the sources `a` and `b`.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator
from typing import Any, TypeVar

import networkx as nx

from modflow.options import over_limit

N = TypeVar("N", bound=Hashable)

_MOST_SHIFTS = 64  # With this many candidates or more, `_merged` reads the bitset as a string.


def producers_by_node(graph: nx.DiGraph[N]) -> dict[N, dict[N, Any]]:
    """Return what `graph.pred` shows, but as plain dicts, over which a loop is twice as quick."""
    return graph._pred  # type: ignore[attr-defined, no-any-return]


def sources(
    graph: nx.DiGraph[N],
    kept: Container[N],
    *,
    reduce: bool,
    implied: dict[N, list[N]] | None = None,
) -> Iterator[tuple[N, list[N]]]:
    """Yield each kept node with its sources: the kept nodes that reach it directly.

    A direct path has no kept node in between. The graph's nodes must iterate in topological order.
    With `reduce`, a source that is an ancestor of another source is left out, which gives the
    transitive reduction.

    Args:
        implied: An output argument. It maps each node at which the reduction drops sources to the
            latest dropped source on each incoming path. That node need not be a kept one.
    """
    order: list[N] = []
    # Each node's `nearest` and `behind`, both in terms of positions in `order`. An entry is freed
    # after the node's last consumer.
    handed_on: dict[N, tuple[list[int], int]] = {}
    waiting = {node: len(consumers) for node, consumers in graph.adjacency()}
    for node, producers in producers_by_node(graph).items():
        parts = list(map(handed_on.__getitem__, producers))
        nearest, behind = parts[0] if len(parts) == 1 else _merged(parts)
        if implied is not None and len(parts) > 1:
            left = set(nearest)
            if lost := {max(gone) for found, _ in parts if (gone := set(found) - left)}:
                implied[node] = [order[at] for at in sorted(lost)]
        for producer in producers:
            waiting[producer] -= 1
            if not waiting[producer]:
                del handed_on[producer]
        if node in kept:
            yield node, list(map(order.__getitem__, nearest))
            if reduce:
                for at in nearest:
                    behind |= 1 << at
            nearest = [len(order)]
            order.append(node)
        if waiting[node]:
            handed_on[node] = nearest, behind


def _merged(parts: list[tuple[list[int], int]]) -> tuple[list[int], int]:
    """Merge the `(nearest, behind)` pairs of a node's producers, and drop the implied sources.

    All are merged at once. One by one would be quadratic for a `stack` of thousands of tensors.
    """
    candidates: set[int] = set()
    behind = 0
    for nearest, further in parts:
        candidates.update(nearest)
        behind |= further
    if len(candidates) < _MOST_SHIFTS:
        return sorted(at for at in candidates if not behind >> at & 1), behind
    bits = f"{behind:b}"[::-1]  # A shift for each candidate would copy the whole bitset.
    return sorted(at for at in candidates if bits[at : at + 1] != "1"), behind


def edges(
    graph: nx.DiGraph[N], kept: Container[N], *, reduce: bool, limit: int
) -> list[tuple[N, N, bool]]:
    """Return the edges between kept nodes as `(source, target, skip)`.

    `skip` is true for an edge that a longer path implies. With `reduce`, such edges are left out.
    Without it, more than `limit` edges raise `LimitError`.
    """
    direct = sources(graph, kept, reduce=True)
    if reduce:
        return [(source, node, False) for node, found in direct for source in found]
    count = 0
    # Count the edges first, which needs no memory for them.
    for _, found in sources(graph, kept, reduce=False):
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
