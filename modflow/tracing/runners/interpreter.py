"""Computing chosen nodes of a shape-only trace for real, with the bodies of layers opened.

`leaks.py` uses this to find the true values of a tensor that a cache has kept. `fx.Interpreter`
would run every node and call whole layers, with their hooks; this runs only the ops that the chosen
nodes need.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import fx

from modflow.tracing import nested
from modflow.tracing.dependencies import requirements, upstream
from modflow.tracing.facts import (
    AliasFacts,
    AttributeFacts,
    LayerFacts,
    OpaqueFacts,
    OpFacts,
    facts_of,
)
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.torch_compat import storage_of


def compute(
    nodes: Sequence[fx.Node], wanted: Iterable[fx.Node], inputs: Iterable[Any], snapshot: Snapshot
) -> dict[fx.Node, Any]:
    """Return the values of the wanted nodes, and of all nodes that they need.

    Args:
        nodes: Every node of the run, in execution order.
        inputs: The model's arguments, with true values.
        snapshot: Saves each of the model's own tensors before an op writes to it.
    """
    needed = upstream(wanted, requirements)
    placeholders = (node for node in nodes if node.op == "placeholder" and not facts_of(node).reads)
    values = dict(zip(placeholders, inputs, strict=False))
    models_storages: set[Any] = set()
    for node in nodes:
        if node in needed and node not in values:
            facts = facts_of(node)
            if isinstance(facts, OpFacts):
                for at in (*facts.signature.written, *facts.signature.updated):
                    if storage_of(target := values[facts.operands[at]]) in models_storages:
                        snapshot.keep_tensor(target)
            elif isinstance(facts, AttributeFacts):
                tensors = nested.tensors_in(facts.value, objects=False)
                models_storages.update(map(storage_of, tensors))
            values[node] = _run(node, values)
    return values


def _run(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    """Return the value of one node, given those of its requirements."""
    facts = facts_of(node)
    if isinstance(facts, AttributeFacts):
        return facts.value
    if isinstance(facts, LayerFacts | AliasFacts) and facts.made_by is not None:
        return values[facts.made_by]
    if node.op == "placeholder":  # of a body
        return values[facts.reads[0]]
    if isinstance(facts, OpaqueFacts) and facts.origin:
        origin, _ = facts.origin
        if [*facts.results] == [*facts_of(origin).results]:
            return values[origin]
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if isinstance(facts, LayerFacts) and facts.stock_op:
        signature = facts.stock_op.facts.signature
        operands = [*args, *facts.stock_op.tensors]
        args, kwargs = signature.spelled(operands, lambda item: item)
        return signature.op.spelling.fx_target(*args, **kwargs)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)  # type: ignore[arg-type]
    return node.target(*args, **kwargs)  # type: ignore[operator]
