"""The fx side of the tracer: nodes, their arguments, and the node that stands for each tensor."""

from __future__ import annotations

import operator
from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx, nn

from modflow.record import Shape
from modflow.tracing import nested, private
from modflow.tracing.flow import WEIGHT, Flow, Value
from modflow.tracing.nodes import Frame, Node
from modflow.tracing.replay import Template, after_writes, rebuild
from modflow.tracing.sites import Sites


class GraphBuilder(fx.Tracer):
    def __init__(self, sites: Sites, *, replayable: bool) -> None:
        """Arguments are kept only when `replayable`, since edges do not need them."""
        super().__init__(autowrap_modules=())  # type: ignore[arg-type]
        self.root = sites.root.module
        self.sites = sites
        self.replayable = replayable
        self.flow = Flow()
        self.frame = Frame(0, sites.root, None, sites.root.cls.__name__)
        self.frames = [self.frame]
        self.nodes: list[Node] = []
        self.outputs: list[tuple[str, list[Node], tuple[Shape, ...]]] = []
        self.targets: dict[str, Any] = {}  # what each `get_attr` node stands for
        self.unreplayable: str | None = None
        self._attribute_nodes: dict[tuple[int, str | None], Node] = {}
        self._given: dict[int, tuple[Any, Node]] = {}  # input objects, and their placeholders

    @property
    def finished(self) -> bool:
        return bool(self.nodes) and self.nodes[-1].role == "output"

    def fx_graph(self) -> fx.Graph:
        self.graph = fx.Graph()
        made: dict[Node, fx.Node] = {}
        stacks: dict[Frame | None, dict[str, tuple[str, type]]] = {None: {}}
        for frame in self.frames:
            path, outer = frame.site.path, stacks[frame.parent]
            stacks[frame] = {**outer, path: (path, frame.site.cls)} if path else outer
        for node in self.nodes:
            if node.role == "failed":
                continue
            args, kwargs = fx.node.map_aggregate(
                (node.args, node.kwargs or {}), lambda a: made[a] if isinstance(a, Node) else a
            )
            name = node.name if node.op != "placeholder" else None
            made[node] = self.graph.create_node(node.op, node.target, args, kwargs, name)
            enclosing = (node.role == "layer" and node.frame.parent) or node.frame
            made[node].meta.update(
                path=node.frame.site.path,
                scope=enclosing.scope,
                nn_module_stack=stacks[node.frame],
                in_shapes=list(node.in_shapes),
                out_shapes=list(node.out_shapes),
            )
        return self.graph

    def emit(
        self,
        role: str,
        name: str,
        op: str,
        target: Any,
        reads: Collection[Node] = (),
        shapes: tuple[Shape, ...] = (),
        args: tuple[Any, ...] = (),
    ) -> Node:
        self.nodes.append(node := Node(role, name, self.frame, op, target, reads, shapes, args))
        return node

    def add_input(self, name: str, given: Any) -> list[tuple[Any, Node]]:
        """Add a placeholder, and an input node for each tensor in the argument."""
        safe_name = name if name.isidentifier() else "".join(filter(str.isalnum, f"arg{name}"))
        placeholder = self.emit("glue", name, "placeholder", safe_name)
        if type(given) not in nested.LITERALS:
            self._given[id(given)] = given, placeholder
        found: dict[int, tuple[Any, Node]] = {}
        for keys, tensor in nested.leaves(given):
            if id(tensor) not in found and self.flow.known(tensor) is None:
                node = self.pick(placeholder, keys, tensor) if keys else placeholder
                node.role, node.name = "input", f"{name}.{nested.label(keys)}" if keys else name
                node.out_shapes, node.floating = nested.shapes([tensor]), is_floating(tensor)
                found[id(tensor)] = tensor, node
        return list(found.values())

    def add_output(self, result: Any) -> None:
        self.outputs = [
            (nested.label(keys), [self.source(item) for item in held], nested.shapes(held))
            for keys, held in nested.results(result)
        ]
        shapes = tuple(shape for _, _, some in self.outputs for shape in some)
        args = (self.create_arg(result, is_final=True),) if self.replayable else ()
        self.emit("output", "output", "output", "output", (), shapes, args).in_shapes = shapes

    def pick(self, whole: Node, keys: nested.Keys, tensor: Any, slot: int = 0) -> Node:
        """The node for one of the tensors in another node's result."""
        target: Any
        if len(keys) == 1:
            target, where = operator.getitem if keys[0][0] == "item" else getattr, keys[0][1]
        else:
            target, where = nested.pick, keys
        args, shapes = (whole, self.create_arg(where)), nested.shapes([tensor])
        node = self.emit("glue", "pick", "call_function", target, [whole], shapes, args)
        node.slot = slot
        return node

    def value(self, tensor: Any) -> Value:
        value = self.flow.known(tensor)
        if value is None:
            value = self.flow.meet(tensor)
            if type(tensor) is nn.Parameter or id(tensor) in self.sites.holders:
                value.depends = value.memory.depends = value.depends | WEIGHT
                value.memory.shape_only = True
        return value

    def source(self, tensor: Any, value: Value | None = None) -> Node:
        """The node that stands for a tensor as it is now, after any writes to its memory."""
        value = value or self.value(tensor)
        node = value.node or self.attribute(tensor)
        if value.hidden:
            self.cannot_replay("a tensor reached it other than as the result of a call")
        if value.seen < len(value.memory.writes):
            writers, some_left = value.writers()
            node = value.node = self.after(node, [node, *writers] if some_left else writers, tensor)
            value.depends, value.seen = value.all_depends(), len(value.memory.writes)
        return node

    def after(self, node: Node, reads: list[Node], tensor: Any) -> Node:
        shapes = nested.shapes([tensor])
        return self.emit("glue", "written", "call_function", after_writes, reads, shapes, (node,))

    def attribute(self, held: Any) -> Node:
        """The `get_attr` node for a weight, a buffer or a constant."""
        holder = path = None
        is_weight = id(held) in self.sites.holders or isinstance(held, nn.Parameter)
        if is_weight and id(held) not in self.sites.holders:  # FSDP swaps weights as it goes
            for site in self.sites.all:
                self.sites.note_weights(site)
        if id(held) in self.sites.holders:
            holder = self.sites.holder(held, self.frame.site.path)
            path = holder[0].join(holder[1])
        elif isinstance(held, Tensor) and self.replayable:
            path = self._buffer_paths.get(id(held))
        node = self._attribute_nodes.get((id(held), path))
        if node is None:
            is_free = path is not None and self.targets.get(path, held) is held
            target = path if path and is_free else f"<constant{len(self.targets)}>"
            self.targets[target] = held
            role, shapes = "weight" if is_weight else "glue", nested.shapes([held])
            node = self.emit(role, target, "get_attr", target, (), shapes)
            self._attribute_nodes[id(held), path], node.holder = node, holder
        return node

    def create_arg(self, a: Any, is_final: bool = False) -> Any:
        kind = type(a)
        if kind in nested.LITERALS:
            return a
        if isinstance(a, nested.TENSORS):
            return self.source(a)
        if kind is tuple or kind is list or kind is torch.Size:
            items = [self.create_arg(item, is_final) for item in a]
            return items if kind is list else tuple(items)
        if kind is dict and all(type(key) in (str, int) for key in a):
            return {key: self.create_arg(item, is_final) for key, item in a.items()}
        if kind is slice:
            return slice(*(self.create_arg(part) for part in (a.start, a.stop, a.step)))
        if id(a) in self._given:
            return self._given[id(a)][1]
        held = nested.tensors_in(a)
        if not held:
            return self.attribute(a)
        if not is_final and nested.fields(a) is None:
            self.cannot_replay(f"it passes a layer a {kind.__name__}, which may change later")
            return self.attribute(a)
        args = (self.attribute(Template(a, held)), *map(self.source, held))
        return self.emit("glue", "rebuild", "call_function", rebuild, args=args)

    def cannot_replay(self, reason: str) -> None:
        self.unreplayable = self.unreplayable or f"in {self.frame.scope}, {reason}"

    @cached_property
    def _buffer_paths(self) -> dict[int, str | None]:
        return {
            id(buffer): site.join(name)
            for site in reversed(self.sites.all)
            for name, buffer in private.buffers(site.module)
        }


def is_floating(tensor: Any) -> bool:
    if not isinstance(tensor, Tensor):
        return True
    return (dtype := tensor.dtype).is_floating_point or dtype.is_complex
