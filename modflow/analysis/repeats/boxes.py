"""The nodes of a graph as nested boxes, one for each stretch that lies within a module."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import networkx as nx


@dataclass(slots=True, eq=False)
class Box:
    """The nodes from `start` up to `end`, in execution order. A single node has no `items`."""

    path: str
    start: int
    end: int
    items: list[Box] = field(default_factory=list)


def nest(graph: nx.DiGraph[str]) -> Box:
    root = Box("", 0, len(graph))
    opened: list[Box] = []
    for position, (node, attributes) in enumerate(graph.nodes.items()):
        own, parent = _place(str(node), attributes, graph.name)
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


def _place(node: str, attributes: Mapping[str, Any], root: str) -> tuple[str, str]:
    """A node's name without its call number, and the path of the module that holds it."""
    if path := attributes.get("path"):
        return path, path.rpartition(".")[0]
    scope = attributes.get("scope", root)
    name = node[: node.rindex(">") + 1] if ">" in node else node
    return name, "" if scope == root else scope
