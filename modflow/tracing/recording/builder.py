"""Building the fx graph: its nodes, the bodies of its layers, and the node for each tensor."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx, nn

from modflow.tracing import nested, torch_compat
from modflow.tracing.facts import (
    KEY,
    AliasFacts,
    BufferFacts,
    ConstantFacts,
    CustomFunctionFacts,
    Facts,
    LayerFacts,
    OpaqueFacts,
    TensorSpec,
    WeightFacts,
    WeightViewFacts,
)
from modflow.tracing.modules.calls import CallStack
from modflow.tracing.modules.sites import Sites
from modflow.tracing.recording.dataflow import Dataflow, Value
from modflow.tracing.recording.source_lines import SourceLine
from modflow.tracing.replay import after_custom_function, after_writes, unavailable


class GraphBuilder:
    """Owns the graph under construction. No other part adds nodes to it.

    Between `open_body` and `close_body`, nodes go to a layer's body instead. A body is a valid
    graph by itself: it takes each tensor from outside through a placeholder, which reads the outer
    node. During that time the tensor's `Value` points into the body, and afterwards back again.

    Args:
        create_node: The tracer's hook of that name, which adds a node to `current`.
    """

    def __init__(
        self,
        create_node: Callable[..., fx.Node],
        sites: Sites,
        dataflow: Dataflow,
        calls: CallStack,
    ) -> None:
        self.graph = self.current = fx.Graph()
        self.body: fx.Graph | None = None
        self.line: SourceLine | None = None  # the source of the nodes that are added next
        self.all_nodes: list[fx.Node] = []  # in execution order, with those of every body
        self.attribute_nodes: list[fx.Node] = []  # the `get_attr` nodes among them
        self._create_node = create_node
        self._sites, self._dataflow, self._calls = sites, dataflow, calls
        self._outer_attributes: dict[tuple[int, str | None], fx.Node] = {}
        # For each tensor that the open body took from outside: its `node`, `seen` and `depends`.
        self._outside: dict[Value, tuple[fx.Node | None, int, int]] = {}

    def add(
        self,
        facts: Facts,
        op: str,
        target: Any,
        name: str,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> fx.Node:
        """Add a node with these facts, and return it."""
        node = self._create_node(op, target, args, kwargs or {}, name)
        node.meta[KEY] = facts
        self.all_nodes.append(node)
        return node

    def forget_hooks(self) -> None:
        """Drop the reference to the tracer. No node can be added afterwards."""
        vars(self).update(_create_node=None)

    def add_layer(
        self, facts: LayerFacts, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> fx.Node:
        site = facts.call.site
        target = site.path or f"<module{site.index}>"
        return self.add(facts, "call_module", target, target.replace(".", "_"), args, kwargs)

    def open_body(self) -> None:
        self.body = self.current = fx.Graph()

    def close_body(self) -> None:
        """Go back to the outer graph. It is harmless if no body is open."""
        for value, before in self._outside.items():
            value.node, value.seen, value.depends = before
        self._outside.clear()
        self.body, self.current = None, self.graph

    def is_from_outside(self, value: Value) -> bool:
        """Tell whether the open body took this tensor from outside, as opposed to making it."""
        return value in self._outside

    def node_of(self, tensor: Any, value: Value | None = None) -> fx.Node:
        """Return the node that stands for a tensor as it is now, after any writes to its memory.

        If the tensor has no such node in the current graph yet, one is added. Pass `value` if it is
        at hand.
        """
        if value is None:
            value = self._dataflow.value(tensor)
        node = value.node
        if node is None or node.graph is not self.current:
            node = self._bring_in(tensor, value)
        memory = value.memory
        if value.seen < len(memory.writes):
            writers = memory.writes[max(value.seen, memory.replaced_at) :]
            keeps_old_values = memory.replaced_at < value.seen
            reads = [node, *writers] if keeps_old_values else writers
            node = self.after_writes(node, reads, value.spec)
            value.node, value.depends, value.seen = node, value.all_depends(), len(memory.writes)
        return node

    def after_writes(self, node: fx.Node, reads: Sequence[fx.Node], spec: TensorSpec) -> fx.Node:
        """Add the node for the tensor of `node` after its memory was written to by `reads`."""
        facts = AliasFacts(self._calls.current, reads, (spec,), self.line, node)
        return self.add(facts, "call_function", after_writes, "written", (node,))

    def after_custom_function(
        self,
        node: fx.Node,
        inputs: Sequence[fx.Node],
        spec: TensorSpec,
        function: type,
        grad_enabled: bool,
    ) -> fx.Node:
        """Add the node that marks the tensor of `node` as a result of an `autograd.Function`."""
        facts = CustomFunctionFacts(
            self._calls.current, (node,), (spec,), self.line, function, inputs, grad_enabled
        )
        return self.add(facts, "call_function", after_custom_function, "applied", (node,))

    def alias_facts(self, of: fx.Node, spec: TensorSpec, slot: int = 0) -> AliasFacts:
        """Return the facts for a node that is another name for one result of `of`."""
        return AliasFacts(self._calls.current, (of,), (spec,), self.line, of, slot)

    def pick(self, facts: Facts, whole: fx.Node, keys: nested.Keys) -> fx.Node:
        """Add the node for the tensor that `keys` lead to inside the result of `whole`."""
        target: Any
        if len(keys) == 1:
            target, where = operator.getitem if keys[0][0] == "item" else getattr, keys[0][1]
        else:
            target, where = nested.pick, keys
        where = nested.map_operands(where, self.constant, self.constant)
        return self.add(facts, "call_function", target, "pick", (whole, where))

    def opaque(
        self, reads: Sequence[fx.Node], results: Sequence[TensorSpec], reason: str
    ) -> fx.Node:
        """Add a node for a value that a graph module has no way to get."""
        facts = OpaqueFacts(self._calls.current, reads, results, self.line, reason)
        return self.add(facts, "call_function", unavailable, "hidden")

    def constant(self, value: Any) -> fx.Node:
        """Return the `get_attr` node for an object that is no tensor."""
        return self._attribute(value, ())

    def _bring_in(self, tensor: Any, value: Value) -> fx.Node:
        """Add the first node for a tensor in the current graph, and return it."""
        origin = value.node or value.memory.creator
        is_outer = origin is None or origin.graph is not self.current
        if self.body is not None and is_outer:
            self._outside[value] = value.node, value.seen, value.depends
        if origin is None:
            node = self._attribute(tensor, (value.spec,))
            if self.body is None:
                return node  # It is not remembered: a tied weight may have another name next time.
        elif self.body is not None and value.node is not None:
            facts = self.alias_facts(origin, value.spec)
            node = self.add(facts, "placeholder", f"arg{len(self._outside)}", "arg")
        else:
            reason = "a tensor reached it other than as the result of a call"
            node = self.opaque((origin,), (value.spec,), reason)
        value.node = node
        return node

    def _attribute(self, value: Any, results: tuple[TensorSpec, ...]) -> fx.Node:
        """Return the node for something that existed before the run, adding it if need be."""
        call = self._calls.current
        holder = self._sites.find_holder(value, call.site)
        path = holder and holder[0].join(holder[1])
        if self.body is None and (node := self._outer_attributes.get((id(value), path))):
            return node
        facts: Facts
        if isinstance(value, nn.Parameter) or id(value) in self._sites.holders:
            facts = WeightFacts(call, (), results, self.line, value, holder)
        elif holder is not None:
            facts = BufferFacts(call, (), results, self.line, value, holder)
        elif (weight := self._sites.find_weight(value)) is not None:
            reads = (self.node_of(weight),)
            if torch_compat.is_transformed(value):
                return self.opaque(reads, results, "it transforms a function of a weight")
            facts = WeightViewFacts(call, reads, results, self.line, value)
        else:
            storage = torch_compat.storage_of(value)
            kind = "" if storage is None else "tensor" if storage.resizable() else "array"
            facts = ConstantFacts(call, (), results, self.line, value, kind)
        target = path or f"<constant{len(self.attribute_nodes)}>"
        name = holder[1] if holder and self.body is not None else target.replace(".", "_")
        self.attribute_nodes.append(node := self.add(facts, "get_attr", target, name))
        if self.body is None:
            self._outer_attributes[id(value), path] = node
        return node
