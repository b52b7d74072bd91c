"""Finds the nodes and module calls of a trace that a part needs for its outputs.

The search walks back from the outputs, and stops at the results that a tail is given. A part runs
the model's Python code, so it also needs every tensor on which that code branches. In

    y = self.a(x)
    if self.gate(x).sum() > 0:
        y = self.b(y)

no value flows from `gate` to `b`, but a part that ends at `b` needs `gate` to get there.

The calls that it runs must also go on updating their state, such as a running mean that only the
next call reads.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import fx

from modflow.editing.parts.places import Place
from modflow.tracing.dependencies import controls_a_branch, enclosing, sources, upstream
from modflow.tracing.facts import (
    Facts,
    InputFacts,
    ModuleCall,
    OpFacts,
    RunFacts,
    StateFacts,
    facts_of,
)
from modflow.tracing.inputs.guesses import is_named_as_mask


class Needs:
    """What is needed to compute `outputs` when the results at `inputs` are given.

    Attributes:
        nodes: The nodes that must be computed.
        calls: The calls that must run for real, because a needed node, an output or an input lies
            inside them.
        used_inputs: The names of the inputs from which a needed node is computed.
        span: The slice of the run's nodes after the last input, through the last output.
        python_reads: The nodes that may control a branch of a needed call, each with that call.
    """

    def __init__(self, run: RunFacts, outputs: Sequence[Place], inputs: Sequence[Place]) -> None:
        self.outputs, self.inputs = outputs, inputs
        self.nodes: set[fx.Node] = set()
        self.calls: set[ModuleCall] = set()
        self.used_inputs: set[str] = set()
        self.python_reads: list[tuple[fx.Node, ModuleCall]] = []
        start = max((place.end for place in inputs), default=0)
        self.span = slice(start, max(place.end for place in outputs))
        self._positions = run.positions
        self._given = {node: place for place in inputs for node in place.nodes}
        for place in inputs:
            self.calls.update(enclosing(place.call if place.op else place.call.parent))
        for place in outputs:
            self.calls.update(enclosing(place.call))
            self._add_with_sources(place.nodes, read_at=place.end)
        # Each read that is added may make more calls needed, and with them more reads.
        reads = _python_reads(run, end=self.span.stop)
        while due := [read for read in reads if read.call in self.calls]:
            reads = [read for read in reads if read.call not in self.calls]
            for read in due:
                self.python_reads.append((read.node, read.call))
                self._add_with_sources((read.node,), read_at=read.position)
        self._add_updates(run.nodes[self.span], run.unrecorded.assigned)

    def is_late(self, call: ModuleCall) -> bool:
        """Tell whether a call starts after the last output."""
        return call not in self.calls and not any(x.comes_after(call) for x in self.outputs)

    def _add_updates(self, nodes: Sequence[fx.Node], assigned: Container[fx.Node]) -> None:
        """Add the updates of weights and buffers that the needed calls can make on their own.

        `nodes` are those between the inputs and the last output. An update is a write in place, or
        a node in `assigned`. It is left out if it would need a further call or input, and
        `missed.py` then warns if the part reads its target.
        """
        between = set(nodes)

        def is_run(node: fx.Node) -> bool:
            return (
                node in between and node.op != "placeholder" and facts_of(node).call in self.calls
            )

        def is_at_hand(node: fx.Node) -> bool:
            return node in self.nodes or node in self._given or node.op == "get_attr"

        updates = (x for x in nodes if x in assigned or (_writes(x) and any(written_by([x]))))
        for node in filter(is_run, updates):
            more = upstream([node], lambda each: () if is_at_hand(each) else sources(each))
            if all(is_run(each) or is_at_hand(each) for each in more):
                self._add_with_sources((node,), read_at=self._positions[node])

    def _add_with_sources(self, nodes: Iterable[fx.Node], read_at: int) -> None:
        """Mark these nodes as needed, and all from which they are computed.

        `read_at` is the position in the run at which the nodes are used. A given result replaces
        its node only once its call has returned, so an earlier reader needs the node itself.
        """
        pending = [(node, read_at) for node in nodes]
        while pending:
            node, position = pending.pop()
            place = self._given.get(node)
            if place is not None and position >= place.end:
                self.used_inputs.add(place.name)
            elif node not in self.nodes:
                self.nodes.add(node)
                if node.op != "get_attr" and (call := facts_of(node).call) not in self.calls:
                    self.calls.update(enclosing(call))
                pending += [(source, self._positions[node]) for source in sources(node)]


class _PythonRead(NamedTuple):
    """Python code learned something that depends on the values of `node`."""

    node: fx.Node
    call: ModuleCall  # the call whose code it was
    position: int  # in `RunFacts.nodes`


def _python_reads(run: RunFacts, end: int) -> list[_PythonRead]:
    """Return the reads before position `end` of values, and of sizes that depend on values."""
    values = [
        _PythonRead(node, facts.call, position)
        for position, node in enumerate(run.nodes[:end])
        if controls_a_branch(facts := facts_of(node))
    ]
    sizes = [
        _PythonRead(read.node, read.reader, read.position)
        for read in run.unrecorded.sizes_from_values
        if read.position < end
    ]
    return values + sizes


def is_data_input(facts: Facts) -> bool:
    """Tell whether a node is a model input that is no mask, going by its dtype and its name."""
    if not isinstance(facts, InputFacts):
        return False
    return facts.results[0].dtype is not torch.bool and not is_named_as_mask(facts.name)


def is_a_draw(facts: Facts) -> bool:
    return isinstance(facts, OpFacts) and facts.signature.draws


def _writes(node: fx.Node) -> bool:
    return isinstance(facts := facts_of(node), OpFacts) and bool(facts.signature.written)


def written_by(nodes: Iterable[fx.Node], *, with_statistics: bool = False) -> Iterator[StateFacts]:
    """Yield the parameters and buffers that these nodes write to, directly or through a view.

    Args:
        with_statistics: Whether side effects count, such as those on a batch norm's running mean.
    """
    for writer in (each for each in map(facts_of, nodes) if isinstance(each, OpFacts)):
        signature = writer.signature
        for at in (*signature.written, *(signature.updated if with_statistics else ())):
            facts = facts_of(writer.operands[at])
            while base := _viewed_by(facts):
                facts = facts_of(base)
            if isinstance(facts, StateFacts):
                yield facts


def changed_by(
    run: RunFacts, nodes: Sequence[fx.Node], *, with_statistics: bool
) -> list[StateFacts]:
    """Return what `written_by` does, and the state to which the nodes are assigned."""
    assigned = filter(None, map(run.unrecorded.assigned.get, nodes))
    return [*written_by(nodes, with_statistics=with_statistics), *assigned]


def paths_of(tensors: Iterable[StateFacts]) -> list[str]:
    holders = filter(None, (each.holder for each in tensors))
    return list(dict.fromkeys(str(site.join(name)) for site, name in holders))


def _viewed_by(facts: Facts) -> fx.Node | None:
    """Return the node whose memory a node's result shares, or None if it has its own."""
    if isinstance(facts, OpFacts) and facts.operands:
        memory = facts.signature.op.memory
        return facts.operands[0] if memory.is_view or memory.in_place else None
    return facts.origin[0] if facts.origin else None
