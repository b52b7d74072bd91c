"""Compare two traces by their nodes, their edges and their ops, and assemble the `Diff`.

Nodes are paired by name, or by `renames.py`, and the attributes of each pair are compared.
`edges.py` compares the wiring between paired nodes. `operations.py` then finds differences that no
attribute shows, but skips the module calls in which a node is reported already, so that one change
is reported once.

Replacing `Linear(4, 2)` by `Linear(4, 3)` gives a changed node, and its `linear` op is not reported
again. Replacing `softmax(0)` by `softmax(1)` changes no node, and is reported as an op.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import networkx as nx

from modflow.analysis.diff.edges import rewiring
from modflow.analysis.diff.operations import OpDifference, differing_ops
from modflow.analysis.diff.renames import common_calls, find_renames
from modflow.analysis.diff.result import Changes, Diff
from modflow.analysis.diff.summary import (
    ChangeSources,
    block_counts,
    change_text,
    op_change_text,
    summarize,
)
from modflow.analysis.diff.tolerance import Tolerance
from modflow.options import ViewOptions
from modflow.views.view import View, build, op_names

Attributes = dict[str, tuple[Any, Any]]  # those that changed, each before and after


def find_diff(a: View, b: View, ignore: Collection[str], *, renames: bool) -> Changes:
    """Return the difference from `a` to `b`. `modflow.diff` explains the options.

    The default views of both traces are compared, whichever views are passed.
    """
    old: nx.DiGraph[str] = nx.DiGraph()
    new: nx.DiGraph[str] = nx.DiGraph()
    a, b = (build(graph, v.record, ViewOptions(), v.limits) for graph, v in ((old, a), (new, b)))
    tolerance = Tolerance(a.record, b.record, ignore)

    likely = find_renames(old, new, a.record, b.record)
    renamed = likely if renames or "names" in ignore else {}
    taken = set(renamed.values())
    common = {n: renamed.get(n, n) for n in old if n in renamed or (n in new and n not in taken)}
    removed, kept = [node for node in old if node not in common], set(common.values())
    added = [node for node in new if node not in kept]
    edges = rewiring(a.record, b.record, common, max(a.limits.edges, b.limits.edges))

    changed = {}
    for before, after in common.items():
        facts = [
            _compared_attributes(*side, tolerance) for side in ((old, a, before), (new, b, after))
        ]
        facts[0]["tied"] = sorted(common[node] for node in facts[0]["tied"] if node in common)
        facts[1]["tied"] = sorted(kept.intersection(facts[1]["tied"]))
        # When layers come or go, unchanged ops may be folded into another node. So the folded ops
        # are compared only for nodes that still feed the same nodes.
        if changes := _changed_attributes(
            facts[0], facts[1], tolerance, after not in edges.with_other_targets
        ):
            changed[after] = changes
    changed = {node: changed[node] for node in new if node in changed}

    ops: dict[str, OpDifference] = {}
    if tolerance.has_ops:
        calls = common_calls(a, b, common)
        explained = _explained_calls(b, changed, added, calls.values())
        explained |= {calls[at] for at in _explained_calls(a, {}, removed, calls)}
        ops = dict(differing_ops(a.record, b.record, calls, common, explained, tolerance))
    counts = block_counts(a.record), block_counts(b.record)
    blocks = {
        path: (counts[0][path], n) for path, n in counts[1].items() if counts[0].get(path, n) != n
    }
    shown = {} if "names" in ignore else renamed
    op_texts = {module: difference.texts for module, difference in ops.items()}
    found = Diff(added, removed, changed, edges.added, edges.removed, blocks, (), op_texts, shown)
    sources = ChangeSources(
        nodes={
            after: _source_of_change(changed[after], (a, before), (b, after), new)
            for before, after in common.items()
            if after in changed
        },
        ops={module: difference.source for module, difference in ops.items()},
    )
    hint = 0 if renamed else len(likely)
    summary = summarize(found, old, new, a.record, b.record, sources, hint)
    texts = [(("new", node), change_text(change)) for node, change in changed.items()]
    hosts: dict[tuple[int, int | None], tuple[str, str]] = {
        (id(view.record), step): (side, node)
        for side, view in (("old", a), ("new", b))
        for node in (view.step if ops else ())
        for step in (view.step[node], *view.hosted[node])
    }
    for difference in ops.values():
        host = hosts.get((id(difference.record), difference.step), ("new", [*new][-1]))
        texts.append((host, op_change_text(*difference.texts)))
    types = {
        module.path: (module.type, module.config)
        for module in (*a.record.modules, *b.record.modules)
        if module.path and module.role != "layer"
    }
    return Changes(replace(found, _summary=tuple(summary)), old, new, texts, types)


def _compared_attributes(
    graph: nx.DiGraph[str], view: View, node: str, tolerance: Tolerance
) -> dict[str, Any]:
    """Return those attributes of a node that both traces have and the user does not ignore.

    `source` is never among them: code that only moved to another line is no difference.
    """
    facts = graph.nodes[node]
    names = ["type", "config", "params", "tied"]
    names += ["in_shapes", "out_shapes", "ops"] if tolerance.has_shapes else []
    names += ["out_dtypes"] if tolerance.compares_dtypes else []
    names += ["trainable"] if tolerance.compares_trainable else []
    found = {name: facts[name] for name in names}
    weights = [view.record.weights[at] for at in sorted(view.weights(node))]
    if tolerance.compares_dtypes:
        found["weight_dtypes"] = sorted({str(weight.dtype) for weight in weights})
    if not tolerance.has_ops:
        # One trace may not know which function a module wraps, or which weights share memory.
        if "ops" in found:
            found["ops"] = op_names(view.record, view.hosted[node], by_class=True)
        own = view.weights(node)
        found["tied"] = [other for other in facts["tied"] if own & view.weights(other)]
    return found


def _changed_attributes(
    before: dict[str, Any], after: dict[str, Any], tolerance: Tolerance, with_ops: bool
) -> Attributes:
    """Return `{attribute: (before, after)}` for the attributes that differ in a pair of nodes.

    The folded ops are compared only if `with_ops` is set.
    """
    changes = {}
    for name, value in before.items():
        is_same = (
            tolerance.same(value, after[name]) if name.endswith("_shapes") else value == after[name]
        )
        if not is_same and (with_ops or name != "ops"):
            changes[name] = value, after[name]
    # If a layer stays wholly trainable or wholly frozen, `trainable` only repeats `params`.
    frozen = [each["params"] - each.get("trainable", 0) for each in (before, after)]
    if not any(frozen) or frozen == [before["params"], after["params"]]:
        changes.pop("trainable", None)
    # If a layer gains its first weight or loses its last, no weight has changed its dtype.
    if not before["params"] or not after["params"]:
        changes.pop("weight_dtypes", None)
    return changes


def _source_of_change(
    changes: Attributes, before: tuple[View, str], after: tuple[View, str], new: nx.DiGraph[str]
) -> str | None:
    """Return the source line to print for a changed node, which is given by view and name.

    This is the node's line in the second model, `new`. But if only its folded ops changed, the edit
    is where the first differing op runs: in the second model, or in the first if ops were only
    removed.
    """
    if changes.keys() == {"ops"}:
        old_ops, new_ops = (
            deque(view.record.steps[at] for at in view.hosted[node])
            for view, node in (before, after)
        )
        for end in (0, -1):  # Strip the ops with which both lists begin, then those they end with.
            while old_ops and new_ops and old_ops[end].name == new_ops[end].name:
                del old_ops[end], new_ops[end]
        if differing := new_ops or old_ops:
            return differing[0].source
    source: str | None = new.nodes[after[1]]["source"]
    return source


def _explained_calls(
    view: View, changed: Mapping[str, Attributes], unpaired: list[str], common: Collection[int]
) -> set[int]:
    """Return the calls whose ops are bound to differ, because a node in them is reported already.

    Args:
        changed: The changed nodes, by their names in `view`.
        unpaired: The nodes that only `view` has.
        common: The calls that both models have. Each node counts for the nearest of these around
            it.
    """
    record, common = view.record, set(common)
    steps = [view.step[node] for node in unpaired]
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
