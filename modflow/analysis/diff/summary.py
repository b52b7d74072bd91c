"""Word a `Diff` as the few lines that printing it shows.

A line begins with `-` for a removal, `+` for an addition, `=` for a rename and `~` for a change.
Nodes that differ in the same way share a line. A line about nodes or ops ends with the source line
of the first of them, if the trace has one:

    + head (Linear)  at model.py:31
    ~ blocks.0.fc, blocks.1.fc: frozen  at model.py:12
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import networkx as nx
from ubelt import group_items

from modflow.analysis.diff.renames import moved_prefix
from modflow.analysis.diff.result import Diff
from modflow.record import Record
from modflow.wording import fans, plural, shapes_text, some

_SHAPES = ("in_shapes", "out_shapes")
# Only the first of these that changed is printed, because it explains the ones after it.
_CAUSES = ("type", "config", "out_shapes", "params")


@dataclass(frozen=True)
class ChangeSources:
    """The source line to print for each key of `Diff.changed` and of `Diff.ops`."""

    nodes: Mapping[str, str | None]
    ops: Mapping[str, str | None]


@dataclass(frozen=True)
class _Unpaired:
    """A module or a single node that only one model has."""

    text: str  # Its name, its type and, if it has several, its number of layers.
    source: str | None  # The source line of its first node.
    container: str | None  # The path of its parent, if the other model lacks the whole module.


def summarize(
    found: Diff,
    old: nx.DiGraph[str],
    new: nx.DiGraph[str],
    a: Record,
    b: Record,
    sources: ChangeSources,
    likely_renamed: int,
) -> Iterator[str]:
    """Yield the lines that describe `found`, beginning with a line of totals.

    Args:
        old, new: The default views of the records `a` and `b`.
        likely_renamed: How many nodes `renames=True` would pair. Several earn a hint.
    """
    changed = len(found.changed.keys() | found.ops.keys())
    counts = [f"{len(found.added)} added", f"{len(found.removed)} removed"]
    counts += [f"{len(found.renamed)} renamed"] if found.renamed else []
    rewired = plural(len(found.edges_added) + len(found.edges_removed), "edge")
    yield f"{old.name} → {new.name}: {', '.join(counts)}, {changed} changed, {rewired} rewired"
    if old.graph["params"] != new.graph["params"]:
        yield f"parameters: {old.graph['params']:,} → {new.graph['params']:,}"
    removed = _unpaired_modules(found.removed, old, a, b)
    added = _unpaired_modules(found.added, new, b, a)
    for path, (m, n) in found.blocks.items():
        source = next(
            (each.source for each in (added if n > m else removed) if each.container == path), None
        )
        yield _located(f"{path or new.name}: {m} → {n} blocks", source)
    for sign, unpaired in (("-", removed), ("+", added)):
        for each in unpaired:
            if each.container not in found.blocks:  # The count of blocks above stands for these.
                yield _located(f"{sign} {each.text}", each.source)
    for (before, after), pairs in group_items(
        found.renamed.items(), lambda pair: moved_prefix(*pair)
    ).items():
        yield f"= {pairs[0][0]} → {pairs[0][1]}" if len(pairs) == 1 else f"= {before}* → {after}*"
    yield from _changed_lines(found.changed, sources.nodes)
    for (before, after), modules in group_items(found.ops, found.ops.__getitem__).items():
        text = f"~ {some(modules)}: {op_change_text(before, after)}"
        yield _located(text, sources.ops[modules[0]])
    yield from _rewired_lines("-", found.edges_removed)
    yield from _rewired_lines("+", found.edges_added)
    if likely_renamed > 1:
        yield f"{likely_renamed} nodes seem to be renamed; renames=True (--renames) pairs them."


def block_counts(record: Record) -> dict[str, int]:
    """Return the number of blocks in each container of blocks, by path.

    Such a container's children all have names that end in a digit, and children of their own.
    """
    counts = {}
    for parent, children in record.children.items():
        path = None if parent is None else record.modules[parent].path
        is_numbered = all((record.modules[child].path or "")[-1:].isdigit() for child in children)
        if path is not None and is_numbered and all(child in record.children for child in children):
            counts[path] = len(children)
    return counts


def _located(text: str, source: str | None) -> str:
    """Return a line of the summary with its source line appended, if there is one."""
    return f"{text}  at {source}" if source else text


def _unpaired_modules(
    nodes: list[str], graph: nx.DiGraph[str], record: Record, other: Record
) -> list[_Unpaired]:
    """Group the `nodes` that only `record` has by the outermost module that `other` lacks."""
    types = {module.path: module.type for module in record.modules}
    common = {module.path for module in other.modules}
    for node in graph.nodes.keys() - set(nodes):  # A module that holds a renamed node is not lost.
        parts = (graph.nodes[node]["path"] or "").split(".")
        common.update(".".join(parts[:end]) for end in range(1, len(parts) + 1))

    def outermost(node: str) -> str:
        parts = (graph.nodes[node]["path"] or "").split(".")
        prefixes = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
        return next((path for path in prefixes if path and path not in common), node)

    found = []
    for name, members in group_items(nodes, outermost).items():
        first = graph.nodes[members[0]]
        size = f", {plural(len(members), 'layer')}" if len(members) > 1 else ""
        container = name.rpartition(".")[0] if name in types and name not in common else None
        text = f"{name} ({types.get(name) or first['type']}{size})"
        found.append(_Unpaired(text, first["source"], container))
    return found


def _changed_lines(
    changed: dict[str, dict[str, tuple[Any, Any]]], sources: Mapping[str, str | None]
) -> Iterator[str]:
    """Yield one line for each group of nodes that changed in the same way."""
    for text, nodes in group_items(changed, lambda node: change_text(changed[node])).items():
        yield _located(f"~ {some(nodes)}: {text}", sources[nodes[0]])


def change_text(change: Mapping[str, tuple[Any, Any]]) -> str:
    """Return the text for the changed attributes of one node."""
    cause = next((name for name in _CAUSES if name in change), None)
    dtype = next((name for name in ("weight_dtypes", "out_dtypes") if name in change), None)
    names = [n for n in (cause, dtype, "trainable", "tied", "ops") if n and n in change]
    return "; ".join(_change_text(name, *change[name]) for name in names or change)


def op_change_text(before: str, after: str) -> str:
    """Return the text for an op that differs, such as `softmax dim=0 → 1`."""
    name, equals, _ = before.partition("=")
    return f"{before} → {after.removeprefix(name + '=' if equals else '')}"


def _change_text(name: str, before: Any, after: Any) -> str:
    """Return the text for one attribute that changed, such as `output 2×2 → 2×3`."""
    if name in _SHAPES:
        return f"{name.removesuffix('_shapes')}put {shapes_text(before)} → {shapes_text(after)}"
    if name == "config":
        before, after = before.split(", "), after.split(", ")
        if len(before) == len(after) and all("=" in part for part in {*before} ^ {*after}):
            pairs = [(old, new) for old, new in zip(before, after, strict=True) if old != new]
            before, after = zip(*pairs, strict=True)
        return f"({', '.join(before)}) → ({', '.join(after)})"
    if name == "trainable":
        if before and after:
            return f"trainable {before:,} → {after:,}"
        return "unfrozen" if after else "frozen"
    if name == "tied":
        return f"tied to {some(after)}" if after else f"no longer tied to {some(before)}"
    if name.endswith("dtypes"):
        name, before, after = "dtype", list(dict.fromkeys(before)), list(dict.fromkeys(after))
    if isinstance(before, list):
        before, after = ", ".join(before) or "none", ", ".join(after) or "none"
    return f"{name} {before} → {after}"


def _rewired_lines(sign: str, edges: list[tuple[str, str]]) -> Iterator[str]:
    """Yield the lines for added or removed edges. Sources with the same targets share a line.

    Removing one skip connection can remove an edge from every earlier block of a residual stream.
    """
    for sources, common in fans(edges):
        yield f"{sign} edge {some(sources)} → {some(list(common))}"
