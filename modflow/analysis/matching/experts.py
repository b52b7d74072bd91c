"""Keep the experts of a mixture from being paired by the order in which they happen to run.

Experts all have the same place in the wiring. Only the number with which the loop picks an expert's
tokens, as in `chosen == 3`, tells them apart. That number becomes part of their keys. If a tensor
holds the number and some experts got no token, nothing tells which expert ran.
"""

from __future__ import annotations

from modflow.analysis.matching.routes import OPTION
from modflow.analysis.matching.wiring import Node, Wiring

_MERGES = ("add", "index_add", "index_put", "setitem", "scatter", "scatter_add", "cat", "stack")


def mark_experts(a: Wiring, b: Wiring) -> None:
    """Extend the keys of the experts' nodes, or set their `is_any_expert`."""
    numbers = [_numbers(wiring) for wiring in (a, b)]
    for wiring, own in zip((a, b), numbers, strict=True):
        record = wiring.record
        called = {record.modules[call.module].same for call in record.calls}
        idle = {
            (x.classes, x.config)
            for x in record.modules
            if x.role == "layer" and x.same not in called
        }
        for at, node in enumerate(wiring.nodes):
            if at in own and all(numbers):
                node.key = (*node.key, own[at])  # type: ignore[misc]
            elif idle and _takes_chosen_tokens(wiring, node):
                layers = (record.module_of(record.steps[step].call) for step in node.steps)
                node.is_any_expert = any((x.classes, x.config) in idle for x in layers)


def _takes_chosen_tokens(wiring: Wiring, node: Node) -> bool:
    return node.data is not None and wiring.weights.rows[node.data[0]].sized_by_values


def _numbers(wiring: Wiring) -> dict[int, frozenset[str]]:
    """Return the marks that pick the tokens of each node, up to where the experts are merged."""
    found: dict[int, frozenset[str]] = {}
    for at, node in enumerate(wiring.nodes):
        marks = set[str]()
        for source, route in node.sources.items():
            carried = set(found.get(source, ()))
            for _, text in route:
                carried = (
                    set()
                    if text in _MERGES
                    else carried | ({text} if text.startswith(OPTION) else set())
                )
            marks |= carried
        if marks and _takes_chosen_tokens(wiring, node):
            found[at] = frozenset(marks)
    return found
