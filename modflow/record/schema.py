"""Converts a record to and from the JSON data of the current file version.

The columns are listed here, and not taken from the dataclasses, so that those can change without
changing any file. To change the file, raise `VERSION` and add a migration.

Each column has a *reader*, which checks a JSON value and converts it. Readers combine:
`optional(many(COUNT))` accepts null or a list of non-negative integers, and returns None or a
tuple. So a damaged file fails as it is loaded, and not in some later query.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from modflow.record.tables import Call, Module, Operation, Record, Step, TensorType, Weight

VERSION = 3

Reader = Callable[[Any], Any]  # Checks a JSON value, and returns it as the record holds it.


def exactly(kind: type) -> Reader:
    """Return a reader for values of exactly this type. An integer must not be negative."""

    def read(value: Any) -> Any:
        if type(value) is not kind or (kind is int and value < 0):  # type: ignore[operator]
            raise TypeError(f"expected a valid {kind.__name__}, but found {value!r:.40}")
        return value

    return read


def optional(read: Reader) -> Reader:
    return lambda value: None if value is None else read(value)


def many(read: Reader) -> Reader:
    """Return a reader that turns a list into a tuple, using `read` for each item."""
    return lambda value: tuple(map(read, exactly(list)(value)))


def pair(first: Reader, second: Reader, make: Callable[..., Any] = lambda *both: both) -> Reader:
    """Return a reader for a list of two items, which `make` combines. The default is a tuple."""

    def read(value: Any) -> Any:
        left, right = exactly(list)(value)
        return make(first(left), second(right))

    return read


def one_of(*words: str) -> Reader:
    def read(value: Any) -> Any:
        if value not in words:
            raise ValueError(f"expected one of {', '.join(words)}, but found {value!r:.40}")
        return value

    return read


TEXT, COUNT, FLAG = exactly(str), exactly(int), exactly(bool)
_SHAPE = many(COUNT)
_RESULT = pair(COUNT, COUNT)

_WEIGHT = {
    "path": optional(TEXT),
    "size": COUNT,
    "trainable": FLAG,
    "shape": optional(_SHAPE),
    "dtype": optional(TEXT),
    "same_memory": optional(COUNT),
}
_TABLES: dict[str, tuple[Callable[..., Any], dict[str, Reader]]] = {
    "modules": (
        Module,
        {
            "path": optional(TEXT),
            "classes": many(TEXT),
            "config": TEXT,
            "role": one_of("layer", "leaf", "container", "part"),
            "parent": optional(COUNT),
            "same": COUNT,
            "weights": many(COUNT),
            "buffers": many(COUNT),
            "names": optional(many(TEXT)),
            "forward_class": optional(COUNT),
            "unsaved": optional(many(TEXT)),
        },
    ),
    "weights": (Weight, _WEIGHT),
    "buffers": (Weight, _WEIGHT),
    "calls": (
        Call,
        {
            "id": TEXT,
            "module": COUNT,
            "number": COUNT,
            "parent": optional(COUNT),
            "in_shapes": many(_SHAPE),
            "out_shapes": many(_SHAPE),
            "functional": FLAG,
            "out_dtypes": optional(many(TEXT)),
            "source": optional(TEXT),
        },
    ),
    "steps": (
        Step,
        {
            "kind": one_of("input", "output", "layer", "parameter", "op"),
            "name": TEXT,
            "call": COUNT,
            "inputs": many(_RESULT),
            "in_shapes": many(_SHAPE),
            "out_shapes": many(_SHAPE),
            "weights": many(COUNT),
            "floating": FLAG,
            "out_dtypes": optional(many(TEXT)),
            "source": optional(TEXT),
        },
    ),
    "operations": (
        Operation,
        {
            "kind": one_of(
                "input", "weight", "buffer", "constant", "op", "escape", "function", "output"
            ),
            "name": TEXT,
            "call": COUNT,
            "step": optional(COUNT),
            "results": many(pair(optional(_SHAPE), optional(TEXT), TensorType)),
            "operands": many(optional(_RESULT)),
            "reads": many(_RESULT),
            "arguments": optional(exactly(dict)),
            "grad_enabled": FLAG,
            "held": optional(COUNT),
            "macs": optional(COUNT),
            "axes": optional(many(optional(COUNT))),
            "patterns": many(COUNT),
            "writes": many(COUNT),
            "detaches": FLAG,
            "sized_by_values": FLAG,
            "source": optional(TEXT),
        },
    ),
}
TABLES = tuple(_TABLES)


def to_document(record: Record) -> dict[str, Any]:
    """Return a record as a dict for `json.dump`, with a list of dicts for each table."""
    document: dict[str, Any] = {"run": record.run, "mode": record.mode, "notes": record.notes}
    document["rearranging"] = record.rearranging
    for name, (_, columns) in _TABLES.items():
        rows = getattr(record, name)
        document[name] = rows and [{key: getattr(row, key) for key in columns} for row in rows]
    return document


def from_document(document: dict[str, Any]) -> Record:
    """Return the record in a document of the current version.

    Raises KeyError, TypeError or ValueError if the document is damaged.
    """
    tables: dict[str, Any] = {}
    for name, (make, columns) in _TABLES.items():
        is_unknown = name == "operations" and document[name] is None
        tables[name] = (
            None
            if is_unknown
            else [
                make(**{key: read(row[key]) for key, read in columns.items()})
                for row in exactly(list)(document[name])
            ]
        )
    record = Record(
        **tables,
        rearranging=list(many(TEXT)(document["rearranging"])),
        run=TEXT(document["run"]),
        mode=optional(TEXT)(document["mode"]),
        notes=list(many(TEXT)(document["notes"])),
    )
    for table, is_valid in _check_references(record).items():
        if not is_valid:
            raise ValueError(f"its {table} refer to rows that do not exist")
    return record


def _check_references(record: Record) -> dict[str, Any]:
    """Return, for each table, a value that is true if all the indices in it are valid.

    An index must name an existing row. A parent or a source must also be an earlier row, which
    rules out cycles.
    """
    operations = record.operations or []
    held = {"weight": len(record.weights), "buffer": len(record.buffers)}

    def below(end: int, *indices: int | None) -> bool:
        return all(index is None or index < end for index in indices)

    def is_earlier_result(result: tuple[int, int] | None, at: int) -> bool:
        return result is None or (
            result[0] < at and result[1] < max(1, len(operations[result[0]].results))
        )

    return {
        "modules": record.modules and all(
            row.classes and below(at, row.parent) and row.same <= at
            and below(len(row.classes), row.forward_class)
            and below(held["weight"], *row.weights) and below(held["buffer"], *row.buffers)
            and (row.names is None or len(row.names) == len(row.weights) + len(row.buffers))
            for at, row in enumerate(record.modules)
        ),
        "weights": all(below(at + 1, row.same_memory) for at, row in enumerate(record.weights)),
        "buffers": all(below(at + 1, row.same_memory) for at, row in enumerate(record.buffers)),
        "calls": record.calls and all(
            row.module < len(record.modules) and below(at, row.parent)
            for at, row in enumerate(record.calls)
        ),
        "steps": all(
            row.call < len(record.calls) and below(at, *(source for source, _ in row.inputs))
            and below(held["weight"], *row.weights)
            for at, row in enumerate(record.steps)
        ),
        "operations": all(
            row.call < len(record.calls) and below(len(record.steps), row.step)
            and (row.kind not in held or (row.held is not None and row.held < held[row.kind]))
            and below(len(row.operands), *row.writes) and (row.axes is None or row.operands)
            and all(is_earlier_result(result, at) for result in (*row.operands, *row.reads))
            for at, row in enumerate(operations)
        ),
    }  # fmt: skip
