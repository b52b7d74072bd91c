"""Finds the place in a trace that a name given to `extract` stands for.

    "layer1.0.relu"      the result of that module's first call
    "layer1.0.relu:2"    the result of its second call
    "fc"                 if that layer is never called, the result of the op that uses its weights
    "<output>"           all that the model returns
    "<output:logits>"    one of the model's results

For any other name, the error says why it cannot be used and what to name instead.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import networkx as nx
from torch import fx

from modflow.errors import ModflowError, suggestion
from modflow.options import Limits, ViewOptions
from modflow.record import Record
from modflow.tracing.dependencies import enclosing
from modflow.tracing.facts import ModuleCall, OpFacts, RunFacts, facts_of
from modflow.tracing.lowering.steps import StepLowering
from modflow.tracing.recording.call_site import warn
from modflow.views.view import build
from modflow.wording import some


@dataclass(frozen=True)
class Place:
    """The result of a call, of an op inside a call, or one of the model's results."""

    name: str
    call: ModuleCall  # for an op, the call that it lies in
    nodes: Sequence[fx.Node]  # those that made the result's tensors
    end: int  # how many of `RunFacts.nodes` had run when the result was ready
    op: tuple[str, int] | None = None  # ("cat", 2) is the second `cat` directly in the call.
    label: str | None = None  # for one of the model's several results: its key

    def comes_after(self, call: ModuleCall) -> bool:
        """Tell whether a call has returned by the time that this result is ready."""
        if self.op or call.end != self.end:
            return call.end < self.end
        # Calls without ops end at the same position as their neighbours.
        is_earlier = call.index < self.call.index and call not in enclosing(self.call)
        return is_earlier or self.call in enclosing(call)


class Places:
    """Looks up names in one trace."""

    def __init__(self, run: RunFacts, record: Record) -> None:
        self._run, self._record = run, record
        self._call_indices = {call.id: at for at, call in enumerate(record.calls)}

    def find(self, name: object) -> Place:
        """Return the place that a name stands for, or raise a `ModflowError`."""
        if not isinstance(name, str):
            raise ModflowError(
                f"Name a node or module by a string such as 'layer3', not a {type(name).__name__}."
            )
        node_id = name if name in self._call_indices else name.removesuffix(":1")
        if name in ("", "<output>"):
            return self.of_call(self._run.calls[0], name)
        if self._call_indices.get(node_id, len(self._run.calls)) < len(self._run.calls):
            call = self._run.calls[self._call_indices[node_id]]
            if not call.end:
                raise ModflowError(
                    f"{name!r} raised an exception in the trace, so it has no result."
                )
            return self.of_call(call, name)
        for label, nodes in self._run.outputs:
            if name == f"<output:{label}>":
                return Place(name, self._run.calls[0], nodes, end=len(self._run.nodes), label=label)
        step = self._steps.get(node_id)
        if step is not None and self._record.steps[step].kind in ("layer", "op"):
            return self._of_op(name, step)
        raise ModflowError(self._explain_bad_name(name, step))

    def of_call(self, call: ModuleCall, name: str | None = None) -> Place:
        """Return the place of a call's result, under `name` or else under the call's id."""
        name = self._record.calls[call.index].id if name is None else name
        if call.index:
            return Place(name, call, nodes=call.returned, end=call.end)
        nodes = [node for _, nodes in self._run.outputs for node in nodes]
        return Place(name, call, nodes, end=len(self._run.nodes))

    @cached_property
    def _steps(self) -> dict[str, int]:
        """The index in `Record.steps` of each node of the default view, by the node's id."""
        return build(nx.DiGraph(), self._record, ViewOptions(), Limits()).step

    @cached_property
    def _last_node_of_step(self) -> dict[int, fx.Node]:
        lowering, nodes = StepLowering(self._run), self._run.nodes
        lowering.add_all(node for node in nodes if node.graph is nodes[-1].graph)
        return {step: node for node, step in lowering.step_of.items()}

    @cached_property
    def _op_numbers(self) -> dict[fx.Node, tuple[str, int]]:
        """Each op's name, and which op of that name it is in its call."""
        numbers, counts = {}, Counter[tuple[ModuleCall, str]]()
        for node in self._run.nodes:
            if type(facts := facts_of(node)) is OpFacts:
                counts[facts.call, op := facts.signature.op.name] += 1
                numbers[node] = op, counts[facts.call, op]
        return numbers

    def _of_op(self, name: str, step: int) -> Place:
        """Return the place of a step that is an op.

        The step may also be a layer that is never called, and whose work an op does, as in
        `F.linear(x, self.fc.weight)`.
        """
        node = self._last_node_of_step.get(step)
        calls = self._record.calls[: len(self._run.calls)]  # Any later ones only use weights.
        path = name.removesuffix(":1")
        if call := next((x for x in calls if self._record.modules[x.module].path == path), None):
            problem = (
                f"{name!r} stands for a use of that module's weights before it is called. For the "
                f"result of its first call, name {call.id!r}."
            )
            if node is None:
                raise ModflowError(problem)
            warn(problem)
        if node is None:
            raise ModflowError(
                f"{name!r} is never called: only its weights are read. Name a layer after it."
            )
        end = self._run.positions[node] + 1
        return Place(name, facts_of(node).call, nodes=[node], end=end, op=self._op_numbers[node])

    def _explain_bad_name(self, name: str, step: int | None) -> str:
        """Return the error message for a name that is no place. `step` is its step, if any."""
        record = self._record
        if step is not None:
            return f"{name!r} is the model's own {record.steps[step].kind}. Name a call after it."
        path, _, number = name.rpartition(":")
        if number.isdecimal() and path in self._call_indices:
            count = sum(record.modules[call.module].path == path for call in record.calls)
            return f"{path!r} has no call number {number}: the trace has {count}."
        module = next((at for at, row in enumerate(record.modules) if row.path == name), None)
        if module is None:
            hint = suggestion(name, [*self._call_indices, *self._steps])
            return f"{record.name} has no node or module {name!r}.{hint}"
        if record.modules[module].role == "part":
            return (
                f"{name!r} lies inside a layer, and calls inside a layer are not recorded. "
                "Trace again with a layers= argument that makes this module a layer."
            )
        inside = [call for call in self._call_indices if call.startswith(f"{name}.")]
        if inside:
            return f"{name!r} is never called itself. Name a call inside it: {some(inside)}."
        return (
            f"{name!r} did not run in the trace. Trace with an input and a mode in which it does."
        )
