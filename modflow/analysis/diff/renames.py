"""Pair the nodes and module calls of two models whose names may differ.

Nodes are paired by their wiring, as `modflow.match` pairs them. That leaves out a node whose size
has changed. But the pairs show which prefixes were replaced, and the commonest replacements then
pair such nodes too.

After wrapping a model in `DataParallel`, `conv1` pairs with `module.conv1`. That gives the
replacement of "" by "module.", which pairs `fc` with `module.fc` even if its size has changed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Mapping

import networkx as nx

from modflow.analysis.matching.pairing import Pairing
from modflow.record import Record, common_parts
from modflow.views.view import View

_MOST_RULES = 16  # The most prefix replacements that are tried.


def find_renames(
    old: nx.DiGraph[str], new: nx.DiGraph[str], a: Record, b: Record
) -> dict[str, str]:
    """Return `{old name: new name}` for the renamed nodes of the graphs of `a` and `b`."""
    if all(node in new for node in old):
        return {}
    # A name alone is no proof: after wrapping, a new layer may take an old layer's name.
    kept = {x for x in old if x in new and _pairing_key(old, x) == _pairing_key(new, x)}
    pairs = _by_wiring(a, b, ())
    if len(pairs) < max(len(old), len(new)) and any(pairs.get(node) != node for node in kept):
        # Layers were added or removed, so fix those with unchanged names and pair again.
        pairs = _by_wiring(a, b, kept)
        pairs = {x: y for x, y in pairs.items() if kept.isdisjoint((x, y))} | {x: x for x in kept}
    lost, taken = [node for node in old if node not in pairs], set(pairs.values())
    moved = {before: after for before, after in pairs.items() if before != after}
    for (before, after), _ in Counter(map(moved_prefix, moved, moved.values())).most_common(
        _MOST_RULES
    ):
        for node in lost:
            name = after + node.removeprefix(before)
            if node not in pairs and node.startswith(before) and name in new and name not in taken:
                pairs[node] = name
                taken.add(name)
    return {node: pairs[node] for node in old if pairs.get(node, node) != node}


def _by_wiring(a: Record, b: Record, kept: Collection[str]) -> dict[str, str]:
    """Return the nodes that have one partner each. Those in `kept` are their own partners."""
    pairing = Pairing(a, b, {node: node for node in kept}, ignore_invalid_pairs=True)
    pairs = {
        a.steps[ours[0]].name: b.steps[theirs[0]].name
        for ours, theirs in pairing.guessed_pairs
        if len(ours) == len(theirs) == 1
    }
    for kind in ("input", "output"):
        before, after = ([step.name for step in x.steps if step.kind == kind] for x in (a, b))
        lost, found = [x for x in before if x not in after], [x for x in after if x not in before]
        pairs |= {name: name for name in before if name in after}
        pairs |= dict(zip(lost, found, strict=True)) if len(lost) == len(found) else {}
    return pairs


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
    """Return the attributes by which a node is recognized as the one that had its name."""
    facts = graph.nodes[node]
    return facts["kind"], facts["type"], facts["config"], facts["params"], facts["call"]
