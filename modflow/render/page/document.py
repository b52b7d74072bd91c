"""One HTML file that works offline. The scripts beside this file lay the graph out."""

from __future__ import annotations

import html
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from importlib import resources
from typing import Any

import networkx as nx

from modflow.analysis.repeats.boxes import Box
from modflow.analysis.repeats.finder import Repeat
from modflow.errors import LimitError
from modflow.render.colors import RAMP, Measure
from modflow.render.labels import FAMILIES, MODULE, family, ops_text, title
from modflow.render.layout import Layout
from modflow.views.view import View
from modflow.wording import printable, shapes_text, shorten

Edges = dict[str, list[tuple[int, int]]]  # "edges" and "skips", as pairs of positions

_SCRIPTS = ("arrange", "boxes", "drawing", "panel", "camera", "page")
_MOST_EDGES = 100_000  # with skips; beyond this the page goes without them


def to_html(
    graph: nx.DiGraph[str], view: View | None, collapse: bool | None, measure: Measure | None = None
) -> str:
    layout = Layout(graph, view, collapse, every_block=True)
    hidden = _hidden_skips(graph, view)
    edges: dict[Box | None, Edges] = defaultdict(lambda: {"edges": [], "skips": []})
    for source, target, skip in (*graph.edges(data="skip", default=False), *(hidden or ())):
        pair = layout.position[source], layout.position[target]
        edges[layout.hidden_by(*pair)]["skips" if skip else "edges"].append(pair)
    data = {
        "title": printable(title(graph)),
        "notes": [printable(note) for note in graph.graph.get("notes", ())],
        "families": {each.name: each.color for each in FAMILIES},
        "meanings": {each.name: each.meaning for each in FAMILIES},
        "measure": measure
        and {
            "name": printable(measure.name),
            "ramp": RAMP,
            "given": {printable(k): v for k, v in (measure.given or {}).items() if k not in graph},
        },
        "nodes": [_node(layout, at, measure) for at in range(len(graph))],
        "modules": list(_other_modules(layout)),
        **edges[None],
        "hasSkips": hidden is not None,
        "showSkips": not graph.graph.get("reduce", True),
        "tree": [_item(layout, item, edges) for item in layout.root.items],
    }
    parts = {
        "title": html.escape(printable(graph.name)),
        "style": _asset("page.css"),
        "script": "".join(_asset(f"{name}.js") for name in _SCRIPTS),
        # Inside a script element only "<" can start trouble.
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], _asset("page.html"))


def _hidden_skips(graph: nx.DiGraph[str], view: View | None) -> list[tuple[str, str, bool]] | None:
    """The edges that reduction dropped, or None if there are too many."""
    if view is None or not view.options.reduce:
        return []
    options, limits = replace(view.options, reduce=False), replace(view.limits, edges=_MOST_EDGES)
    try:
        whole = view.rebuilt(options, limits)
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


def _other_modules(layout: Layout) -> Iterator[tuple[str, str, int]]:
    """For the search: each called module that is no node, its class and the node that shows it."""
    view, seen = layout.view, set(layout.ids)
    for position, node in enumerate(layout.ids):
        if view is not None and node in view.step:
            for step in (view.step[node], *view.inside.get(node, ()), *view.hosted[node]):
                for module in map(
                    view.record.module_of, view.record.enclosing(view.record.steps[step].call)
                ):
                    if module.path and module.path not in seen:
                        seen.add(module.path)
                        yield printable(module.path), printable(module.type), position


def _node(layout: Layout, at: int, measure: Measure | None) -> dict[str, Any]:
    node, facts = layout.ids[at], layout.facts[at]
    described = {
        "id": node,
        "type": facts.get("type"),
        "family": (MODULE if layout.is_closed(at) else family(facts)).name,
        "config": facts.get("config"),
        "input": shapes_text(facts.get("in_shapes", ())),
        "output": shapes_text(facts.get("out_shapes", ())),
        "ops": ops_text(facts.get("ops", ())),
        "brief": shorten(layout.brief(facts.get("ops", [])), 40),
        "aliases": ", ".join(facts.get("aliases", ())),
        "params": facts.get("params"),
        "macs": facts.get("macs"),
        "tied": ", ".join(facts.get("tied", ())),
        "frozen": facts.get("params", 0) - facts.get("trainable", 0),
        "functional": facts.get("functional"),
    }
    kept = {k: printable(v) if isinstance(v, str) else v for k, v in described.items() if v}
    value = measure and measure.of(node, facts, layout.view)
    return kept if value is None else kept | {"value": value}


def _item(layout: Layout, box: Box, edges: dict[Box | None, Edges]) -> Any:
    """A node's position, or a module or a repeat with its items and the edges that it hides."""
    if not box.items:
        return box.start
    params = layout.params(box.start, box.end)
    if isinstance(box, Repeat):
        name, count = layout.heading(box)
        blocks = [
            [_item(layout, item, edges) for item in block] for block in (box.items, *box.others)
        ]
        remarks = [printable(remark) for remark in layout.remarks(box)]
        facts = {"prefix": printable(layout.prefix(box)), "remarks": remarks, "blocks": blocks}
        return {
            "path": printable(name),
            "type": printable(count),
            "params": params,
            **facts,
            **edges[box],
        }
    items = [_item(layout, item, edges) for item in box.items]
    if len(items) == 1:
        return items[0]
    kind = printable(layout.type_of(box))
    return {
        "path": printable(box.path),
        "type": kind,
        "params": params,
        **_shapes(layout, box),
        "items": items,
        **edges[box],
    }


def _shapes(layout: Layout, box: Box) -> dict[str, str]:
    """What a module takes and gives. One that is never called, as a list is, goes by its ends."""
    shapes = (
        layout.facts[box.start].get("in_shapes", ()),
        layout.facts[box.end - 1].get("out_shapes", ()),
    )
    if (view := layout.view) and (step := view.step.get(layout.ids[box.end - 1])) is not None:
        for call in view.record.enclosing(view.record.steps[step].call):
            if view.record.module_of(call).path == box.path:
                shapes = view.record.calls[call].in_shapes, view.record.calls[call].out_shapes
    return {"input": shapes_text(shapes[0]), "output": shapes_text(shapes[1])}


def _asset(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")
