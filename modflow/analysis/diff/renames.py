"""Pair the nodes and module calls of two models whose names may differ.

Nodes that lost their name are first paired by their attributes: if both models have equally many
unpaired nodes of one type and configuration, these are paired in execution order. The pairs show
which prefixes were replaced, and the commonest replacements then pair the nodes that also changed.

After wrapping a model in `DataParallel`, `conv1` pairs with `module.conv1`. That gives the
replacement of "" by "module.", which pairs `fc` with `module.fc` even if its size has changed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping

import networkx as nx
from ubelt import group_items

from modflow.record import common_parts
from modflow.views.view import View

_MOST_RULES = 16  # The most prefix replacements that are tried.


def find_renames(old: nx.DiGraph[str], new: nx.DiGraph[str]) -> dict[str, str]:
    """Return `{old name: new name}` for the nodes that seem to have been renamed."""
    is_reused = {
        node for node in old if node in new and _pairing_key(old, node) != _pairing_key(new, node)
    }
    lost = [node for node in old if node not in new]
    if not lost:
        return {}
    # Wrapping `0, 1` in a Sequential gives `0.0, 0.1`, and a new layer may then be called `1`.
    lost = [node for node in old if node not in new or node in is_reused]
    found = {node: None for node in new if node not in old or node in is_reused}
    candidates = group_items(found, lambda node: _pairing_key(new, node))
    pairs: dict[str, str] = {}
    for key, nodes in group_items(lost, lambda node: _pairing_key(old, node)).items():
        if len(nodes) == len(candidates.get(key, ())):
            pairs.update(zip(nodes, candidates[key], strict=True))
    taken = set(pairs.values())
    for (before, after), _ in Counter(map(moved_prefix, pairs, pairs.values())).most_common(
        _MOST_RULES
    ):
        for node in lost:
            name = after + node.removeprefix(before)
            if (
                node not in pairs
                and node.startswith(before)
                and name in found
                and name not in taken
            ):
                pairs[node] = name
                taken.add(name)
    return {node: pairs[node] for node in lost if pairs.get(node, node) != node}


def moved_prefix(old: str, new: str) -> tuple[str, str]:
    """Return the two names without the dotted parts in which both end.

    `("body.0.fc", "net.0.fc")` gives `("body.", "net.")`.
    """
    ending = common_parts(*(".".join(name.split(".")[::-1]) for name in (old, new)))
    length = len(".".join(ending))
    return old[: len(old) - length], new[: len(new) - length]


def common_calls(a: View, b: View, common: Mapping[str, str]) -> dict[int, int]:
    """Map the calls of `a` to the matching calls of `b`, given the paired nodes in `common`.

    The calls of paired layers match. So do the calls around them, from the inside out, for as long
    as they have the same id or the same class.
    """
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for old, new in common.items():
        if old in a.call and new in b.call:
            callers = zip(
                a.record.enclosing(a.call[old]), b.record.enclosing(b.call[new]), strict=False
            )
            for level, (first, second) in enumerate(callers):
                types = a.record.module_of(first).type, b.record.module_of(second).type
                is_same = (
                    a.record.calls[first].id == b.record.calls[second].id or types[0] == types[1]
                )
                if first in pairs or second in taken or (level and not is_same):
                    break
                pairs[first] = second
                taken.add(second)
    return pairs if 0 in pairs or 0 in taken else pairs | {0: 0}


def _pairing_key(graph: nx.DiGraph[str], node: str) -> Hashable:
    """Return the attributes by which a node is recognized under another name."""
    facts = graph.nodes[node]
    return facts["kind"], facts["type"], facts["config"], facts["params"], facts["call"]
