"""Rolling merges all calls of a layer into one node, so that a loop appears as a cycle.

For a cell that runs three times, `cell -> cell:2 -> cell:3` becomes one node `cell` with `calls=3`
and an edge to itself.
"""

from __future__ import annotations

from collections.abc import Hashable

import networkx as nx

from modflow.views.reduce import N


def roll(graph: nx.DiGraph[N]) -> nx.DiGraph[N]:
    """Return a graph in which the layers that share a `path` are merged into their first call.

    The merged node counts its `calls` and sums their `macs`. A merged edge is a `skip` only if all
    the edges behind it are.
    """
    first_call: dict[Hashable, N] = {}
    stand_in: dict[N, N] = {}
    rolled: nx.DiGraph[N] = nx.DiGraph()
    for node, attributes in graph.nodes(data=True):
        path = attributes.get("path") if attributes["kind"] == "layer" else None
        first = stand_in[node] = node if path is None else first_call.setdefault(path, node)
        if first == node:
            rolled.add_node(node, **attributes, calls=1)
        else:
            rolled.nodes[first]["calls"] += 1
            if attributes.get("macs"):
                rolled.nodes[first]["macs"] += attributes["macs"]
    for source, target, skip in graph.edges(data="skip", default=False):
        pair = stand_in[source], stand_in[target]
        earlier = rolled.get_edge_data(*pair, {"skip": True})
        rolled.add_edge(*pair, skip=skip and earlier["skip"])
    return rolled
