"""One HTML file that works offline. The scripts in `assets` lay the graph out in the browser."""

from __future__ import annotations

import html
import json
import re
from dataclasses import replace
from importlib import resources
from typing import Any

import networkx as nx

from modflow.errors import LimitError
from modflow.render.boxes import Box
from modflow.render.labels import FAMILIES, family, ops_text, printable, shapes_text, shorten, title
from modflow.render.layout import Layout
from modflow.render.repeats import Repeat
from modflow.view import View, build

_MOST_EDGES = 100_000  # with skips; beyond this the page goes without them


def to_html(graph: nx.DiGraph[str], view: View | None, collapse: bool | None) -> str:
    layout = Layout(graph, view, collapse, every_block=True)
    position = {node: at for at, node in enumerate(graph)}
    edges: list[list[int]] = [[] for _ in graph]
    skips: list[list[int]] = [[] for _ in graph]
    hidden = _hidden_skips(graph, view)
    for source, target, skip in (*graph.edges(data="skip", default=False), *(hidden or ())):
        (skips if skip else edges)[position[target]].append(position[source])
    data = {
        "title": printable(title(graph)),
        "notes": [printable(note) for note in graph.graph.get("notes", ())],
        "families": {each.name: each.color for each in FAMILIES},
        "nodes": [_node(node, facts) for node, facts in graph.nodes(data=True)],
        "edges": edges,
        "skips": skips,
        "hasSkips": hidden is not None,
        "showSkips": not graph.graph.get("reduce", True),
        "tree": [_item(layout, item) for item in layout.root.items],
    }
    parts = {
        "title": html.escape(printable(graph.name)),
        "style": _asset("page.css"),
        "script": _asset("arrange.js") + _asset("page.js"),
        # Inside a script element only "<" can start trouble.
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], _asset("page.html"))


def _hidden_skips(graph: nx.DiGraph[str], view: View | None) -> list[tuple[str, str, bool]] | None:
    """The edges that reduction dropped, or None if there are too many."""
    if view is None or not view.options.reduce:
        return []
    whole: nx.DiGraph[str] = nx.DiGraph()
    try:
        options, limits = (
            replace(view.options, reduce=False),
            replace(view.limits, edges=_MOST_EDGES),
        )
        build(whole, view.record, options, limits)
    except LimitError:
        return None
    return [
        (source, target, True)
        for (source, target), facts in whole.edges.items()
        if facts["skip"]
        and source in graph
        and target in graph
        and not graph.has_edge(source, target)
    ]


def _node(node: str, facts: dict[str, Any]) -> dict[str, Any]:
    described = {
        "id": node,
        "type": facts.get("type"),
        "family": family(facts).name,
        "config": facts.get("config"),
        "input": shapes_text(facts.get("in_shapes", ())),
        "output": shapes_text(facts.get("out_shapes", ())),
        "ops": ops_text(facts.get("ops", ())),
        "brief": shorten(ops_text(facts.get("ops", ()), brief=True), 40),
        "aliases": ", ".join(facts.get("aliases", ())),
        "params": facts.get("params"),
        "frozen": facts.get("params", 0) - facts.get("trainable", 0),
        "functional": facts.get("functional"),
    }
    return {k: printable(v) if isinstance(v, str) else v for k, v in described.items() if v}


def _item(layout: Layout, box: Box) -> Any:
    """A node's position, or a module or a repeat with its items."""
    if not box.items:
        return box.start
    params = layout.params(box.start, box.end)
    if isinstance(box, Repeat):
        name, count = layout.heading(box)
        blocks = [[_item(layout, item) for item in block] for block in (box.items, *box.others)]
        remarks = [printable(remark) for remark in layout.remarks(box)]
        facts = {"prefix": printable(layout.prefix(box)), "remarks": remarks, "blocks": blocks}
        return {"path": printable(name), "type": printable(count), "params": params, **facts}
    items = [_item(layout, item) for item in box.items]
    if len(items) == 1:
        return items[0]
    kind = printable(layout.type_of(box))
    return {"path": printable(box.path), "type": kind, "params": params, "items": items}


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")
