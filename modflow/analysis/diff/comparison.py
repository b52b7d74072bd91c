"""Comparing two traces: their nodes, their edges and their ops. It takes linear time."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import networkx as nx

from modflow.analysis.diff.edges import rewiring
from modflow.analysis.diff.operations import differing_ops
from modflow.analysis.diff.renames import common_calls, find_renames
from modflow.analysis.diff.result import Diff
from modflow.analysis.diff.summary import block_counts, summarize
from modflow.analysis.diff.tolerance import Tolerance
from modflow.options import ViewOptions
from modflow.views.view import View, build, op_names

Changes = dict[str, tuple[Any, Any]]


def compare(a: View, b: View, ignore: Collection[str], *, renames: bool) -> Diff:
    old: nx.DiGraph[str] = nx.DiGraph()
    new: nx.DiGraph[str] = nx.DiGraph()
    a, b = (build(graph, v.record, ViewOptions(), v.limits) for graph, v in ((old, a), (new, b)))
    tolerance = Tolerance(a.record, b.record, ignore)

    likely = find_renames(old, new)
    renamed = likely if renames or "names" in ignore else {}
    taken = set(renamed.values())
    common = {n: renamed.get(n, n) for n in old if n in renamed or (n in new and n not in taken)}
    removed, kept = [node for node in old if node not in common], set(common.values())
    added = [node for node in new if node not in kept]
    edges = rewiring(a.record, b.record, common, max(a.limits.edges, b.limits.edges))

    changed = {}
    for before, after in common.items():
        facts = [_facts(*side, tolerance) for side in ((old, a, before), (new, b, after))]
        facts[0]["tied"] = sorted(common[node] for node in facts[0]["tied"] if node in common)
        facts[1]["tied"] = sorted(kept.intersection(facts[1]["tied"]))
        # Ops move to another host when layers come or go, and that is no change of theirs.
        if changes := _changes(
            facts[0], facts[1], tolerance, after not in edges.with_other_targets
        ):
            changed[after] = changes
    changed = {node: changed[node] for node in new if node in changed}

    ops = {}
    if tolerance.has_ops:
        calls = common_calls(a, b, common)
        explained = _explained(b, changed, added, calls.values())
        explained |= {calls[at] for at in _explained(a, {}, removed, calls)}
        ops = dict(differing_ops(a.record, b.record, calls, common, explained, tolerance))
    counts = block_counts(a.record), block_counts(b.record)
    blocks = {
        path: (counts[0][path], n) for path, n in counts[1].items() if counts[0].get(path, n) != n
    }
    shown = {} if "names" in ignore else renamed
    found = Diff(added, removed, changed, edges.added, edges.removed, blocks, (), ops, shown)
    hint = 0 if renamed else len(likely)
    return replace(found, _summary=tuple(summarize(found, old, new, a.record, b.record, hint)))


def _facts(graph: nx.DiGraph[str], view: View, node: str, tolerance: Tolerance) -> dict[str, Any]:
    facts = graph.nodes[node]
    names = ["type", "config", "params", "tied"]
    names += ["in_shapes", "out_shapes", "ops"] if tolerance.has_shapes else []
    names += ["out_dtypes"] if tolerance.sees_dtypes else []
    names += ["trainable"] if tolerance.sees_training else []
    found = {name: facts[name] for name in names}
    weights = [view.record.weights[at] for at in sorted(view.weights(node))]
    if tolerance.sees_dtypes:
        found["weight_dtypes"] = sorted({str(weight.dtype) for weight in weights})
    if not tolerance.has_ops:  # then only one record may know of functions and shared memory
        if "ops" in found:
            found["ops"] = op_names(view.record, view.hosted[node], by_class=True)
        own = view.weights(node)
        found["tied"] = [other for other in facts["tied"] if own & view.weights(other)]
    return found


def _changes(
    before: dict[str, Any], after: dict[str, Any], tolerance: Tolerance, with_ops: bool
) -> Changes:
    changes = {}
    for name, value in before.items():
        is_same = (
            tolerance.same(value, after[name]) if name.endswith("_shapes") else value == after[name]
        )
        if not is_same and (with_ops or name != "ops"):
            changes[name] = value, after[name]
    # These only follow, if a layer is as trainable as it was, or its weights' dtype is all one.
    frozen = [each["params"] - each.get("trainable", 0) for each in (before, after)]
    if not any(frozen) or frozen == [before["params"], after["params"]]:
        changes.pop("trainable", None)
    if not before["params"] or not after["params"]:
        changes.pop("weight_dtypes", None)
    return changes


def _explained(
    view: View, changed: Mapping[str, Changes], alone: list[str], common: Collection[int]
) -> set[int]:
    """The calls whose ops are bound to differ, since a node in them is reported already."""
    record, common = view.record, set(common)
    steps = [view.step[node] for node in alone]
    for node, changes in changed.items():
        if changes.keys() - {"ops", "tied", "trainable"}:
            steps.append(view.step[node])
        if changes.keys() - {"tied", "trainable"}:
            steps += view.hosted[node]
    nearest = (
        next(filter(common.__contains__, record.enclosing(record.steps[at].call)), None)
        for at in steps
    )
    return {call for call in nearest if call is not None}
