"""Write a graph as a CSV table with one row for each node, for spreadsheets and pandas."""

from __future__ import annotations

import csv
import io
import json
from numbers import Number
from typing import Any

import networkx as nx

from modflow.wording import printable

# These come first, in this order. The graph's other attributes follow, users' own included.
_FIRST = "kind type out_shapes params trainable macs weight_bytes out_bytes source"
_FORMULA_STARTS = ("=", "+", "-", "@")


def dumps(graph: nx.DiGraph[str]) -> str:
    """Return the CSV text. Its first column, `node`, has the ids in execution order."""
    present = dict.fromkeys(name for facts in graph.nodes.values() for name in facts)
    names = list(dict.fromkeys([*(name for name in _FIRST.split() if name in present), *present]))
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_cell, ["node", *names]))
    for node, facts in graph.nodes.items():
        writer.writerow(map(_cell, [str(node), *map(facts.get, names)]))
    return buffer.getvalue()


def _cell(value: Any) -> Any:
    """Return a number as it is, and anything else as text that no spreadsheet would evaluate."""
    if value is None or isinstance(value, Number):
        return value
    if not isinstance(value, str):
        value = json.dumps(value, default=str, ensure_ascii=False)
    # In many countries a spreadsheet splits at semicolons, so a cell may begin after each.
    parts = printable(value).split(";")
    return ";".join(f"'{x}" if x.lstrip(' "').startswith(_FORMULA_STARTS) else x for x in parts)
