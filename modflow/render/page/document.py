"""Writing the page: one HTML file that holds its data, style and scripts, and so works offline.

The graph goes in as JSON without positions. The scripts beside this file lay it out in the browser,
again each time that a module is opened or closed.
"""

from __future__ import annotations

import html
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from importlib import resources
from itertools import zip_longest
from typing import Any

import networkx as nx

from modflow.analysis.repeats.boxes import Box
from modflow.analysis.repeats.finder import Repeat
from modflow.errors import LimitError
from modflow.render.colors import RAMP, Measure
from modflow.render.labels import CHANGE, CHANGE_TEXT, FAMILIES, SIGNS, notes, ops_text, title
from modflow.render.layout import Layout
from modflow.views.view import View
from modflow.wording import printable, shapes_text

Edges = dict[str, list[tuple[int, int]]]  # Pairs of positions, under "edges" and "skips".

# They are joined into one script in this order, and share its global scope.
_SCRIPTS = ("arrange", "boxes", "drawing", "panel", "search", "camera", "saving", "address", "page")
_MOST_EDGES = 100_000  # If the skips would bring the edges above this, the page has no skips.


def to_html(
    graph: nx.DiGraph[str],
    view: View | None,
    collapse: bool | None,
    measure: Measure | None,
    skips: bool,
) -> str:
    """Return the page for a graph.

    In the page's data, `nodes` describes each node, and `tree` nests their positions in modules and
    repeats. Each edge is stored with the innermost box that hides it while closed, so the page only
    has to look at the edges of open boxes.
    """
    layout = Layout(graph, view, collapse, every_block=True)
    hidden = _implied_edges(graph, view)
    edges: dict[Box | None, Edges] = defaultdict(lambda: {"edges": [], "skips": []})
    for source, target, skip in (*graph.edges(data="skip", default=False), *(hidden or ())):
        pair = layout.position[source], layout.position[target]
        edges[layout.hidden_by(*pair)]["skips" if skip else "edges"].append(pair)
    data = {
        "title": printable(title(graph)),
        "notes": [printable(note) for note in notes(graph)],
        "families": {each.name: each.color for each in FAMILIES},
        "meanings": {each.name: each.meaning for each in FAMILIES},
        "measure": measure
        and {
            "name": printable(measure.name),
            "ramp": RAMP,
            "given": {printable(k): v for k, v in (measure.given or {}).items() if k not in graph},
        },
        "nodes": [_node_data(layout, at, measure) for at in range(len(graph))],
        "modules": list(_other_modules(layout)),
        "keys": list(_state_keys(layout).items()),
        **edges[None],
        "isDiff": any(CHANGE in facts for facts in layout.facts),
        "edgeChanges": {
            f"{layout.position[source]} {layout.position[target]}": change
            for source, target, change in graph.edges(data=CHANGE, default="")
            if change
        },
        "hasSkips": hidden is not None,
        "showSkips": skips and not graph.graph.get("reduce", True),
        "tree": [_box_data(layout, item, edges) for item in layout.root.items],
    }
    parts = {
        "title": html.escape(printable(graph.name)),
        "style": _asset("page.css"),
        "script": "".join(_asset(f"{name}.js") for name in _SCRIPTS),
        # Without "<", no text can close the script element that holds the data.
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], _asset("page.html"))


def _implied_edges(graph: nx.DiGraph[str], view: View | None) -> list[tuple[str, str, bool]] | None:
    """Return the edges that reduction dropped from the graph, or None if there are too many.

    The text and the pictures show one skip for each join. The page needs every edge instead, since
    its panel lists all that feeds the selected node, and the reader decides which modules are open.
    """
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
    """Yield the called modules that are not nodes, so that the page's search finds them too.

    Each comes as its path, its class name and a node's position. That is the module's first layer,
    or if it has none, the first node into which one of its ops is folded.
    """
    if (view := layout.view) is None:
        return
    record, seen = view.record, set(layout.ids)
    nodes = [(position, node) for position, node in enumerate(layout.ids) if node in view.step]
    steps = [(at, x) for at, node in nodes for x in (view.step[node], *view.inside.get(node, ()))]
    steps += [(at, step) for at, node in nodes for step in view.hosted[node]]
    for position, step in steps:
        for module in map(record.module_of, record.enclosing(record.steps[step].call)):
            if module.path and module.path not in seen:
                seen.add(module.path)
                yield printable(module.path), printable(module.type), position


