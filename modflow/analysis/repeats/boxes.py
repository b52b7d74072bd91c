"""Nest the nodes of a graph into boxes that follow the module hierarchy and the execution order.

Consecutive nodes inside one module share a box. The nodes `stem, block.a, block.b, head` become
`stem, block[block.a, block.b], head`. A module that runs again after other nodes gets a new box.
Nodes are identified by their position in the graph's node order.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import networkx as nx


@dataclass(slots=True, eq=False)
class Box:
    """The nodes at the positions from `start` up to `end`. A box for one node has no `items`."""

    path: str
    start: int
    end: int
    items: list[Box] = field(default_factory=list)


def nest(graph: nx.DiGraph[str]) -> Box:
    """Return the root box, which spans all nodes of the graph."""
    root = Box("", 0, len(graph))
    opened: list[Box] = []
    for position, (node, attributes) in enumerate(graph.nodes.items()):
        own, parent = _name_and_parent(str(node), attributes, graph.name)
        while opened and not f"{parent}.".startswith(f"{opened[-1].path}."):
            opened.pop()
        parts = parent.split(".") if parent else []
        for end in range(len(opened), len(parts)):
            box = Box(".".join(parts[: end + 1]), position, position)
            (opened[-1] if opened else root).items.append(box)
            opened.append(box)
        (opened[-1] if opened else root).items.append(Box(own, position, position + 1))
        for box in opened:
            box.end = position + 1
    return root


def _name_and_parent(node: str, attributes: Mapping[str, Any], root: str) -> tuple[str, str]:
    """Return a node's name without its call number, and the path of the module that holds it."""
    if path := attributes.get("path"):
        return path, path.rpartition(".")[0]
    scope = attributes.get("scope", root)
    name = node[: node.rindex(">") + 1] if ">" in node else node
    return name, "" if scope == root else scope
