"""From the files of each earlier version to those of the next. What a file lacks becomes None."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from modflow.record.schema import VERSION

Document = dict[str, Any]


def migrate(document: Document) -> Document:
    """Bring a document of any earlier version up to the current one, in place."""
    while document["version"] < VERSION:
        _TO_NEXT[document["version"]](document)
        document["version"] += 1
    return document


def _from_version_1(document: Document) -> None:
    added: dict[str, Document] = {
        "modules": {"buffers": [], "names": None, "forward_class": None},
        "weights": {"shape": None, "dtype": None, "same_memory": None},
        "calls": {"out_dtypes": None},
        "steps": {"out_dtypes": None},
    }
    for table, columns in added.items():
        for row in document[table]:
            row.update(columns)
    rearranging = """view reshape transpose permute contiguous unsqueeze squeeze expand getitem to
        type_as float clone detach tensor"""
    document.update(buffers=[], operations=None, rearranging=rearranging.split())
    document["limits"]["growth_bytes"] = 2**28


def _from_version_2(document: Document) -> None:
    for table in ("calls", "steps", "operations"):
        for row in document[table] or ():
            row["source"] = None


_TO_NEXT: dict[int, Callable[[Document], None]] = {1: _from_version_1, 2: _from_version_2}
