"""GraphML, with typed attributes and a label."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Mapping
from typing import Any

import networkx as nx

from modflow.record import Ids
from modflow.wording import printable

# XML cannot carry these at all, and its readers turn a carriage return into a newline.
_NOT_XML = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def dumps(graph: nx.DiGraph[str]) -> str:
    flat: nx.DiGraph[str] = nx.DiGraph()
    flat.graph.update(_flatten(graph.graph))
    unique = Ids(map(str, graph))
    ids = {}
    for node, attributes in graph.nodes(data=True):
        name = _text(str(node))
        ids[node] = name if name == str(node) else unique.next(name)[0]
        flat.add_nodes_from([(ids[node], _flatten({"label": name, **attributes}))])
    flat.add_edges_from(
        (ids[source], ids[target], _flatten(attributes))
        for source, target, attributes in graph.edges(data=True)
    )
    buffer = io.BytesIO()
    nx.write_graphml_xml(flat, buffer)  # not lxml's writer, so the bytes are the same everywhere
    return buffer.getvalue().decode()


def _flatten(attributes: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in attributes.items():
        if value is not None:
            if type(value) not in (bool, int, float, str):
                value = json.dumps(value, default=str)
            flat[_text(str(name))] = _text(value) if isinstance(value, str) else value
    return flat


def _text(text: str) -> str:
    return _NOT_XML.sub(lambda match: printable(match[0]), text)
