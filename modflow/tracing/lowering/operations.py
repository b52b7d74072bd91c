"""Every op of a run in one table, with the bodies of layers opened."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from torch import fx

from modflow.record import Operation, Result, qualified_name
from modflow.tracing.facts import BODY, KEY, Facts, RunFacts


def lower_operations(
    run: RunFacts, nodes: Iterable[fx.Node], step_of: Mapping[fx.Node, int]
) -> tuple[list[Operation], list[str]]:
    """The table, and the names of those of its ops that only rearrange values."""
    lowering = _Lowering(run)
    for node in nodes:
        step = step_of.get(node)
        if BODY in node.meta:
            lowering.add(node.meta[BODY].nodes, step)
        lowering.add((node,), step)
    return lowering.operations, sorted(lowering.rearranging)


class _Lowering:
    def __init__(self, run: RunFacts) -> None:
        self._modules = run.modules
        self.operations: list[Operation] = []
        self.rearranging: set[str] = set()
        # For each node, the result that it is, and all whose values it holds. These differ once
        # its memory has been written to.
        self._result: dict[fx.Node, Result] = {}
        self._flows: dict[fx.Node, tuple[Result, ...]] = {}

    def add(self, nodes: Iterable[fx.Node], step: int | None) -> None:
        for node in nodes:
            facts: Facts = node.meta[KEY]
            if facts.made_by is not None:
                self._copy(node, facts.made_by)
            elif facts.role == "layer" and facts.signature:
                self._add_stock_layer(node, facts, step)
            elif facts.role in ("alias", "layer", "hidden"):
                self._pass_on(node, facts)
            elif facts.results or facts.role != "constant":
                self._add_row(node, facts, step)

    def _add_stock_layer(self, node: fx.Node, facts: Facts, step: int | None) -> None:
        """The rows that its body would have given."""
        module, first = self._modules[facts.call.site.index], len(self.operations)
        rows, count = (*module.weights, *module.buffers), len(module.weights)
        for name, spec in zip(facts.held, facts.operand_specs[1:], strict=True):
            at = (module.names or ()).index(name)
            kind = "weight" if at < count else "buffer"
            self.operations.append(
                Operation(
                    kind, "", facts.call.index, step, (spec.type,), (), (), None, True, rows[at]
                )
            )
        held = tuple([(at, 0) for at in range(first, len(self.operations))])
        row = self._add_row(node, facts, step)
        row.kind, row.operands, row.reads = "op", row.operands + held, row.reads + held

    def _copy(self, node: fx.Node, source: fx.Node) -> None:
        if source in self._result:
            self._result[node], self._flows[node] = self._result[source], self._flows[source]

    def _pass_on(self, node: fx.Node, facts: Facts) -> None:
        if not facts.results or not (facts.operands or facts.reads):
            return
        source = (facts.operands or facts.reads)[0]
        if source not in self._result:
            return  # it was made in a layer that failed
        if facts.slot:  # one of an op's several results
            result = self._result[node] = self._result[source][0], facts.slot
            self._flows[node] = (result,)
            return
        self._result[node] = self._result[source]
        self._flows[node] = self._all_flows(facts.reads)

    def _add_row(self, node: fx.Node, facts: Facts, step: int | None) -> Operation:
        results, signature = tuple([spec.type for spec in facts.results]), facts.signature
        if signature is not None:
            op = signature.op
            row = Operation(facts.role, op.qualified_name, facts.call.index, step, results)
            row.arguments = signature.plain_arguments
            if op.rearranges:
                self.rearranging.add(op.name)
        elif facts.role in ("weight", "buffer"):
            row = Operation(facts.role, "", facts.call.index, step, results, held=facts.row)
        else:
            name = qualified_name(facts.held) if facts.role == "function" else facts.name
            row = Operation(facts.role, name, facts.call.index, step, results)
        if facts.operands:
            row.operands = tuple([self._result.get(operand) for operand in facts.operands])
            row.reads = self._all_flows(facts.reads)
            row.grad_enabled = facts.grad_enabled
        result = self._result[node] = len(self.operations), 0
        self._flows[node] = (result,)
        self.operations.append(row)
        return row

    def _all_flows(self, nodes: Iterable[fx.Node]) -> tuple[Result, ...]:
        flows: tuple[Result, ...] = ()
        for node in nodes:
            flows += self._flows.get(node, ())
        return flows
