"""Merge the graphs of two models into one, with their differences marked, for `Diff.save`.

The merged graph has the second model's nodes, and each removed node where it used to run. A node or
an edge that differs has the attribute `CHANGE`, which the pictures and the page draw. For a
picture, each module in which nothing differs becomes one node.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import networkx as nx

from modflow.analysis.diff import Changes
from modflow.analysis.repeats.boxes import Box, nest
from modflow.render.labels import CHANGE, CHANGE_TEXT, IS_CLOSED, MODULE_TYPES, TITLE


def merged_graph(changes: Changes) -> nx.DiGraph[str]:
    """Return the graph of both models, with every node of each."""
    found, old, new = changes.diff, changes.old, changes.new
    removed, added = set(found.removed), set(found.added)
    names = {node: found.renamed.get(node, node) for node in old}
    names |= {node: f"{node} (removed)" if node in new else node for node in removed}
    following: dict[str | None, list[str]] = {}  # the removed nodes that ran after each kept one
    previous = None
    for node in old:
        if node in removed:
            following.setdefault(previous, []).append(node)
        else:
            previous = names[node]
    graph: nx.DiGraph[str] = nx.DiGraph(name=f"{old.name} → {new.name}")
    graph.graph.update({TITLE: str(found).partition("\n")[0], MODULE_TYPES: changes.module_types})
    for kept in (None, *new):
        if kept is not None:
            graph.add_node(
                kept, **new.nodes[kept], **{CHANGE: "added" if kept in added else "same"}
            )
        for node in following.get(kept, ()):
            graph.add_node(names[node], **old.nodes[node], **{CHANGE: "removed"})
    for before, after in found.renamed.items():
        graph.nodes[after]["aliases"] = [before, *graph.nodes[after]["aliases"]]
    for (side, node), text in changes.texts:
        _mark(graph.nodes[names[node] if side == "old" else node], text)

    lost = {(names[u], names[v]) for u, v in old.edges if u in removed or v in removed}
    graph.add_edges_from(new.edges)
    for edge in new.edges:
        if not added.isdisjoint(edge):
            graph.edges[edge][CHANGE] = "added"
    graph.add_edges_from(sorted(lost), **{CHANGE: "removed"})
    direct = {*new.edges, *((names[u], names[v]) for u, v in old.edges)}
    for change, edges in (("added", found.edges_added), ("removed", found.edges_removed)):
        skips = [edge for edge in _shortest(edges, graph) if edge not in direct]
        for source, target in [edge for edge in edges if edge in direct] + skips:
            graph.add_edge(source, target, **{CHANGE: change})
            # A layer that was put in between, or taken out, explains the edge already.
            if all(graph.nodes[x][CHANGE] not in ("added", "removed") for x in graph.pred[target]):
                _mark(graph.nodes[target], f"{'gains' if change == 'added' else 'loses'} an input")
    return graph


def _mark(facts: dict[str, Any], text: str) -> None:
    facts[CHANGE] = "changed" if facts[CHANGE] == "same" else facts[CHANGE]
    facts[CHANGE_TEXT] = tuple(dict.fromkeys((*facts.get(CHANGE_TEXT, ()), text)))


def _shortest(edges: list[tuple[str, str]], graph: nx.DiGraph[str]) -> list[tuple[str, str]]:
    """Return the edges that span no other one.

    Removing one residual connection removes the edges from all earlier blocks to all later ones.
    """
    position = {node: at for at, node in enumerate(graph)}
    nearest_source = {v: u for u, v in sorted(edges, key=lambda edge: position[edge[0]])}
    by_target = sorted(nearest_source.items(), key=lambda item: -position[item[0]])
    return list({u: v for v, u in by_target}.items())


def with_unchanged_closed(graph: nx.DiGraph[str]) -> nx.DiGraph[str]:
    """Return a merged graph in which each outermost module without a change is one node."""
    ids, facts = list(graph), list(graph.nodes.values())
    closed: nx.DiGraph[str] = nx.DiGraph(**graph.graph)
    shown_as = {}
    for box in _to_show(nest(graph).items, facts):
        name, attributes = ids[box.start], facts[box.start]
        if box.end - box.start > 1:
            name, attributes = box.path, _closed(box, facts, graph.graph[MODULE_TYPES])
            while name in closed or name in graph:  # A module may run again after other nodes.
                name += "'"
        closed.add_node(name, **attributes)
        shown_as.update(dict.fromkeys(ids[box.start : box.end], name))
    for source, target, attributes in graph.edges(data=True):
        if shown_as[source] != shown_as[target]:
            closed.add_edge(shown_as[source], shown_as[target], **attributes)
    return closed


def _to_show(boxes: list[Box], facts: list[dict[str, Any]]) -> Iterator[Box]:
    for box in boxes:
        if box.items and any(each[CHANGE] != "same" for each in facts[box.start : box.end]):
            yield from _to_show(box.items, facts)
        else:
            yield box


def _closed(box: Box, facts: list[dict[str, Any]], types: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes of the node that stands for an unchanged module."""
    inside = facts[box.start : box.end]
    return {
        "kind": "layer",
        "path": box.path,
        "type": types.get(box.path, ("",))[0],
        "in_shapes": next((each["in_shapes"] for each in inside if each["in_shapes"]), []),
        "out_shapes": inside[-1]["out_shapes"],
        "params": sum(each["params"] for each in inside if each["call"] == 1),
        "macs": sum(each["macs"] or 0 for each in inside),
        CHANGE: "same",
        IS_CLOSED: True,
    }
