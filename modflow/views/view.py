"""Builds the nodes and edges of one view from a record, and gives the nodes their attributes.

`build` runs the passes that this package's docstring lists. The `View` that it returns maps each
node back to the record, so that queries can see what the view leaves out.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import networkx as nx

from modflow.errors import ModflowError
from modflow.options import Limits, ViewOptions
from modflow.record import Call, Ids, Record, Step, class_name
from modflow.views import costs
from modflow.views.fold import fold
from modflow.views.group import group
from modflow.views.opening import opened_calls
from modflow.views.reduce import edges
from modflow.views.roll import roll


@dataclass(frozen=True)
class View:
    """The record and the options that a graph was built from, and the steps behind each node.

    Attributes:
        steps: The graph of the record's steps, in which each closed call is one node.
        step: The index of each node's step. A closed call has the index of its last step.
        call: The index of the call, for each layer or closed call.
        hosted: The ops that are folded into each node.
        inside: The steps inside each closed call.
        edges: The edges of a reduced view as it was built, by which a user's edits can be told.
    """

    record: Record
    options: ViewOptions
    limits: Limits
    steps: nx.DiGraph[int]
    step: dict[str, int] = field(default_factory=dict)
    call: dict[str, int] = field(default_factory=dict)
    hosted: dict[str, list[int]] = field(default_factory=dict)
    inside: dict[str, list[int]] = field(default_factory=dict)
    edges: list[tuple[str, str]] = field(default_factory=list)

    def weights(self, node: str) -> set[int]:
        """Return the weights that make up a node's parameter count."""
        if node in self.call:
            return self.record.weights_under(self.record.calls[self.call[node]].module)
        return set(self.record.steps[self.step[node]].weights) if node in self.step else set()

    def rebuilt(self, options: ViewOptions, limits: Limits | None = None) -> nx.DiGraph[str]:
        """Return a new networkx graph of the same trace with these options and no user edits."""
        graph: nx.DiGraph[str] = nx.DiGraph()
        build(graph, self.record, options, limits or self.limits)
        return graph

    @staticmethod
    def required(view: View | None) -> View:
        """Return a graph's view, or raise if the graph has none."""
        if view is None:
            raise ModflowError(
                "This graph has no trace behind it. Use the one from layer_graph or load, or its "
                "copy() or subgraph(); other networkx functions do not pass the trace on."
            )
        return view


def build(
    into: nx.DiGraph[str],
    record: Record,
    options: ViewOptions,
    limits: Limits,
    opened: set[int] | None = None,
) -> View:
    """Fill the empty graph `into` with one view of the record, and return its `View`.

    Args:
        opened: The calls to open. If given, it replaces the options `depth` and `open`.
    """
    opened = opened_calls(record, options) if opened is None else opened
    graph = record.op_graph
    grouped: dict[int, int] = {}
    closed_in: dict[int, int] = {}
    if opened is not None:
        graph, closed_in = _close_calls(record, opened)
        graph, grouped = group(graph, closed_in)
    view = View(record, options, limits, graph)
    for index, call in closed_in.items():
        view.inside.setdefault(record.calls[call].id, []).append(index)
    folding = fold(graph, options.fold)
    found = edges(folding.wiring, folding.hosted, reduce=options.reduce, limit=limits.edges)

    result: nx.DiGraph[str] = nx.DiGraph() if options.roll else into
    op_ids = Ids(module.path for module in record.modules if module.path)
    ids: dict[int, str] = {}
    nodes: dict[str, dict[str, Any]] = {}
    for index, hosted in folding.hosted.items():
        step = record.steps[index]
        if index in grouped or step.kind == "layer":
            call = grouped.get(index, step.call)
            node, attributes = record.calls[call].id, _call_attributes(record, call)
            view.call[node] = call
        else:
            node = op_ids.next(f"<op:{step.name}>")[0] if step.kind == "op" else step.name
            attributes = _step_attributes(record, step)
        attributes["ops"] = op_names(record, hosted) if hosted else []
        nodes[node] = attributes
        ids[index], view.step[node], view.hosted[node] = node, index, hosted
    _add_costs_and_ties(view, nodes)
    result.add_nodes_from(nodes.items())
    result.add_edges_from(
        [(ids[source], ids[target], {"skip": skip}) for source, target, skip in found]
    )
    if options.roll:
        into.update(roll(result))
    view.edges.extend(into.edges if options.reduce else ())

    params, trainable = record.count(weights := record.weights_under(0))
    into.graph.update(name=record.name, params=params, trainable=trainable, **vars(options))
    into.graph.pop("open")
    into.graph.update({"open": list(options.open)} if options.open else {})
    into.graph.update(run=record.run, mode=record.mode, notes=list(record.notes))
    macs = None if record.step_macs is None else sum(record.step_macs)
    into.graph.update(macs=macs, weight_bytes=record.bytes_of(weights))
    into.graph["unknown_costs"] = list(record.unknown_costs)
    return view


