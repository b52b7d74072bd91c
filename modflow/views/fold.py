"""Folding decides which ops stay nodes of a view, and assigns each other op to a host node.

An op's *host* is the upstream node that ran last. A constant has no upstream node, so it takes the
host of its first consumer. In this model, `b` hosts both `relu` and `add`:

    y = self.a(x)
    return self.c(self.b(y).relu() + y)

The mode decides the edges between the nodes that are kept:

- "exact" connects two nodes if only ops lie between them: a -> b, a -> c and b -> c.
- "joins" also keeps an op where separate flows meet: a -> b, a -> add, b -> add and add -> c.
- "merge" contracts each op into its host, so the skip becomes part of a -> b, followed by b -> c.
- "none" keeps every op.

The edges themselves are found by `reduce.py`, from the `Folding` that this file returns.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic

import networkx as nx

from modflow.record.constants import is_constant
from modflow.views.reduce import N, producers_by_node


@dataclass
class Folding(Generic[N]):
    """The nodes that folding keeps, and the graph from which their edges are found."""

    wiring: nx.DiGraph[N]  # An edge of the view is a path here with no kept node in between.
    hosted: dict[N, list[N]]  # The kept nodes in order, each with the ops folded into it.


def fold(graph: nx.DiGraph[N], mode: str) -> Folding[N]:
    """Fold the nodes whose `kind` is "op", in one of the modes above. `graph` is not changed."""
    position: dict[N, int] = {}
    host: dict[N, N] = {}
    constants: set[N] = set()
    producers_of = producers_by_node(graph)
    for node, facts in graph.nodes(data=True):
        if facts["kind"] == "op" and mode != "none":
            producers = producers_of[node]
            if is_constant("op", producers, constants):
                constants.add(node)
                continue
            hosts = {host[producer] for producer in producers if producer in host}
            if mode != "joins" or len(hosts) == 1:
                host[node] = max(hosts, key=position.__getitem__)
                continue
        host[node] = node
        position[node] = len(position)
    wiring = _contract(graph, host) if mode == "merge" else graph

    for node in reversed([node for node in graph if node in constants]):
        first = next((consumer for consumer in graph.succ[node] if consumer in host), None)
        if first is not None:
            host[node] = host[first]
    hosted: dict[N, list[N]] = {node: [] for node in position}
    for node in graph:
        if node in host and node not in position:
            hosted[host[node]].append(node)
    return Folding(wiring, hosted)


def _contract(graph: nx.DiGraph[N], host: dict[N, N]) -> nx.DiGraph[N]:
    """Return a graph of the hosts alone, in which each op's edges are moved to its host."""
    merged: nx.DiGraph[N] = nx.DiGraph()
    merged.add_nodes_from(node for node, owner in host.items() if node == owner)
    merged.add_edges_from(
        (host[source], host[target])
        for source, target in graph.edges
        if source in host and host[source] != host[target]
    )
    return merged
