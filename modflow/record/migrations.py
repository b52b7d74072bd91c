"""Upgrades the JSON documents of earlier versions, one version at a time.

A column that an old file lacks becomes None or empty. Each migration describes files that users
already have, so it must not change when the current schema does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from modflow.record.schema import VERSION

Document = dict[str, Any]


def migrate(document: Document) -> Document:
    """Upgrade a document to the current version in place, and return it."""
    while document["version"] < VERSION:
        _TO_NEXT[document["version"]](document)
        document["version"] += 1
    return document


def _from_version_1(document: Document) -> None:
    """Add the fields of version 2, such as buffers, dtypes and the table of operations."""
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
    """Add the `source` and `unsaved` columns of version 3."""
    for row in document["modules"]:
        row["unsaved"] = None
    for table in ("calls", "steps", "operations"):
        for row in document[table] or ():
            row["source"] = None


_TO_NEXT: dict[int, Callable[[Document], None]] = {1: _from_version_1, 2: _from_version_2}
