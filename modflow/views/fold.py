"""Folding: which ops stay nodes, and which node hosts each of the others."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic

import networkx as nx

from modflow.record.constants import is_constant
from modflow.views.reduce import N, producers_by_node


@dataclass
class Folding(Generic[N]):
    wiring: nx.DiGraph[N]  # edges are the paths here that pass through no kept node
    hosted: dict[N, list[N]]  # the kept nodes in order, each with the ops folded into it


def fold(graph: nx.DiGraph[N], mode: str) -> Folding[N]:
    """Fold the nodes whose `kind` is "op"."""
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
    merged: nx.DiGraph[N] = nx.DiGraph()
    merged.add_nodes_from(node for node, owner in host.items() if node == owner)
    merged.add_edges_from(
        (host[source], host[target])
        for source, target in graph.edges
        if source in host and host[source] != host[target]
    )
    return merged
