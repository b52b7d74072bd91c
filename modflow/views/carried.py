"""Which of a node's several results an edge carries."""

from __future__ import annotations

from modflow.record import Shape
from modflow.views.view import View


class Carried:
    def __init__(self, view: View) -> None:
        self._view = view
        self._node_of = {step: node for node, step in view.step.items()}
        self._node_of |= {step: node for node, steps in view.inside.items() for step in steps}
        self._into: dict[str, dict[str, list[Shape]]] = {}

    def shapes(self, source: str, target: str) -> list[Shape]:
        """As they leave the source."""
        if target not in self._into:
            self._into[target] = self._sources(target) if target in self._view.step else {}
        return self._into[target].get(source, [])

    def _sources(self, target: str) -> dict[str, list[Shape]]:
        steps, found = self._view.record.steps, dict[str, list[Shape]]()
        own = {self._view.step[target], *self._view.inside.get(target, ())}
        pending = [result for step in own for result in steps[step].inputs]
        seen = set(pending)
        reached = []
        while pending:
            step, slot = pending.pop()
            if step in self._node_of:
                reached.append((step, slot))
            else:
                pending += [result for result in steps[step].inputs if result not in seen]
                seen.update(steps[step].inputs)
        for step, slot in sorted(reached):
            found.setdefault(self._node_of[step], []).extend(
                steps[step].out_shapes[slot : slot + 1]
            )
        return found