def _state_keys(layout: Layout) -> dict[str, int]:
    """Return the name of each parameter and buffer, with the position of the node that shows it.

    That is the node which holds the tensor's module, or else the first that uses the weight. A
    buffer of a container goes with the container's first node. Layers that never ran have no keys.
    """
    if (view := layout.view) is None:
        return {}
    record, keys = view.record, {}
    holder: dict[int, int] = {}
    user: dict[int, int] = {}
    for position, node in reversed(list(enumerate(layout.ids))):
        user |= dict.fromkeys(view.weights(node), position)
        if node in view.call:
            holder |= dict.fromkeys(record.subtree(record.calls[view.call[node]].module), position)
    first_node = {path: position for path, _, position in _other_modules(layout)}
    for index, module in enumerate(record.modules):
        # Files of the first format version have only the first path of each weight.
        paths = (record.weights[weight].path or "" for weight in module.weights)
        names = module.names or [path.rpartition(".")[2] for path in paths]
        for name, weight in zip_longest(names, module.weights):
            found = holder.get(index, user.get(weight, first_node.get(module.path or "")))
            if module.path is not None and found is not None:
                keys[printable(f"{module.path}.{name}".removeprefix("."))] = found
    return keys


def _node_data(layout: Layout, at: int, measure: Measure | None) -> dict[str, Any]:
    """Return what the page shows of the node at a position. Empty values are left out."""
    node, facts = layout.ids[at], layout.facts[at]
    described = {
        "id": node,
        "type": facts.get("type"),
        "family": layout.family(at).name,
        "config": facts.get("config"),
        "input": shapes_text(facts.get("in_shapes", ())),
        "output": shapes_text(facts.get("out_shapes", ())),
        "ops": ops_text(facts.get("ops", ())),
        "brief": layout.ops_within(facts.get("ops", []), 40),
        "aliases": ", ".join(facts.get("aliases", ())),
        "params": facts.get("params"),
        "macs": facts.get("macs"),
        "tied": ", ".join(facts.get("tied", ())),
        "frozen": facts.get("params", 0) - facts.get("trainable", 0),
        "functional": facts.get("functional"),
        "source": facts.get("source"),
        "sign": SIGNS.get(facts.get(CHANGE, "")),
        "change": "; ".join(facts.get(CHANGE_TEXT, ())),
    }
    kept = {k: printable(v) if isinstance(v, str) else v for k, v in described.items() if v}
    value = measure and measure.of(node, facts, layout.view)
    return kept if value is None else kept | {"value": value}


def _box_data(layout: Layout, box: Box, edges: dict[Box | None, Edges]) -> Any:
    """Return a box for the page's `tree`: a node's position, or a dict for a module or a repeat.

    The dict has the box's contents and the edges that it hides while closed. A module with only one
    item is replaced by that item.
    """
    if not box.items:
        return box.start
    params = layout.params(box.start, box.end)
    if isinstance(box, Repeat):
        name, count = layout.heading(box)
        blocks = [
            [_box_data(layout, item, edges) for item in block] for block in (box.items, *box.others)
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
    items = [_box_data(layout, item, edges) for item in box.items]
    if len(items) == 1:
        return items[0]
    kind = printable(layout.type_of(box))
    return {
        "path": printable(box.path),
        "type": kind,
        "params": params,
        **_module_facts(layout, box),
        "items": items,
        **edges[box],
    }


def _module_facts(layout: Layout, box: Box) -> dict[str, str]:
    """Return the input and output shapes of a module's call, and the line that made the call.

    A module that is never called, such as a `ModuleList`, has no such line. It gets the input of
    its first node and the output of its last.
    """
    shapes = (
        layout.facts[box.start].get("in_shapes", ()),
        layout.facts[box.end - 1].get("out_shapes", ()),
    )
    source = None
    if (view := layout.view) and (step := view.step.get(layout.ids[box.end - 1])) is not None:
        for call in view.record.enclosing(view.record.steps[step].call):
            if view.record.module_of(call).path == box.path:
                shapes = view.record.calls[call].in_shapes, view.record.calls[call].out_shapes
                source = view.record.calls[call].source
    facts = {"input": shapes_text(shapes[0]), "output": shapes_text(shapes[1])}
    return facts | {"source": printable(source)} if source else facts


def _asset(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")
