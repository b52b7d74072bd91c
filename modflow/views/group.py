"""Grouping turns everything inside a closed module call into one layer node.

With `depth=1`, for example, all the layers and ops of a ResNet's `layer1` become a single node.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TypeVar

import networkx as nx

from modflow.views.reduce import N

G = TypeVar("G", bound=Hashable)


def group(graph: nx.DiGraph[N], group_of: Mapping[N, G]) -> tuple[nx.DiGraph[N], dict[N, G]]:
    """Contract each group of nodes into its last member.

    A call runs without interruption, so its last member comes after all that feeds the call and
    before all that the call feeds. The nodes therefore stay in topological order.

    Args:
        group_of: The group of each node that is in one. The other nodes stay as they are.

    Returns:
        The new graph, and the group that each remaining member stands for.
    """
    last = {group_of[node]: node for node in graph if node in group_of}

    def stand_in(node: N) -> N:
        return last[group_of[node]] if node in group_of else node

    grouped: nx.DiGraph[N] = nx.DiGraph()
    for node, attributes in graph.nodes(data=True):
        if node not in group_of:
            grouped.add_node(node, **attributes)
        elif node == stand_in(node):
            grouped.add_node(node, kind="layer")
    pairs = ((stand_in(source), stand_in(node)) for node in graph for source in graph.pred[node])
    grouped.add_edges_from(pair for pair in pairs if pair[0] != pair[1])
    return grouped, {member: key for key, member in last.items()}
