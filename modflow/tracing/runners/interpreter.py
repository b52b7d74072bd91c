"""Computing chosen nodes of a trace for real, with the bodies of layers opened."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import fx

from modflow.tracing import nested
from modflow.tracing.facts import facts_of
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.torch_compat import storage_of


def compute(
    nodes: Sequence[fx.Node], wanted: Iterable[fx.Node], inputs: Iterable[Any], snapshot: Snapshot
) -> dict[fx.Node, Any]:
    """The values of the wanted nodes and of all that they need.

    `nodes` has every node in execution order, and `inputs` the model's arguments. What is written
    to the model's own tensors goes into the snapshot first.
    """
    needed, pending = set(wanted), list(wanted)
    while pending:
        earlier = set(_needs(pending.pop())) - needed
        needed |= earlier
        pending += earlier
    placeholders = (node for node in nodes if node.op == "placeholder" and not facts_of(node).reads)
    values = dict(zip(placeholders, inputs, strict=False))
    older: set[Any] = set()
    for node in nodes:
        if node in needed and node not in values:
            facts = facts_of(node)
            if facts.role == "op" and facts.signature:
                for at in (*facts.signature.written, *facts.signature.updated):
                    if storage_of(target := values[facts.operands[at]]) in older:
                        snapshot.keep_tensor(target)
            values[node] = _run(node, values)
            if node.op == "get_attr":
                older.update(map(storage_of, nested.tensors_in(facts.held, objects=False)))
    return values


def _needs(node: fx.Node) -> Iterator[fx.Node]:
    facts = facts_of(node)
    if facts.made_by is not None:
        yield facts.made_by
    else:
        yield from (*node.all_input_nodes, *facts.reads)


def _run(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    facts = facts_of(node)
    if facts.made_by is not None:
        return values[facts.made_by]
    if node.op == "get_attr":
        return facts.held
    if node.op == "placeholder":
        return values[facts.reads[0]]
    if (
        facts.role == "hidden"
        and facts.reads
        and [*facts.results] == [*facts_of(facts.reads[0]).results]
    ):
        return values[facts.reads[0]]
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "call_module":  # a stock layer, which has no body
        module = facts.call.site.module
        return type(module).forward(_in_eval_mode(module), *args)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)  # type: ignore[arg-type]
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _in_eval_mode(module: Any) -> Any:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), training=False)
    return twin
