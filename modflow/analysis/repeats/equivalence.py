"""Check that two blocks of a graph compute the same, including details that the view hides.

Blocks can look alike and still differ: a reduced view hides skip connections, and a node's `ops` do
not show a LeakyReLU's slope. So each block is spelled out from the trace as a list of actions, one
for each node and each folded op, with their inputs counted from the block's start.

The block `x + fc(norm(x))` becomes `norm(outside), fc(0), add(outside, 1)`. A block without the
skip connection has the same nodes but another list. The last block of a run may end with further
ops of its caller, such as a pooling after a loop. These are the run's epilogue.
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
    """A node of the graph, or an op that is folded into one."""

    computation: Hashable  # Equal for actions that compute the same.
    sources: list[int]  # The positions of the nodes that its inputs come from.
    scope: str | None  # The path of the module that ran an op. None for a node.
    step: int  # Its row in `record.steps`.


class BlockComparer:
    """Compares blocks of one graph by the ops and layers behind their nodes.

    For a graph without a trace, `view` is None and only the nodes' `ops` attributes are compared.
    """

    def __init__(self, graph: nx.DiGraph[str], view: View | None) -> None:
        self._actions: list[list[_Action]] = [[] for _ in graph]
        if view is None:
            for actions, facts in zip(self._actions, graph.nodes.values(), strict=True):
                # Blocks in the merged graph of a diff are alike only if they changed alike.
                marks = [value for key, value in facts.items() if str(key).startswith("modflow:")]
                actions.append(_Action((*facts.get("ops", ()), *marks), [], None, 0))
        else:
            self._collect_actions(list(graph), view)

    def epilogue(self, first: list[Box], other: list[Box], *, chained: bool) -> list[int] | None:
        """Return the steps of the caller's ops that follow `other`, or None if the blocks differ.

        An empty list means that `other` does exactly what `first` does. `chained` says whether each
        block feeds the next, as opposed to running side by side.
        """
        expected, actual = (
            self._comparable_actions(first, chained),
            self._comparable_actions(other, chained),
        )
        if [key for key, _ in actual[: len(expected)]] != [key for key, _ in expected]:
            return None
        extra = [action for _, action in actual[len(expected) :]]
        # An epilogue may join several tensors where it gathers blocks that run side by side.
        # After chained blocks such a join is a skip connection, which makes the last block differ.
        follows = all(
            _is_outside(action, other) and not (chained and len(set(action.sources)) > 1)
            for action in extra
        )
        return [action.step for action in extra] if follows else None

    def _comparable_actions(
        self, block: list[Box], chained: bool
    ) -> list[tuple[Hashable, _Action]]:
        """Return a block's actions, each with a key that is equal for its twin in an equal block.

        Positions in a key count from the block's start, and -1 stands for any node outside the
        block.
        """
        start, end = block[0].start, block[-1].end
        keyed: list[tuple[Hashable, _Action]] = []
        for at in range(start, end):
            for action in self._actions[at]:
                sources = [s - start if start <= s < end else -1 for s in action.sources]
                if _is_outside(action, block):
                    if max(sources, default=-1) < 0:
                        continue  # The caller's op takes nothing from this block.
                    if not chained:
                        # In a running sum over the blocks, the first has no earlier sum to add.
                        sources = [source for source in sources if source >= 0]
                keyed.append(((at - start, action.computation, *sources), action))
        return keyed

    def _collect_actions(self, nodes: list[str], view: View) -> None:
        """Fill `_actions` from the trace: for each node, its own action and the ops next to it."""
        record = view.record
        # Constants are ignored: a mask is often built once, in whichever block runs first.
        constant = record.constants
        host: dict[int, int] = {}
        own: dict[int, int] = {}
        for position, node in enumerate(nodes):
            if node in view.step:
                own[view.step[node]] = position
                members = (view.step[node], *view.hosted[node], *view.inside.get(node, ()))
                host.update(dict.fromkeys(members, position))
        folded = {index for hosted in view.hosted.values() for index in hosted} - constant

        def action(index: int, scope: str | None, computation: Hashable) -> _Action:
            inputs = record.steps[index].inputs
            sources = [host[s] for s, _ in inputs if s in host and s not in constant]
            return _Action(computation, sources, scope, index)

        previous, waiting = None, []
        for index in range(len(record.steps)):
            if index in folded and index in host:
                waiting.append(index)
            elif index in own:
                # An op goes with the node before it, unless it shares more enclosing calls with
                # the node after it. In that case the op is the beginning of the next block.
                here = _callers(record, index)
                for op in waiting:
                    callers = _callers(record, op)
                    before = -1 if previous is None else len(callers & _callers(record, previous))
                    anchor = index if len(callers & here) > before else previous or 0
                    scope = record.module_of(record.steps[op].call).path or ""
                    self._actions[own[anchor]].append(action(op, scope, _step_key(record, op)))
                inside = view.inside.get(nodes[own[index]])
                computation = (
                    _closed_module_key(record, [i for i in inside if i not in constant])
                    if inside
                    else ()
                )
                self._actions[own[index]].append(action(index, None, computation))
                previous, waiting = index, []


def _is_outside(action: _Action, block: list[Box]) -> bool:
    """Return whether an action is an op that runs outside all modules of the block."""
    return action.scope is not None and not any(
        f"{action.scope}.".startswith(f"{item.path}.") for item in block if item.items
    )


def _callers(record: Record, step: int) -> set[int]:
    """Return the module calls that enclose a step."""
    return set(record.enclosing(record.steps[step].call))


def _step_key(record: Record, index: int) -> Hashable:
    """Return a key for a step's computation: its op or kind, and the module that performs it."""
    step = record.steps[index]
    module = record.module_of(step.call)
    name = step.name if step.kind == "op" else step.kind
    return name if module.role == "container" else (name, module.type, module.config)


def _closed_module_key(record: Record, steps: list[int]) -> Hashable:
    """Return a key for the steps inside a closed module, and for the wiring between them."""
    local = {index: offset for offset, index in enumerate(steps)}
    return tuple(
        (_step_key(record, index), *(local.get(source) for source, _ in record.steps[index].inputs))
        for index in steps
    )
