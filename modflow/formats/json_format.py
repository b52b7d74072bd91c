"""The whole trace as JSON, as docs/formats.md describes it. Earlier versions stay readable."""

from __future__ import annotations

import json
import os
import types
import typing
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import networkx as nx

from modflow.errors import ModflowError
from modflow.options import Limits, ViewOptions
from modflow.record import Call, Module, Record, Step, Weight
from modflow.views.view import View

FORMAT, VERSION = "modflow", 1
_TABLES = {"modules": Module, "weights": Weight, "calls": Call, "steps": Step}

G = TypeVar("G", bound="nx.DiGraph[str]")


def dumps(view: View, graph: nx.DiGraph[str] | None = None) -> str:
    """The trace and its view. If `graph` is that view with edits, they are kept too."""
    record = view.record
    head = {"format": FORMAT, "version": VERSION, "run": record.run, "mode": record.mode}
    head |= {"notes": record.notes, "view": vars(view.options), "limits": vars(view.limits)}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in head.items()]
    for name, cls in _TABLES.items():  # a row a line, so that a change shows well in a diff
        keys = [field.name for field in fields(cls)]
        rows = (
            json.dumps({key: getattr(row, key) for key in keys}) for row in getattr(record, name)
        )
        lines.append(f'"{name}": [\n' + ",\n".join(rows) + "\n]")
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
        tables = {
            name: [_convert(cls)(row) for row in document[name]] for name, cls in _TABLES.items()
        }
        notes = list(_convert(tuple[str, ...])(document["notes"]))
        record = Record(**tables, run=document["run"], mode=document["mode"], notes=notes)
        _check_references(record)
        options, limits = ViewOptions(**document["view"]), _convert(Limits)(document["limits"])
        graph = make(record, options, limits)
        if "edited" in document:
            _apply_edits(graph, document["edited"])
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, ModflowError) as error:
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


@cache
def _convert(annotation: Any) -> Callable[[Any], Any]:
    """A function that checks a JSON value against an annotation, and turns lists into tuples."""
    arguments = typing.get_args(annotation)
    if isinstance(annotation, types.UnionType):
        return lambda value: None if value is None else _convert(arguments[0])(value)
    if typing.get_origin(annotation) is tuple:
        return lambda value: tuple(map(_convert(arguments[0]), _convert(list)(value)))
    if hasattr(annotation, "__dataclass_fields__"):
        hints = typing.get_type_hints(annotation)
        return lambda row: annotation(
            **{key: _convert(hint)(row[key]) for key, hint in hints.items()}
        )

    def check(value: Any) -> Any:
        if type(value) is not annotation or (annotation is int and value < 0):
            raise TypeError(f"{value!r:.40} stands where a valid {annotation.__name__} should")
        return value

    return check


def _check_references(record: Record) -> None:
    weights, modules, calls = len(record.weights), len(record.modules), len(record.calls)
    is_sound = {
        "modules": modules and all(
            m.classes and (m.parent is None or m.parent < at) and m.same <= at
            and all(weight < weights for weight in m.weights)
            and m.role in ("layer", "leaf", "container", "part")
            for at, m in enumerate(record.modules)
        ),
        "calls": calls and all(
            c.module < modules and (c.parent is None or c.parent < at)
            for at, c in enumerate(record.calls)
        ),
        "steps": all(
            s.call < calls and all(source < at for source, _ in s.inputs)
            and all(weight < weights for weight in s.weights)
            and s.kind in ("input", "output", "layer", "parameter", "op")
            for at, s in enumerate(record.steps)
        ),
    }  # fmt: skip
    for table, sound in is_sound.items():
        if not sound:
            raise ValueError(f"its {table} refer to what is not there")


def _contents(graph: nx.DiGraph[str]) -> dict[str, Any]:
    return {
        "graph": graph.graph,
        "nodes": list(graph.nodes(data=True)),
        "edges": list(graph.edges(data=True)),
    }


def _apply_edits(graph: nx.DiGraph[str], edited: dict[str, Any]) -> None:
    graph.clear()
    graph.graph.update(edited["graph"])
    for node, attributes in edited["nodes"]:
        for name in attributes.keys() & {"in_shapes", "out_shapes"}:
            attributes[name] = [tuple(shape) for shape in attributes[name]]
        graph.add_nodes_from([(node, attributes)])
    graph.add_edges_from(map(tuple, edited["edges"]))
