"""What changed between two traces."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import networkx as nx
from ubelt import group_items

from modflow.options import ViewOptions
from modflow.record import Record
from modflow.views.view import View
from modflow.wording import fans, plural, printable, shapes_text, some

_SHAPES = ("in_shapes", "out_shapes")


@dataclass(frozen=True)
class Diff:
    """The difference from one model to another. It is false when there is none.

    `changed` maps a node to `{attribute: (before, after)}`. The edges are those between nodes that
    both models have, skips included. `blocks` maps a container to its number of blocks in each.
    """

    added: list[str]
    removed: list[str]
    changed: dict[str, dict[str, tuple[Any, Any]]]
    edges_added: list[tuple[str, str]]
    edges_removed: list[tuple[str, str]]
    blocks: dict[str, tuple[int, int]]
    _summary: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return any((self.added, self.removed, self.changed, self.edges_added, self.edges_removed))

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "_summary"}

    def __str__(self) -> str:
        return "\n".join(map(printable, self._summary)) if self else "no difference"

    __repr__ = __str__


def compare(a: View, b: View) -> Diff:
    old, new = (view.rebuilt(ViewOptions(reduce=False)) for view in (a, b))
    added = [node for node in new if node not in old]
    removed = [node for node in old if node not in new]
    # A symbolic trace has no shapes, and spells some ops otherwise.
    is_concrete = "symbolic" not in (a.record.run, b.record.run)
    changed = {}
    for node in new:
        if node in old:
            names = ["type", "config", "params", *(_SHAPES if is_concrete else ())]
            # Ops move to another host when layers come or go, and that is no change of theirs.
            if is_concrete and set(old.succ[node]) == set(new.succ[node]):
                names.append("ops")
            pairs = {name: (old.nodes[node][name], new.nodes[node][name]) for name in names}
            if differing := {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}:
                changed[node] = differing
    edges_added, edges_removed = _edges_only_in(new, old), _edges_only_in(old, new)
    before, after = _block_counts(a.record), _block_counts(b.record)
    blocks = {path: (before[path], n) for path, n in after.items() if before.get(path, n) != n}

    counts = (
        f"{len(added)} added, {len(removed)} removed, {len(changed)} changed, "
        f"{plural(len(edges_added) + len(edges_removed), 'edge')} rewired"
    )
    summary = (
        f"{old.name} → {new.name}: {counts}",
        *([f"parameters: {old.graph['params']:,} → {new.graph['params']:,}"]
          if old.graph["params"] != new.graph["params"] else []),
        *(f"{path or new.name}: {m} → {n} blocks" for path, (m, n) in blocks.items()),
        *_presence("-", removed, old, a.record, b.record, blocks),
        *_presence("+", added, new, b.record, a.record, blocks),
        *_changes(changed),
        *_rewirings("-", edges_removed),
        *_rewirings("+", edges_added),
    )  # fmt: skip
    return Diff(added, removed, changed, edges_added, edges_removed, blocks, summary)


def _edges_only_in(graph: nx.DiGraph[str], other: nx.DiGraph[str]) -> list[tuple[str, str]]:
    return [
        (source, target)
        for source, target in graph.edges
        if source in other and target in other and not other.has_edge(source, target)
    ]


def _block_counts(record: Record) -> dict[str, int]:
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
        # Each of these explains the ones after it.
        cause = next((n for n in ("type", "config", "out_shapes", "params") if n in change), None)
        names = [*([cause] if cause else []), *(["ops"] if "ops" in change else [])] or list(change)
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
    if name == "ops":
        before, after = ", ".join(before) or "none", ", ".join(after) or "none"
    return f"{name} {before} → {after}"


def _rewirings(sign: str, edges: list[tuple[str, str]]) -> Iterator[str]:
    """Sources with the same targets share a line: one skip can carry a whole residual stream."""
    for sources, common in fans(edges):
        yield f"{sign} edge {some(sources)} → {some(list(common))}"
