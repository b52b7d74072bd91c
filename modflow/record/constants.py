"""Finds constants: the ops that no input, layer or parameter reaches.

In `x + torch.arange(8).float()`, `arange` and `float` are constants and `add` is not.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TypeVar

import networkx as nx

N = TypeVar("N", bound=Hashable)


def is_constant(kind: str, sources: Iterable[N], earlier_constants: set[N]) -> bool:
    """Tell whether a node is an op that reads only constants, or nothing at all."""
    return kind == "op" and earlier_constants.issuperset(sources)


def find_constants(graph: nx.DiGraph[N]) -> set[N]:
    """Return the constants of a DAG whose nodes have a `kind` and iterate in execution order."""
    constants: set[N] = set()
    for (node, sources), facts in zip(graph.pred.items(), graph.nodes.values(), strict=True):
        if is_constant(facts["kind"], sources, constants):
            constants.add(node)
    return constants
