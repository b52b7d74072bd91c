"""From the names that users give to places in a run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import networkx as nx
from torch import fx

from modflow.errors import ModflowError, suggestion
from modflow.options import Limits, ViewOptions
from modflow.record import Record
from modflow.tracing.facts import ModuleCall, OpFacts, RunFacts, facts_of
from modflow.tracing.lowering.steps import StepLowering
from modflow.views.view import build
from modflow.wording import some


@dataclass(frozen=True)
class Place:
    """What a name stands for: the result of a call, of an op in it, or one of the model's."""

    name: str
    call: ModuleCall
    nodes: Sequence[fx.Node]
    end: int  # how many nodes ran until it was there
    op: tuple[str, int] | None = None  # the op's name, and which of those directly in the call
    label: str | None = None  # of one among the model's results


class Places:
    def __init__(self, run: RunFacts, record: Record) -> None:
        self._run, self._record = run, record
        self._calls = {call.id: at for at, call in enumerate(record.calls)}

    def find(self, name: object) -> Place:
        if not isinstance(name, str):
            raise ModflowError(
                f"Name a node or module by a string such as 'layer3', not a {type(name).__name__}."
            )
        known = name if name in self._calls else name.removesuffix(":1")
        if name in ("", "<output>"):
            return self.of_call(self._run.calls[0], name)
        if self._calls.get(known, len(self._run.calls)) < len(self._run.calls):
            call = self._run.calls[self._calls[known]]
            if not call.end:
                raise ModflowError(f"{name!r} raised in the trace, and so has no result.")
            return self.of_call(call, name)
        for label, nodes in self._run.outputs:
            if name == f"<output:{label}>":
                return Place(name, self._run.calls[0], nodes, len(self._run.nodes), label=label)
        step = self._steps.get(known)
        if step is not None and self._record.steps[step].kind in ("layer", "op"):
            return self._of_op(name, step)
        raise ModflowError(self._why_not(name, step))

    def of_call(self, call: ModuleCall, name: str | None = None) -> Place:
        name = self._record.calls[call.index].id if name is None else name
        if call.index:
            return Place(name, call, call.returned, call.end)
        nodes = [node for _, nodes in self._run.outputs for node in nodes]
        return Place(name, call, nodes, len(self._run.nodes))

    @cached_property
    def _steps(self) -> dict[str, int]:
        """The step of each node in the default view."""
        return build(nx.DiGraph(), self._record, ViewOptions(), Limits()).step

    def _of_op(self, name: str, step: int) -> Place:
        """An op that is a node, or the one that does a layer's work in a functional call."""
        lowering, nodes = StepLowering(self._run), self._run.nodes
        lowering.add_all(node for node in nodes if node.graph is nodes[-1].graph)
        found = [node for node, index in lowering.step_of.items() if index == step]
        if not found:
            raise ModflowError(
                f"{name!r} is never called: only its weights are read. Name a layer after it."
            )
        facts, end = facts_of(found[-1]), self._run.positions[found[-1]] + 1
        assert isinstance(facts, OpFacts)
        op = facts.signature.op.name
        count = sum(
            other.call is facts.call and other.signature.op.name == op
            for other in map(facts_of, nodes[:end])
            if type(other) is OpFacts
        )
        return Place(name, facts.call, found[-1:], end, op=(op, count))

    def _why_not(self, name: str, step: int | None) -> str:
        record = self._record
        if step is not None:
            return f"{name!r} is the model's own {record.steps[step].kind}. Name a call after it."
        path, _, number = name.rpartition(":")
        if number.isdecimal() and path in self._calls:
            count = sum(record.modules[call.module].path == path for call in record.calls)
            return f"{path!r} has no call number {number}: the trace has {count}."
        module = next((at for at, row in enumerate(record.modules) if row.path == name), None)
        if module is None:
            hint = suggestion(name, [*self._calls, *self._steps])
            return f"{record.name} has no node or module {name!r}.{hint}"
        if record.modules[module].role == "part":
            return (
                f"{name!r} lies inside a layer, whose parts are not followed. "
                "Trace with a layers= that makes it a layer."
            )
        inside = [call for call in self._calls if call.startswith(f"{name}.")]
        if inside:
            return f"{name!r} is never called itself. Name a call inside it: {some(inside)}."
        return (
            f"{name!r} did not run in the trace. Trace with an input and a mode in which it does."
        )
