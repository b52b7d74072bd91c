"""The whole trace as JSON. docs/formats.md describes it; every release reads all earlier versions."""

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
from modflow.view import View, build

FORMAT, VERSION = "modflow", 1
_TABLES = {"modules": Module, "weights": Weight, "calls": Call, "steps": Step}

G = TypeVar("G", bound="nx.DiGraph[str]")


def dumps(graph: nx.DiGraph[str], view: View) -> str:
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

    unedited: nx.DiGraph[str] = nx.DiGraph()
    build(unedited, record, view.options, view.limits)
    try:
        if (edited := json.dumps(_contents(graph))) != json.dumps(_contents(unedited)):
            lines.append(f'"edited": {edited}')
    except (TypeError, ValueError) as error:
        raise ModflowError(
            f"An attribute that was added to the graph has no JSON form ({error}). "
            "Remove it, or save graph.view(), which has no edits."
        ) from error
    return "{\n" + ",\n".join(lines) + "\n}\n"


def read(path: str | os.PathLike[str], make: Callable[[Record, ViewOptions, Limits], G]) -> G:
    if not isinstance(path, str | os.PathLike):
        raise ModflowError(f"load takes the path of a .json file, not {path!r}.")
    document = _parse(Path(path).expanduser())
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


def _parse(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModflowError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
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
