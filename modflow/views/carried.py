"""Finds the shapes that an edge of a view carries, so that a picture can label the edge.

A node may have several results, as an LSTM does, and an edge carries only those that its target
reads.
"""

from __future__ import annotations

from modflow.record import Shape
from modflow.views.view import View


class Carried:
    """Looks up the shapes on the edges of one view, and caches them for each target."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._node_of = {step: node for node, step in view.step.items()}
        self._node_of |= {step: node for node, steps in view.inside.items() for step in steps}
        self._into: dict[str, dict[str, list[Shape]]] = {}

    def shapes(self, source: str, target: str) -> list[Shape]:
        """Return the shapes of the results of `source` that reach `target`.

        They are the shapes at the source, before any folded op changes them.
        """
        if target not in self._into:
            self._into[target] = self._shapes_by_source(target) if target in self._view.step else {}
        return self._into[target].get(source, [])

    def _shapes_by_source(self, target: str) -> dict[str, list[Shape]]:
        """Walk back from a node through folded ops, and return the shapes from each node found."""
        steps, found = self._view.record.steps, dict[str, list[Shape]]()
        own = {self._view.step[target], *self._view.inside.get(target, ())}
        seen = {result for step in own for result in steps[step].inputs}
        pending, reached = list(seen), []
        while pending:
            step, slot = pending.pop()
            if step in self._node_of:
                reached.append((step, slot))
            else:
                pending += set(steps[step].inputs) - seen
                seen.update(steps[step].inputs)
        for step, slot in sorted(reached):
            found.setdefault(self._node_of[step], []).extend(
                steps[step].out_shapes[slot : slot + 1]
            )
        return found
