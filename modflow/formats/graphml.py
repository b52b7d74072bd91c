"""Write a graph as GraphML, for networkx, igraph, Gephi and Cytoscape.

GraphML attributes can only be booleans, numbers and strings. So lists are written as JSON strings,
and attributes that are None are left out. Each node also gets a `label`, which viewers display. A
node's `source` is a `<data>` element like its other attributes, and so does not collide with the
XML attribute `source` of an `<edge>`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree

import networkx as nx
from networkx.readwrite.graphml import GraphMLWriter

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
    # `nx.write_graphml` uses lxml if it is installed, which would change the bytes of the file.
    writer = GraphMLWriter(flat)
    _arrange_for_viewers(writer.xml, _xml_safe(str(graph.name)) or "graph")
    ElementTree.indent(writer.xml)
    return ElementTree.tostring(writer.xml, "utf-8", xml_declaration=True).decode() + "\n"  # type: ignore[no-any-return]


def _arrange_for_viewers(root: ElementTree.Element, name: str) -> None:
    """Change what networkx writes in the ways that Cytoscape and Gephi need.

    Cytoscape gives a `<data>` element to the last node or edge before it, so the graph's own must
    come first. Gephi gives keys such as `d3` and `d7` meanings of its own, so each key is named
    after its attribute. An attribute of several kinds of element has a key for each.
    """
    (graph,) = root.findall("graph")
    graph.set("id", _as_id(name))
    graph[:] = sorted(graph, key=lambda element: element.tag != "data")
    ids: dict[str | None, str] = {}
    for key in sorted(root.findall("key"), key=lambda key: key.get("for") != "node"):
        wanted = _as_id(key.attrib["attr.name"])
        while wanted in ids.values() or re.fullmatch(r"d\d+", wanted):
            wanted = f"{key.get('for')}_{wanted}"
        ids[key.get("id")] = wanted
        key.set("id", wanted)
    for data in graph.iter("data"):
        data.set("key", ids[data.get("key")])


def _as_id(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name) or "_"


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
