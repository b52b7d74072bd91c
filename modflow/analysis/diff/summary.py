"""A difference in a few lines."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import networkx as nx
from ubelt import group_items

from modflow.analysis.diff.renames import moved_prefix
from modflow.analysis.diff.result import Diff
from modflow.record import Record
from modflow.wording import fans, plural, shapes_text, some

_SHAPES = ("in_shapes", "out_shapes")
_CAUSES = ("type", "config", "out_shapes", "params")  # each of these explains the ones after it


def summarize(
    found: Diff,
    old: nx.DiGraph[str],
    new: nx.DiGraph[str],
    a: Record,
    b: Record,
    likely_renamed: int,
) -> Iterator[str]:
    changed = len(found.changed.keys() | found.ops.keys())
    counts = [f"{len(found.added)} added", f"{len(found.removed)} removed"]
    counts += [f"{len(found.renamed)} renamed"] if found.renamed else []
    rewired = plural(len(found.edges_added) + len(found.edges_removed), "edge")
    yield f"{old.name} → {new.name}: {', '.join(counts)}, {changed} changed, {rewired} rewired"
    if old.graph["params"] != new.graph["params"]:
        yield f"parameters: {old.graph['params']:,} → {new.graph['params']:,}"
    yield from (f"{path or new.name}: {m} → {n} blocks" for path, (m, n) in found.blocks.items())
    yield from _presence("-", found.removed, old, a, b, found.blocks)
    yield from _presence("+", found.added, new, b, a, found.blocks)
    for (before, after), pairs in group_items(
        found.renamed.items(), lambda pair: moved_prefix(*pair)
    ).items():
        yield f"= {pairs[0][0]} → {pairs[0][1]}" if len(pairs) == 1 else f"= {before}* → {after}*"
    yield from _changes(found.changed)
    for (before, after), modules in group_items(found.ops, found.ops.__getitem__).items():
        name, equals, _ = before.partition("=")
        yield f"~ {some(modules)}: {before} → {after.removeprefix(name + '=' if equals else '')}"
    yield from _rewirings("-", found.edges_removed)
    yield from _rewirings("+", found.edges_added)
    if likely_renamed > 1:
        yield f"{likely_renamed} nodes seem to be renamed; renames=True (--renames) pairs them."


def block_counts(record: Record) -> dict[str, int]:
    """The containers whose children are numbered and have children of their own."""
    counts = {}
    for parent, children in record.children.items():
        path = None if parent is None else record.modules[parent].path
        is_numbered = all((record.modules[child].path or "")[-1:].isdigit() for child in children)
        if path is not None and is_numbered and all(child in record.children for child in children):
            counts[path] = len(children)
    return counts


def _presence(
    sign: str,
    nodes: list[str],
    graph: nx.DiGraph[str],
    record: Record,
    other: Record,
    blocks: dict[str, tuple[int, int]],
) -> Iterator[str]:
    """One line for each outermost module that the other model lacks, unless a count says it."""
    types = {module.path: module.type for module in record.modules}
    common = {module.path for module in other.modules}

    def outermost(node: str) -> str:
        parts = (graph.nodes[node]["path"] or "").split(".")
        prefixes = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
        return next((path for path in prefixes if path and path not in common), node)

    for name, members in group_items(nodes, outermost).items():
        if name in types and name not in common and name.rpartition(".")[0] in blocks:
            continue
        size = f", {plural(len(members), 'layer')}" if len(members) > 1 else ""
        yield f"{sign} {name} ({types.get(name) or graph.nodes[members[0]]['type']}{size})"


def _changes(changed: dict[str, dict[str, tuple[Any, Any]]]) -> Iterator[str]:
    """Nodes that changed in the same way share a line."""

    def change_text(node: str) -> str:
        change = changed[node]
        cause = next((name for name in _CAUSES if name in change), None)
        dtype = next((name for name in ("weight_dtypes", "out_dtypes") if name in change), None)
        names = [n for n in (cause, dtype, "trainable", "tied", "ops") if n and n in change]
        names = names or list(change)
        return "; ".join(_change_text(name, *change[name]) for name in names)

    for text, nodes in group_items(changed, change_text).items():
        yield f"~ {some(nodes)}: {text}"


def _change_text(name: str, before: Any, after: Any) -> str:
    if name in _SHAPES:
        return f"{name.removesuffix('_shapes')}put {shapes_text(before)} → {shapes_text(after)}"
    if name == "config":
        before, after = before.split(", "), after.split(", ")
        if len(before) == len(after) and all("=" in part for part in {*before} ^ {*after}):
            pairs = [(old, new) for old, new in zip(before, after, strict=True) if old != new]
            before, after = zip(*pairs, strict=True)
        return f"({', '.join(before)}) → ({', '.join(after)})"
    if name == "trainable":
        return (
            "frozen"
            if not after
            else "unfrozen"
            if not before
            else f"trainable {before:,} → {after:,}"
        )
    if name == "tied":
        return f"tied to {some(after)}" if after else f"no longer tied to {some(before)}"
    if name.endswith("dtypes"):
        name, before, after = "dtype", list(dict.fromkeys(before)), list(dict.fromkeys(after))
    if isinstance(before, list):
        before, after = ", ".join(before) or "none", ", ".join(after) or "none"
    return f"{name} {before} → {after}"


def _rewirings(sign: str, edges: list[tuple[str, str]]) -> Iterator[str]:
    """Sources with the same targets share a line: one skip can carry a whole residual stream."""
    for sources, common in fans(edges):
        yield f"{sign} edge {some(sources)} → {some(list(common))}"
