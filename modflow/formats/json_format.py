"""The whole trace as JSON, as docs/formats.md describes it. Earlier versions stay readable."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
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
_SINCE_VERSION_1 = ("macs", "weight_bytes", "out_bytes", "out_dtypes", "tied", "unknown_costs")
_VIEW = ("depth", "fold", "reduce", "roll")
_LIMITS = ("ops", "input_bytes", "edges", "growth_bytes")

G = TypeVar("G", bound="nx.DiGraph[str]")


def dumps(view: View, graph: nx.DiGraph[str] | None = None) -> str:
    """The trace and its view. If `graph` is that view with edits, they are kept too."""
    document = {
        "format": FORMAT,
        "version": VERSION,
        "view": {name: getattr(view.options, name) for name in (*_VIEW, "open")},
        "limits": {name: getattr(view.limits, name) for name in _LIMITS},
        **schema.to_document(view.record),
    }
    lines = []
    for key, value in document.items():
        if key in schema.TABLES and value:  # a row a line, so that a change shows well in a diff
            lines.append(f'"{key}": [\n' + ",\n".join(map(json.dumps, value)) + "\n]")
        else:
            lines.append(f'"{key}": {json.dumps(value)}')
    if graph is not None and (edited := _edited(graph, view)):
        lines.append(f'"edited": {edited}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _edited(graph: nx.DiGraph[str], view: View) -> str | None:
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
    if not isinstance(path, str | os.PathLike):
        raise ModflowError(f"load takes the path of a .json file, not {path!r}.")
    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ModflowError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    return loads(content, os.fspath(path), make)


def loads(content: bytes, path: str, make: Callable[[Record, ViewOptions, Limits], G]) -> G:
    document = _parse(content, path)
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
            _apply_edits(graph, document["edited"], is_old=record.operations is None)
    except (*_SIGNS_OF_DAMAGE, ModflowError, nx.NetworkXException) as error:
        what = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModflowError(f"{path} is damaged ({what}). Save the graph again.") from error
    return graph


def _parse(content: bytes, path: str) -> dict[str, Any]:
    foreign = f"{path} is not a modflow graph. load reads what graph.save('net.json') writes."
    try:
        document = json.loads(content)  # from bytes, so that it allows for a byte-order mark
    except (ValueError, RecursionError) as error:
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


def with_later_attributes(rebuilt: nx.DiGraph[str], totals: Any, nodes: Any) -> tuple[Any, Any]:
    """The contents of a graph from version 1, with the attributes that graphs have gained since."""

    def completed(saved: dict[str, Any], fresh: Mapping[str, Any]) -> dict[str, Any]:
        return {name: fresh[name] for name in _SINCE_VERSION_1 if name in fresh} | saved

    completed_nodes = [
        (node, completed(facts, rebuilt.nodes.get(node, {}))) for node, facts in nodes
    ]
    return completed(totals, rebuilt.graph), completed_nodes


def _apply_edits(graph: nx.DiGraph[str], edited: dict[str, Any], *, is_old: bool) -> None:
    totals, nodes = edited["graph"], edited["nodes"]
    if is_old:
        totals, nodes = with_later_attributes(graph, totals, nodes)
    graph.clear()
    graph.graph.update(totals)
    for node, attributes in nodes:
        for name in attributes.keys() & {"in_shapes", "out_shapes"}:
            attributes[name] = [tuple(shape) for shape in attributes[name]]
        graph.add_nodes_from([(node, attributes)])
    for source, target, attributes in edited["edges"]:
        if source not in graph or target not in graph:
            raise ValueError("its edited edges refer to what is not there")
        graph.add_edges_from([(source, target, attributes)])
