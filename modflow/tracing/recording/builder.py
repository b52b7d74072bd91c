"""Building the fx graph: its nodes, the bodies of layers, and the node for each tensor."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import fx, nn

from modflow.tracing import nested, torch_compat
from modflow.tracing.facts import KEY, Facts, TensorSpec
from modflow.tracing.modules.calls import CallStack
from modflow.tracing.modules.sites import Sites
from modflow.tracing.recording.dataflow import Dataflow, Value
from modflow.tracing.replay import after_custom_function, after_writes, unavailable


class GraphBuilder:
    """Owns the graph under construction, and is the only one to add nodes to it.

    Between `open_body` and `close_body`, nodes go to a layer's body instead. A body is a valid
    graph by itself: it takes each tensor from outside through a placeholder, which reads the outer
    node. For that time the tensor's `Value` points into the body, and afterwards back again.
    """

    def __init__(self, sites: Sites, dataflow: Dataflow, calls: CallStack) -> None:
        self.graph = fx.Graph()
        self.body: fx.Graph | None = None
        self.all_nodes: list[fx.Node] = []  # in execution order, with those of every body
        self.attribute_nodes: list[fx.Node] = []
        self._sites, self._dataflow, self._calls = sites, dataflow, calls
        self._current = self.graph
        self._outer_attributes: dict[tuple[int, str | None], fx.Node] = {}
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
        node = torch_compat.append_node(self._current, op, target, args, kwargs or {}, name)
        node.meta[KEY] = facts
        self.all_nodes.append(node)
        return node

    def facts(
        self, role: str, reads: Sequence[fx.Node] = (), results: Sequence[TensorSpec] = ()
    ) -> Facts:
        return Facts(role, self._calls.current, reads, results)

    def add_layer(self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
        site = facts.call.site
        target = site.path or f"<module{site.index}>"
        return self.add(facts, "call_module", target, target.replace(".", "_"), args, kwargs)

    def open_body(self) -> None:
        self.body = self._current = fx.Graph()

    def close_body(self) -> None:
        for value, before in self._outside.items():
            value.node, value.seen, value.depends = before
        self._outside.clear()
        self.body, self._current = None, self.graph

    def is_from_outside(self, value: Value) -> bool:
        """Whether the open body took this tensor from outside, as opposed to making it."""
        return value in self._outside

    def source(self, tensor: Any, value: Value) -> fx.Node:
        """The node that stands for a tensor as it is now, after any writes to its memory."""
        node = value.node
        if node is None or node.graph is not self._current:
            node = self._bring_in(tensor, value)
        memory = value.memory
        if value.seen < len(memory.writes):
            writers = memory.writes[max(value.seen, memory.replaced_at) :]
            some_left = memory.replaced_at < value.seen
            node = self.after_writes(node, [node, *writers] if some_left else writers, value.spec)
            value.node, value.depends, value.seen = node, value.all_depends(), len(memory.writes)
        return node

    def rebind(self, value: Value, node: fx.Node, depends: int) -> None:
        """Let `node` stand for a tensor from now on."""
        value.node, value.depends, value.seen = node, depends, len(value.memory.writes)

    def after_writes(self, node: fx.Node, reads: Sequence[fx.Node], spec: TensorSpec) -> fx.Node:
        facts = self.facts("alias", reads, (spec,))
        facts.operands = (node,)
        return self.add(facts, "call_function", after_writes, "written", (node,))

    def after_custom_function(
        self, node: fx.Node, inputs: Sequence[fx.Node], spec: TensorSpec, function: type
    ) -> fx.Node:
        facts = self.facts("function", (node,), (spec,))
        facts.operands, facts.held = inputs, function
        return self.add(facts, "call_function", after_custom_function, "applied", (node,))

    def pick(self, whole: fx.Node, keys: nested.Keys, spec: TensorSpec, slot: int = 0) -> fx.Node:
        """The node for one of the tensors in another node's result."""
        target: Any
        if len(keys) == 1:
            target, where = operator.getitem if keys[0][0] == "item" else getattr, keys[0][1]
        else:
            target, where = nested.pick, keys
        facts = self.facts("alias", (whole,), (spec,))
        facts.slot = slot
        where = nested.map_operands(where, self.constant, self.constant)
        return self.add(facts, "call_function", target, "pick", (whole, where))

    def hidden(self, reads: Sequence[fx.Node], results: Sequence[TensorSpec], why: str) -> fx.Node:
        """A node for something that a replay has no way to get."""
        facts = self.facts("hidden", reads, results)
        facts.name = why
        return self.add(facts, "call_function", unavailable, "hidden")

    def constant(self, held: Any) -> fx.Node:
        """The `get_attr` node for an object that is no tensor."""
        return self._attribute(held, ())

    def _bring_in(self, tensor: Any, value: Value) -> fx.Node:
        """The first node for a tensor in the graph that is being added to."""
        origin = value.node or value.memory.creator
        is_outer = origin is None or origin.graph is not self._current
        if self.body is not None and is_outer:
            self._outside[value] = value.node, value.seen, value.depends
        if origin is None:
            node = self._attribute(tensor, (value.spec,))
            if self.body is not None:
                value.node = node
            return node  # outside, the name by which a tied weight is reached may change
        if self.body is not None and value.node is not None:
            facts = self.facts("alias", (origin,), (value.spec,))
            node = self.add(facts, "placeholder", f"arg{len(self._outside)}", "arg")
        else:
            why = "a tensor reached it other than as the result of a call"
            node = self.hidden((origin,), (value.spec,), why)
        value.node = node
        return node

    def _attribute(self, held: Any, results: tuple[TensorSpec, ...]) -> fx.Node:
        role, holder = self._sites.find_holder(held, self._calls.current.site)
        path = holder and holder[0].join(holder[1])
        if self.body is None and (node := self._outer_attributes.get((id(held), path))):
            return node
        facts = self.facts("weight" if isinstance(held, nn.Parameter) else role, (), results)
        facts.held, facts.holder = held, holder
        if facts.role == "constant" and (weight := self._sites.find_weight(held)) is not None:
            reads = (self.source(weight, self._dataflow.value(weight)),)
            if torch_compat.is_transformed(held):
                return self.hidden(reads, results, "it transforms a function of a weight")
            facts.role, facts.reads = "alias", reads  # a view that was made before the run
        if facts.role == "constant" and (storage := torch_compat.storage_of(held)) is not None:
            facts.name = "tensor" if storage.resizable() else "array"  # as from NumPy
        target = path or f"<constant{len(self.attribute_nodes)}>"
        name = holder[1] if holder and self.body is not None else target.replace(".", "_")
        self.attribute_nodes.append(node := self.add(facts, "get_attr", target, name))
        if self.body is None:
            self._outer_attributes[id(held), path] = node
        return node
