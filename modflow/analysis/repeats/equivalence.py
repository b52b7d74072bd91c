"""Whether two stretches of a graph do the same, down to what a view does not show.

A reduced view hides a skip, and `ops` says nothing of a LeakyReLU's slope. The trace knows.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import networkx as nx

from modflow.analysis.repeats.boxes import Box
from modflow.record import Record
from modflow.views.view import View


@dataclass(slots=True)
class _Action:
    what: Hashable
    sources: list[int]  # as positions of nodes
    scope: str | None  # None for the node itself
    step: int


class BlockComparer:
    """Compares blocks of one graph by the ops and layers behind their nodes."""

    def __init__(self, graph: nx.DiGraph[str], view: View | None) -> None:
        self._actions: list[list[_Action]] = [[] for _ in graph]
        if view is None:
            for actions, facts in zip(self._actions, graph.nodes.values(), strict=True):
                actions.append(_Action(tuple(facts.get("ops", ())), [], None, 0))
        else:
            self._read(list(graph), view)

    def epilogue(self, first: list[Box], other: list[Box], *, chained: bool) -> list[int] | None:
        """The ops that merely follow `other` if it otherwise does what `first` does, else None."""
        expected, actual = (
            self._comparable_actions(first, chained),
            self._comparable_actions(other, chained),
        )
        if [key for key, _ in actual[: len(expected)]] != [key for key, _ in expected]:
            return None
        extra = [action for _, action in actual[len(expected) :]]
        # Blocks side by side are gathered after the last. In a chain, a join is a skip.
        follows = all(
            _is_outside(action, other) and not (chained and len(set(action.sources)) > 1)
            for action in extra
        )
        return [action.step for action in extra] if follows else None

    def _comparable_actions(
        self, block: list[Box], chained: bool
    ) -> list[tuple[Hashable, _Action]]:
        start, end = block[0].start, block[-1].end
        keyed: list[tuple[Hashable, _Action]] = []
        for at in range(start, end):
            for action in self._actions[at]:
                sources = [s - start if start <= s < end else -1 for s in action.sources]
                if _is_outside(action, block):
                    if max(sources, default=-1) < 0:
                        continue  # it only happens to run here
                    if not chained:  # a running sum has nothing to add to at first
                        sources = [source for source in sources if source >= 0]
                keyed.append(((at - start, action.what, *sources), action))
        return keyed

    def _read(self, nodes: list[str], view: View) -> None:
        record = view.record
        constant = record.constants  # a mask is built once, in whichever block comes first
        host: dict[int, int] = {}
        own: dict[int, int] = {}
        for position, node in enumerate(nodes):
            if node in view.step:
                own[view.step[node]] = position
                members = (view.step[node], *view.hosted[node], *view.inside.get(node, ()))
                host.update(dict.fromkeys(members, position))
        folded = {index for hosted in view.hosted.values() for index in hosted} - constant

        def action(index: int, scope: str | None, what: Hashable) -> _Action:
            inputs = record.steps[index].inputs
            sources = [host[s] for s, _ in inputs if s in host and s not in constant]
            return _Action(what, sources, scope, index)

        previous, waiting = None, []
        for index in range(len(record.steps)):
            if index in folded and index in host:
                waiting.append(index)
            elif index in own:
                # An op belongs with the node before it, unless it shares more of its calls with
                # the one after: then it opens a block.
                here = _callers(record, index)
                for op in waiting:
                    callers = _callers(record, op)
                    before = -1 if previous is None else len(callers & _callers(record, previous))
                    anchor = index if len(callers & here) > before else previous or 0
                    scope = record.module_of(record.steps[op].call).path or ""
                    self._actions[own[anchor]].append(action(op, scope, _what(record, op)))
                inside = view.inside.get(nodes[own[index]])
                what = _insides(record, [i for i in inside if i not in constant]) if inside else ()
                self._actions[own[index]].append(action(index, None, what))
                previous, waiting = index, []


def _is_outside(action: _Action, block: list[Box]) -> bool:
    """Whether it is an op of the block's caller."""
    return action.scope is not None and not any(
        f"{action.scope}.".startswith(f"{item.path}.") for item in block if item.items
    )


def _callers(record: Record, step: int) -> set[int]:
    return set(record.enclosing(record.steps[step].call))


def _what(record: Record, index: int) -> Hashable:
    step = record.steps[index]
    module = record.module_of(step.call)
    name = step.name if step.kind == "op" else step.kind
    return name if module.role == "container" else (name, module.type, module.config)


def _insides(record: Record, steps: list[int]) -> Hashable:
    local = {index: offset for offset, index in enumerate(steps)}
    return tuple(
        (_what(record, index), *(local.get(source) for source, _ in record.steps[index].inputs))
        for index in steps
    )