def _add_costs_and_ties(view: View, nodes: dict[str, dict[str, Any]]) -> None:
    """Set the attributes `macs` and `tied` of each node."""
    record = view.record
    members = {
        node: (view.step[node], *view.hosted[node], *view.inside.get(node, ())) for node in nodes
    }
    macs = costs.macs_by_node(record, members)
    first_call: dict[str | None, str] = {}
    for node, attributes in nodes.items():
        attributes["macs"] = macs and macs[node]
        if attributes["params"] and attributes["path"] is not None:
            first_call.setdefault(attributes["path"], node)
    if record.shared_memory:
        tied = costs.tied_nodes(record, {node: view.weights(node) for node in first_call.values()})
        for attributes in nodes.values():
            attributes["tied"] = list(tied.get(first_call.get(attributes["path"], ""), ()))


def op_names(record: Record, steps: Iterable[int], *, by_class: bool = False) -> list[str]:
    """Return the names to show for these op steps. `op_groups` explains them."""
    return [name for name, _ in op_groups(record, steps, by_class=by_class)]


def op_groups(
    record: Record, steps: Iterable[int], *, by_class: bool = False
) -> list[tuple[str, list[int]]]:
    """Return the names to show for these op steps, each with the steps that it stands for.

    A leaf module that ran one op is named after the op. One that ran several gets a single name:
    that of the function it wraps, or else its class name in lower case.

    Args:
        by_class: Whether to use the class name even for a module that wraps a function.
    """
    groups: list[tuple[str, list[int]]] = []
    position_of_call: dict[int, int] = {}
    for index in steps:
        step = record.steps[index]
        module = record.module_of(step.call)
        if (at := position_of_call.get(step.call)) is not None:
            groups[at][1].append(index)
            groups[at] = (not by_class and module.function) or module.type.lower(), groups[at][1]
            continue
        if module.role == "leaf" and step.call:
            position_of_call[step.call] = len(groups)
        groups.append((step.name, [index]))
    return groups


def _call_attributes(record: Record, index: int) -> dict[str, Any]:
    """Return the node attributes for a layer's call or a closed call."""
    call = record.calls[index]
    module = record.modules[call.module]
    attributes = _attributes(record, "layer", module.type, call, record.weights_under(call.module))
    attributes["path"], attributes["call"] = module.path, call.number
    attributes["bases"], attributes["config"] = list(_bases(module.classes)), module.config
    attributes["scope"], attributes["functional"] = record.scope(call.parent), call.functional
    if module.same in record.paths_of_shared:
        attributes["aliases"] = record.aliases(call.module)
    return attributes


def _step_attributes(record: Record, step: Step) -> dict[str, Any]:
    """Return the node attributes for an input, an output, a parameter or an op."""
    is_parameter = step.kind == "parameter"
    type_ = "Parameter" if is_parameter else step.name if step.kind == "op" else step.kind
    attributes = _attributes(record, step.kind, type_, step, step.weights if is_parameter else ())
    attributes["scope"] = record.scope(step.call)
    if is_parameter and record.weights[step.weights[0]].path:
        attributes["path"] = step.name
    return attributes


def _attributes(
    record: Record, kind: str, type_: str, row: Call | Step, weights: Collection[int]
) -> dict[str, Any]:
    """Return the attributes that nodes of every kind have, with defaults for those of layers."""
    params, trainable = record.count(weights)
    dtypes = row.out_dtypes if record.has_shapes_and_ops else None
    return {
        "kind": kind,
        "path": None,
        "call": 1,
        "type": type_,
        "bases": [],
        "config": "",
        "scope": "",
        "in_shapes": list(row.in_shapes),
        "out_shapes": list(row.out_shapes),
        "out_dtypes": None if dtypes is None else list(dtypes),
        "out_bytes": costs.total_bytes(row.out_shapes, dtypes),
        "params": params,
        "trainable": trainable,
        "weight_bytes": record.bytes_of(weights),
        "aliases": [],
        "tied": [],
        "functional": False,
        "source": row.source,
    }


@lru_cache(maxsize=256)
def _bases(classes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(class_name, classes[1:]))


def _close_calls(record: Record, opened: set[int]) -> tuple[nx.DiGraph[int], dict[int, int]]:
    """Work out which steps to group, so that each outermost closed call becomes one node.

    A call that holds no layer and uses no parameter of its own is not grouped, and its ops stay
    ops.

    Returns:
        The graph of steps, without the parameters that only their own closed module uses, and the
        closed call of each step that is to be grouped.
    """
    closed_in: list[int | None] = []
    for index, call in enumerate(record.calls):
        outer = None if call.parent is None else closed_in[call.parent]
        closed_in.append(index if outer is None and index not in opened else outer)

    group_of = {
        index: closed
        for index, step in enumerate(record.steps)
        if step.kind in ("layer", "op") and (closed := closed_in[step.call]) is not None
    }
    worth_a_node = {call for index, call in group_of.items() if record.steps[index].kind == "layer"}
    graph = record.op_graph
    absorbed = set()
    for index, step in enumerate(record.steps):
        if step.kind == "parameter":
            users = {group_of.get(consumer) for consumer in graph.succ[index]}
            holders = {call for call in users if call is not None and _holds(record, call, step)}
            worth_a_node |= holders
            if holders == users:
                absorbed.add(index)
    if absorbed:
        graph = graph.copy()
        graph.remove_nodes_from(absorbed)
    return graph, {index: call for index, call in group_of.items() if call in worth_a_node}


def _holds(record: Record, call: int, parameter: Step) -> bool:
    return parameter.weights[0] in record.weights_under(record.calls[call].module)
