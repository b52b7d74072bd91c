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
from modflow.views.view import View, op_groups


class Skip(NamedTuple):
    """A join of a path that the view shows with a shortcut that it hides.

    Attributes:
        sources: The nodes at which the shortcuts branch off, in execution order.
        target: The node in which the paths join.
        op: The index of the joining op in the target's `ops`, or None if the target itself joins.
    """

    sources: tuple[str, ...]
    target: str
    op: int | None


def hidden_skips(view: View) -> list[Skip]:
    """Return the skips of a view in execution order. An unreduced view hides none."""
    if not view.options.reduce:
        return []
    node_of = {step: node for node, step in view.step.items()}
    implied: dict[int, list[int]] = {}
    for _ in sources(view.steps, node_of, reduce=True, implied=implied):
        pass
    places: dict[int, tuple[str, int | None]] = {}
    for node, hosted in view.hosted.items():
        if view.record.steps[view.step[node]].kind != "output":  # That only collects tensors.
            places[view.step[node]] = node, None
        if not implied.keys().isdisjoint(hosted):
            for at, (_, steps) in enumerate(op_groups(view.record, hosted)):
                places.update(dict.fromkeys(steps, (node, at)))
    return [
        Skip(tuple(node_of[source] for source in found), *places[step])
        for step, found in implied.items()
        if step in places
    ]
