"""Write a graph as GraphML, for networkx, igraph, Gephi and Cytoscape.

GraphML attributes can only be booleans, numbers and strings. So lists are written as JSON strings,
and attributes that are None are left out. Each node also gets a `label`, which viewers display. A
node's `source` is a `<data>` element like its other attributes, and so does not collide with the
XML attribute `source` of an `<edge>`.
"""

from __future__ import annotations

import io
import json
import re
from collections.abc import Mapping
from typing import Any

import networkx as nx

from modflow.record import Ids
from modflow.wording import printable

# Control characters and others that XML forbids or discourages. A carriage return is among them,
# because XML parsers turn it into a newline.
_NOT_XML = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def dumps(graph: nx.DiGraph[str]) -> str:
    """Return the GraphML text. Node ids stay unique even where characters must be escaped."""
    flat: nx.DiGraph[str] = nx.DiGraph()
    flat.graph.update(_flatten(graph.graph))
    unique = Ids(map(str, graph))
    ids = {}
    for node, attributes in graph.nodes(data=True):
        name = _xml_safe(str(node))
        ids[node] = name if name == str(node) else unique.next(name)[0]
        flat.add_nodes_from([(ids[node], _flatten({"label": name, **attributes}))])
    flat.add_edges_from(
        (ids[source], ids[target], _flatten(attributes))
        for source, target, attributes in graph.edges(data=True)
    )
    buffer = io.BytesIO()
    # `nx.write_graphml` uses lxml if it is installed, which would change the bytes of the file.
    nx.write_graphml_xml(flat, buffer)
    return buffer.getvalue().decode()


def _flatten(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes that are not None, converted to the types that GraphML has."""
    flat = {}
    for name, value in attributes.items():
        if value is not None:
            if type(value) not in (bool, int, float, str):
                value = json.dumps(value, default=str)
            flat[_xml_safe(str(name))] = _xml_safe(value) if isinstance(value, str) else value
    return flat


def _xml_safe(text: str) -> str:
    """Return `text` with the characters that would not survive in XML escaped by backslashes."""
    return _NOT_XML.sub(lambda match: printable(match[0]), text)
