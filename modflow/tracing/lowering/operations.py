"""Builds the record's `operations`: every op of a run in one table, including those in layers.

The fx graph nests a body inside each layer, and has many nodes that are only another name for a
tensor, such as a body's placeholder or an item of a tuple. The table is flat and has no such
aliases. For `self.fc(x).relu()` it is:

    row  kind    name      operands
    0    input   x
    1    weight
    2    weight
    3    op      linear    0, 1, 2
    4    op      relu      3
    5    output  <output>  4

The layer `fc` has no row, so `relu` refers straight to the `linear` inside it. Besides its
`operands`, each row has `reads`: the rows whose values reach it. These leave out an operand that
only lends its shape, and include earlier in-place writes to an operand's memory.
"""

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
from modflow.tracing.ops.costs import Extent, apply_formula

# Besides ops, these nodes get a row of their own.
_OTHER_ROW_KINDS = (StateFacts, InputFacts, ConstantFacts, CustomFunctionFacts)


class OperationLowering:
    """Builds `operations` from a run's nodes, which must be added in execution order.

    `rearranging` collects the names of the ops that only move or cast values.
    """

    def __init__(self, run: RunFacts) -> None:
        self.operations: list[Operation] = []
        self.rearranging: set[str] = set()
        self._run = run
        # For each node: the result that it stands for, and all the results whose values it holds.
        # The second also has the writes to the node's memory.
        self._result: dict[fx.Node, Result] = {}
        self._flows: dict[fx.Node, tuple[Result, ...]] = {}
        # A cache of each op's name, result types, multiply-adds and axes. Most calls are repeats.
        self._derived: dict[
            Hashable, tuple[str, tuple[TensorType, ...], int | None, Axes | None]
        ] = {}

    def add(self, node: fx.Node, step: int | None) -> None:
        """Add the rows for a node of the outer graph and its body. They belong to `step`."""
        for each in (*node.meta[BODY].nodes, node) if BODY in node.meta else (node,):
            facts: Facts = each.meta[KEY]
            if isinstance(facts, OpFacts):
                self._append(each, self._op_row(facts, step))
            elif type(facts) is LayerFacts and facts.stock_op:
                self._add_stock_layer(each, facts.stock_op, step)
            elif not facts.results:
                continue
            elif isinstance(facts, _OTHER_ROW_KINDS):
                self._append(each, self._other_row(facts, step))
            else:
                self._add_alias(each, facts)

    def add_output(self, name: str, step: int, nodes: Sequence[fx.Node]) -> None:
        """Add the row for one of the model's outputs, whose tensors are `nodes`."""
        results = tuple([facts_of(node).results[0].type for node in nodes])
        operands = tuple(map(self._result.get, nodes))
        row = Operation("output", name, 0, step, results, operands, self._all_flows(nodes))
        self.operations.append(row)

    def _append(self, node: fx.Node, row: Operation) -> None:
        result = self._result[node] = len(self.operations), 0
        self._flows[node] = (result,)
        self.operations.append(row)

    def _op_row(self, facts: OpFacts, step: int | None) -> Operation:
        """Return the row for an op or a value read."""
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
        """Return the row for a node whose facts are among `_OTHER_ROW_KINDS`."""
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
        """Add the rows for a stock layer that was not run: its weights, its buffers and its op.

        They are the same rows that the layer's body would have given.
        """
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

    def _add_alias(self, node: fx.Node, facts: Facts) -> None:
        """Let a node that is only another name for a tensor refer to that tensor's row."""
        origin = facts.origin
        # The origin has no row if it was made inside a layer that then failed.
        if origin is None or origin[0] not in self._result:
            return
        source, slot = origin
        if slot:
            result = self._result[node] = self._result[source][0], slot
            self._flows[node] = (result,)
        else:
            self._result[node] = self._result[source]
            self._flows[node] = self._all_flows(facts.sources)

    def _all_flows(self, nodes: Sequence[fx.Node]) -> tuple[Result, ...]:
        """Return all the results whose values these nodes hold, for a row's `reads`."""
        if len(nodes) == 1:
            return self._flows.get(nodes[0], ())
        return tuple([result for node in nodes for result in self._flows.get(node, ())])


def _types(specs: Iterable[TensorSpec]) -> tuple[TensorType, ...]:
    return tuple([spec.type for spec in specs])


def macs_of(facts: OpFacts, other_shapes: Sequence[tuple[int, ...]] = ()) -> int | None:
    """Return an op's number of multiply-adds, or None if it is not known.

    Args:
        other_shapes: Those of its operands and its first result, to count in place of the traced.
    """
    signature = facts.signature
    op = signature.op
    if op.cost is None:
        is_opaque = op.kind is Kind.POINTER or (
            op.may_be_heavy and type(facts) is not ValueReadFacts
        )
        return None if is_opaque else 0
    shapes = [spec.type.shape for spec in (*facts.operand_specs, *facts.results[:1])]
    known = [shape for shape in shapes if shape is not None]
    is_dense = all(spec.stride is not None for spec in facts.operand_specs)
    if len(known) < len(shapes) or not is_dense or not facts.results:
        return None  # A tensor is symbolic, ragged or sparse.
    known = list(other_shapes) or known
    return apply_formula(op.cost, known.pop(), signature.named(list(map(Extent, known))))


def _axes(signature: Signature, facts: OpFacts) -> Axes | None:
    """Return the operand's dimension behind each of the result's, if an op only rearranges.

    Returns None for any other op. See `ops/axes.py`.
    """
    rule = signature.op.rearranges
    if rule is None or signature.read != (0,) or signature.has_index_list or not facts.results:
        return None
    before, after = facts.operand_specs[0], facts.results[0]
    if before.stride is None or after.stride is None:
        return None
    return rule(before.type.shape, before.stride, after.type.shape, after.stride)
