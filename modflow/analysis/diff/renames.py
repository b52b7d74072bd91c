"""Which nodes and calls of one model are those of the other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping

import networkx as nx
from ubelt import group_items

from modflow.record import common_parts
from modflow.views.view import View

_MOST_RULES = 16


def find_renames(old: nx.DiGraph[str], new: nx.DiGraph[str]) -> dict[str, str]:
    """Pair nodes that look alike in the order of their calls, then those that moved along."""
    is_reused = {node for node in old if node in new and _looks(old, node) != _looks(new, node)}
    lost = [node for node in old if node not in new]
    if not lost:
        return {}
    # Wrapping `0, 1` in a Sequential gives `0.0, 0.1`, and a new layer may then be called `1`.
    lost = [node for node in old if node not in new or node in is_reused]
    found = {node: None for node in new if node not in old or node in is_reused}
    candidates = group_items(found, lambda node: _looks(new, node))
    pairs: dict[str, str] = {}
    for looks, nodes in group_items(lost, lambda node: _looks(old, node)).items():
        if len(nodes) == len(candidates.get(looks, ())):
            pairs.update(zip(nodes, candidates[looks], strict=True))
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
    """What is left of two names without the parts in which they end alike."""
    ending = common_parts(*(".".join(name.split(".")[::-1]) for name in (old, new)))
    length = len(".".join(ending))
    return old[: len(old) - length], new[: len(new) - length]


def common_calls(a: View, b: View, common: Mapping[str, str]) -> dict[int, int]:
    """The calls of the common layers, and the calls around those, from `a` to `b`."""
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


def _looks(graph: nx.DiGraph[str], node: str) -> Hashable:
    facts = graph.nodes[node]
    return facts["kind"], facts["type"], facts["config"], facts["params"], facts["call"]
