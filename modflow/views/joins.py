"""Finds the skip connections that a reduced view hides, so that text and pictures can show them.

In a residual block, `add` joins the block's input to the result of its last layer:

    y = self.a(x)
    return self.c(self.b(y) + y)

The edge a -> c is implied by a -> b -> c, so reduction drops it. This file reports one `Skip` from
`a` to the `add` that is folded into `b`. Listing the dropped edges instead would not do: on a
residual stream, every layer has one to all later layers.
"""

from __future__ import annotations

from typing import NamedTuple

from modflow.views.reduce import sources
from modflow.views.view import View, op_groups, op_names


class Skip(NamedTuple):
    """A join of a path that the view shows with a shortcut that it hides.

    Attributes:
        sources: The nodes at which the shortcuts branch off, in execution order.
        target: The node in which the paths join.
        op: The index of the joining op in the target's `ops`, or None if the target itself joins.
        step: The joining step's row in the record.
    """

    sources: tuple[str, ...]
    target: str
    op: int | None
    step: int


def hidden_skips(view: View) -> list[Skip]:
    """Return the skips of a view in execution order. An unreduced view hides none."""
    if not view.options.reduce:
        return []
    node_of = {step: node for node, step in view.step.items()}
    implied: dict[int, list[int]] = {}
    for _ in sources(view.steps, node_of, reduce=True, implied=implied):
        pass  # The sweep is run only to fill `implied`.
    # For each step, the node that shows it and the index among that node's ops.
    places: dict[int, tuple[str, int | None]] = {}
    for node, hosted in view.hosted.items():
        if view.record.steps[view.step[node]].kind != "output":  # An output is not a join.
            places[view.step[node]] = node, None
        if not implied.keys().isdisjoint(hosted):
            for at, (_, steps) in enumerate(op_groups(view.record, hosted)):
                places.update(dict.fromkeys(steps, (node, at)))
    skips = [
        Skip(tuple(node_of[source] for source in found), *places[step], step)
        for step, found in implied.items()
        if step in places
    ]
    return _rolled(view, skips) if view.options.roll else skips


def _rolled(view: View, skips: list[Skip]) -> list[Skip]:
    """Return the skips with each layer named by its first call, as in a rolled view.

    A rolled node lists the ops of its first call. If a later call has other ops, its skips
    therefore join in the node itself.
    """
    first_call: dict[str, str] = {}
    shown = {node: node for node in view.step}
    for node, call in view.call.items():
        if (path := view.record.module_of(call).path) is not None:
            shown[node] = first_call.setdefault(path, node)

    def ops(node: str) -> list[str]:
        return op_names(view.record, view.hosted[node])

    merged: dict[tuple[str, int | None], Skip] = {}
    for found, target, op, step in skips:
        place = shown[target], op if ops(target) == ops(shown[target]) else None
        skip = merged.get(place, Skip((), *place, step))
        together = dict.fromkeys([*skip.sources, *(shown[source] for source in found)])
        merged[place] = skip._replace(sources=tuple(together))
    return list(merged.values())
