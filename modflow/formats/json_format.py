"""Save a whole trace as JSON and load it again, as docs/formats.md describes.

A file holds the record and the options of one view, and loading rebuilds the graph from these. If
the user edited the graph, the file also holds its nodes and edges as they stood. A pickled graph
contains the same JSON. Files of earlier versions stay readable: `record/migrations.py` updates
their tables, and `replace_contents` updates their saved nodes.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import networkx as nx

from modflow.errors import ModflowError
from modflow.options import Limits, ViewOptions
from modflow.record import Record, schema
from modflow.record.migrations import migrate
from modflow.record.schema import VERSION
from modflow.views.view import View

FORMAT = "modflow"
_SIGNS_OF_DAMAGE = (KeyError, IndexError, TypeError, ValueError, AttributeError)
# The attributes of nodes and of the graph that each version of the format introduced.
_ATTRIBUTES_ADDED_IN = {
    2: ("macs", "weight_bytes", "out_bytes", "out_dtypes", "tied", "unknown_costs"),
    3: ("source",),
}
# The values of those attributes for a node that the trace lacks, such as one that the user added.
_UNTRACED_NODE = {"source": None}
_VIEW = ("depth", "fold", "reduce", "roll")
_LIMITS = ("ops", "input_bytes", "edges", "growth_bytes")

G = TypeVar("G", bound="nx.DiGraph[str]")


def dumps(view: View, graph: nx.DiGraph[str] | None = None) -> str:
    """Return the JSON text of a trace and its view, with the edits of `graph` if it has any."""
    document = {
        "format": FORMAT,
        "version": VERSION,
        "view": {name: getattr(view.options, name) for name in (*_VIEW, "open")},
        "limits": {name: getattr(view.limits, name) for name in _LIMITS},
        **schema.to_document(view.record),
    }
    lines = []
    for key, value in document.items():
        if key in schema.TABLES and value:  # One row per line keeps text diffs small.
            lines.append(f'"{key}": [\n' + ",\n".join(map(json.dumps, value)) + "\n]")
        else:
            lines.append(f'"{key}": {json.dumps(value)}')
    if graph is not None and (edited := _edited_contents(graph, view)):
        lines.append(f'"edited": {edited}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _edited_contents(graph: nx.DiGraph[str], view: View) -> str | None:
    """Return the graph's contents as JSON, or None if they are those of the unedited view."""
    unedited = view.rebuilt(view.options)
    try:
        text = json.dumps(_contents(graph))
    except (TypeError, ValueError) as error:
        raise ModflowError(
            f"An attribute that was added to the graph has no JSON form ({error}). "
            "Remove it, or save graph.view(), which has no edits."
        ) from error
    return None if text == json.dumps(_contents(unedited)) else text


def read(path: str | os.PathLike[str], make: Callable[[Record, ViewOptions, Limits], G]) -> G:
    """Return the graph in the JSON file at `path`. `make` is as in `loads`."""
    if not isinstance(path, str | os.PathLike):
        raise ModflowError(f"load takes the path of a .json file, not {path!r}.")
    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ModflowError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    return loads(content, os.fspath(path), make)[0]


def loads(
    content: bytes, path: str, make: Callable[[Record, ViewOptions, Limits], G]
) -> tuple[G, int]:
    """Return the graph that `content` holds, and the format version in which it was saved.

    Args:
        path: Names the content in error messages.
        make: Builds the graph from a record. It is passed in because `graph.py` imports this file.
    """
    document = _parse(content, path)
    version = document["version"]  # Read now, because `migrate` overwrites it.
    try:
        record = schema.from_document(migrate(document))
        options = ViewOptions(
            **{name: document["view"][name] for name in _VIEW},
            open=document["view"].get("open", ()),
        )
        limits = {name: document["limits"][name] for name in _LIMITS}
        graph = make(
            record, options, Limits.parse({k: n for k, n in limits.items() if n is not None})
        )
        if "edited" in document:
            _apply_edits(graph, document["edited"], version)
    except (*_SIGNS_OF_DAMAGE, ModflowError, nx.NetworkXException) as error:
        what = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModflowError(f"{path} is damaged ({what}). Save the graph again.") from error
    return graph, version


def _parse(content: bytes, path: str) -> dict[str, Any]:
    """Return the JSON document. Raise if it is not modflow's, is damaged or is too new."""
    foreign = f"{path} is not a modflow graph. load reads what graph.save('net.json') writes."
    try:
        document = json.loads(content)  # Given bytes, it detects UTF-16 and byte-order marks.
    except (ValueError, RecursionError) as error:
        # If the content begins as modflow's files do, it is a damaged file and not a foreign one.
        start = b"".join(content[:80].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe").split())
        ours = b'{"format":"modflow"'
        if not ours.startswith(start[: len(ours)]):
            raise ModflowError(foreign) from error
        raise ModflowError(f"{path} is cut off or damaged ({error}). Save it again.") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ModflowError(foreign)
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise ModflowError(f"{path} is damaged (its version is {version!r}). Save the graph again.")
    if version > VERSION:
        raise ModflowError(
            f"{path} has format version {version}, from a newer modflow; this one reads up to "
            f"version {VERSION}. Upgrade modflow."
        )
    return document


def _contents(graph: nx.DiGraph[str]) -> dict[str, Any]:
    return {
        "graph": graph.graph,
        "nodes": list(graph.nodes(data=True)),
        "edges": list(graph.edges(data=True)),
    }


def replace_contents(
    graph: nx.DiGraph[str],
    version: int,
    attributes: Mapping[str, Any],
    nodes: Iterable[tuple[str, Mapping[str, Any]]],
    edges: Iterable[tuple[str, str, dict[str, Any]]],
) -> None:
    """Replace the attributes, nodes and edges of a freshly rebuilt graph by saved ones.

    Attributes that were introduced after the format `version` of the saved contents keep their
    rebuilt values. A saved value always wins, since a user may have set an attribute of that name.
    """
    later = {name for at, names in _ATTRIBUTES_ADDED_IN.items() if at > version for name in names}

    def completed(saved: Mapping[str, Any], rebuilt: Mapping[str, Any]) -> dict[str, Any]:
        # The rebuilt order of the keys is kept, or else `dumps` would take the graph for edited.
        kept = {name: value for name, value in rebuilt.items() if name in later or name in saved}
        return {**kept, **saved}

    attributes = completed(attributes, graph.graph)
    nodes = [
        (node, completed(saved, graph.nodes.get(node, _UNTRACED_NODE))) for node, saved in nodes
    ]
    graph.clear()
    graph.graph.update(attributes)
    graph.add_nodes_from(nodes)
    graph.add_edges_from(edges)


def _apply_edits(graph: nx.DiGraph[str], edited: dict[str, Any], version: int) -> None:
    """Check a file's `edited` section, and make it the contents of the graph."""
    nodes = dict(edited["nodes"])
    for attributes in nodes.values():
        for name in attributes.keys() & {"in_shapes", "out_shapes"}:  # JSON has no tuples.
            attributes[name] = [tuple(shape) for shape in attributes[name]]
    if any(source not in nodes or target not in nodes for source, target, _ in edited["edges"]):
        raise ValueError("an edited edge refers to a node that is missing")
    replace_contents(graph, version, edited["graph"], nodes.items(), edited["edges"])
