"""Every op of a run in one table, with the bodies of layers opened."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from torch import fx

from modflow.record import Operation, Result, TensorType, qualified_name
from modflow.tracing.facts import (
    BODY,
    KEY,
    ConstantFacts,
    CustomFunctionFacts,
    Facts,
    InputFacts,
    LayerFacts,
    OpFacts,
    RunFacts,
    StateFacts,
    StockOp,
    TensorSpec,
    ValueReadFacts,
    WeightFacts,
    facts_of,
)
from modflow.tracing.ops import Kind, Signature
from modflow.tracing.ops.axes import Axes
from modflow.tracing.ops.costs import Extent

# Besides ops, these nodes get a row of their own.
_WITH_A_ROW = (StateFacts, InputFacts, ConstantFacts, CustomFunctionFacts)


class OperationLowering:
    """Makes `operations` from a run's nodes, and names the ops among them that only rearrange."""

    def __init__(self, run: RunFacts) -> None:
        self.operations: list[Operation] = []
        self.rearranging: set[str] = set()
        self._run = run
        # For each node, the result that it is, and all whose values it holds. These differ once
        # its memory has been written to.
        self._result: dict[fx.Node, Result] = {}
        self._flows: dict[fx.Node, tuple[Result, ...]] = {}
        # The name, results, multiply-adds and axes of an op, which repeat throughout a model.
        self._derived: dict[
            Hashable, tuple[str, tuple[TensorType, ...], int | None, Axes | None]
        ] = {}

    def add(self, node: fx.Node, step: int | None) -> None:
        """Add a node of the outer graph, with its body."""
        for each in (*node.meta[BODY].nodes, node) if BODY in node.meta else (node,):
            facts: Facts = each.meta[KEY]
            if isinstance(facts, OpFacts):
                self._append(each, self._op_row(facts, step))
            elif type(facts) is LayerFacts and facts.stock_op:
                self._add_stock_layer(each, facts.stock_op, step)
            elif not facts.results:
                continue
            elif isinstance(facts, _WITH_A_ROW):
                self._append(each, self._other_row(facts, step))
            else:
                self._pass_on(each, facts)

    def add_output(self, name: str, step: int, nodes: Sequence[fx.Node]) -> None:
        results = tuple([facts_of(node).results[0].type for node in nodes])
        operands = tuple(map(self._result.get, nodes))
        row = Operation("output", name, 0, step, results, operands, self._all_flows(nodes))
        self.operations.append(row)

    def _append(self, node: fx.Node, row: Operation) -> None:
        result = self._result[node] = len(self.operations), 0
        self._flows[node] = (result,)
        self.operations.append(row)

    def _op_row(self, facts: OpFacts, step: int | None) -> Operation:
        signature = facts.signature
        key = signature, facts.operand_specs, *facts.results
        derived = self._derived.get(key)
        if derived is None:
            op, types = signature.op, _types(facts.results)
            derived = op.qualified_name, types, macs_of(facts), _axes(signature, facts)
            self._derived[key] = derived
            if op.rearranges:
                self.rearranging.add(op.name)
        name, types, macs, axes = derived
        return Operation(
            "escape" if type(facts) is ValueReadFacts else "op",
            name,
            facts.call.index,
            step,
            types,
            tuple(map(self._result.get, facts.operands)),
            self._all_flows(facts.reads),
            signature.plain_arguments,
            facts.grad_enabled,
            None,
            macs,
            axes,
            signature.patterns,
            signature.written,
            signature.op.autograd.detaches,
            facts.sized_by_values,
            None if facts.source is None else facts.source.text,
        )

    def _other_row(self, facts: Facts, step: int | None) -> Operation:
        """Return the row for a node whose facts are among `_WITH_A_ROW`."""
        row = Operation("constant", "", facts.call.index, step, _types(facts.results))
        if isinstance(facts, StateFacts):
            row.kind, row.held = "weight" if type(facts) is WeightFacts else "buffer", facts.row
        elif isinstance(facts, InputFacts):
            row.kind, row.name = "input", facts.name
        elif isinstance(facts, CustomFunctionFacts):
            row.kind, row.name = "function", qualified_name(facts.function)
            row.operands = tuple(map(self._result.get, facts.inputs))
            row.reads, row.grad_enabled = self._all_flows(facts.reads), facts.grad_enabled
            row.source = None if facts.source is None else facts.source.text
        elif isinstance(facts, ConstantFacts):
            row.name = facts.kind
        return row

    def _add_stock_layer(self, node: fx.Node, stock_op: StockOp, step: int | None) -> None:
        """Add the rows that the layer's body would have given."""
        facts, operations = stock_op.facts, self.operations
        module, call = self._run.modules[facts.call.site.index], facts.call.index
        names, rows, count = (
            module.names or (),
            module.weights + module.buffers,
            len(module.weights),
        )
        held: tuple[Result, ...] = ()
        for position, name in enumerate(stock_op.names, 1):
            at, spec = names.index(name), facts.operand_specs[position]
            row = Operation("weight" if at < count else "buffer", "", call, step, (spec.type,))
            row.held = rows[at]
            held += ((len(operations), 0),)
            operations.append(row)
        row = self._op_row(facts, step)
        row.operands, row.reads = row.operands + held, row.reads + held
        self._append(node, row)

    def _pass_on(self, node: fx.Node, facts: Facts) -> None:
        """Let a node that is only another name for a tensor refer to that tensor's row."""
        origin = facts.origin
        if origin is None or origin[0] not in self._result:  # as if made in a layer that failed
            return
        source, slot = origin
        if slot:
            result = self._result[node] = self._result[source][0], slot
            self._flows[node] = (result,)
        else:
            self._result[node] = self._result[source]
            self._flows[node] = self._all_flows(facts.sources)

    def _all_flows(self, nodes: Sequence[fx.Node]) -> tuple[Result, ...]:
        if len(nodes) == 1:
            return self._flows.get(nodes[0], ())
        return tuple([result for node in nodes for result in self._flows.get(node, ())])


def _types(specs: Iterable[TensorSpec]) -> tuple[TensorType, ...]:
    return tuple([spec.type for spec in specs])


def macs_of(facts: OpFacts) -> int | None:
    """An op's multiply-adds, or None if they are not known."""
    signature = facts.signature
    op = signature.op
    if op.cost is None:
        is_opaque = op.kind is Kind.POINTER or (
            op.may_be_heavy and type(facts) is not ValueReadFacts
        )
        return None if is_opaque else 0
    shapes = [spec.type.shape for spec in (*facts.operand_specs, *facts.results[:1])]
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes) or any(spec.stride is None for spec in facts.operand_specs):
        return None  # symbolic, ragged or sparse
    try:
        return op.cost(known.pop(), **signature.named(list(map(Extent, known))))
    except (TypeError, ValueError, LookupError, AttributeError):
        return None  # a form of the call that the formula does not know


def _axes(signature: Signature, facts: OpFacts) -> Axes | None:
    rule = signature.op.rearranges
    if rule is None or signature.read != (0,) or signature.has_index_list or not facts.results:
        return None
    before, after = facts.operand_specs[0], facts.results[0]
    if before.stride is None or after.stride is None:
        return None
    return rule(before.type.shape, before.stride, after.type.shape, after.stride)
