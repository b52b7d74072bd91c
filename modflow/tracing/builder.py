"""The fx side of the tracer: nodes, their arguments, and the node that stands for each tensor.

`node.args` holds all that is needed to run the graph again. `node.meta["reads"]` holds only the
nodes whose values flow into this one, and it is what edges are made from.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx, nn

from modflow.record import Shape
from modflow.tracing import nested, private
from modflow.tracing.flow import WEIGHT, Flow, Value
from modflow.tracing.replay import Template, after_writes, rebuild
from modflow.tracing.sites import Site, Sites


@dataclass(slots=True, eq=False)
class Frame:
    """One call of a module."""

    index: int
    site: Site
    parent: Frame | None
    scope: str
    stack: dict[str, tuple[str, type]]
    in_shapes: tuple[Shape, ...] = ()
    out_shapes: tuple[Shape, ...] = ()
    node: fx.Node | None = None  # when it is a layer
    reads: dict[fx.Node, None] = field(default_factory=dict)


class GraphBuilder(fx.Tracer):
    def __init__(self, sites: Sites) -> None:
        super().__init__(autowrap_modules=())
        self.root = sites.root.module
        self.graph = fx.Graph()
        self.sites = sites
        self.flow = Flow()
        self.frame = Frame(0, sites.root, None, sites.root.cls.__name__, {})
        self.frames = [self.frame]
        self.targets: dict[str, Any] = {}  # what each `get_attr` node stands for
        self.unreplayable: str | None = None
        self._attribute_nodes: dict[tuple[int, str | None], fx.Node] = {}
        self._given: dict[int, tuple[Any, fx.Node]] = {}  # input objects, and their placeholders

    def emit(
        self,
        kind: str,
        target: Any,
        name: str,
        role: str,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        reads: Iterable[fx.Node] = (),
        shapes: tuple[Shape, ...] = (),
    ) -> fx.Node:
        """Add a node. Its role is "input", "output", "layer", "op", "weight" or "glue"."""
        node = self.graph.create_node(kind, target, name=name)
        # Set afterwards: `create_node` would search them for symbolic sizes, at twice the cost.
        if args:
            node.args = args
        if kwargs:
            node.kwargs = kwargs
        frame = self.frame
        node.meta = {
            "role": role,
            "name": name,
            "reads": reads,
            "call": frame.index,
            "path": frame.site.path,
            "scope": frame.scope,
            "nn_module_stack": frame.stack,
            "in_shapes": (),
            "out_shapes": shapes,
        }
        return node

    def enter(self, site: Site) -> Frame:
        outer = self.frame
        stack = {**outer.stack, site.path: (site.path, site.cls)} if site.path else outer.stack
        self.frame = Frame(len(self.frames), site, outer, site.path or outer.scope, stack)
        self.frames.append(self.frame)
        return self.frame

    def add_input(self, name: str, given: Any) -> list[tuple[Any, fx.Node]]:
        """Add a placeholder, and an input node for each tensor in the argument."""
        safe_name = name if name.isidentifier() else "".join(filter(str.isalnum, f"arg{name}"))
        placeholder = self.emit("placeholder", safe_name, safe_name, "glue")
        if type(given) not in nested.LITERALS:
            self._given[id(given)] = given, placeholder
        found: dict[int, tuple[Any, fx.Node]] = {}
        for keys, tensor in nested.leaves(given):
            if id(tensor) not in found and self.flow.known(tensor) is None:
                node = self.pick(placeholder, keys, tensor) if keys else placeholder
                label = f"{name}.{nested.label(keys)}" if keys else name
                node.meta.update(role="input", name=label, out_shapes=nested.shapes([tensor]))
                node.meta["floating"] = is_floating(tensor)
                found[id(tensor)] = tensor, node
        return list(found.values())

    def add_output(self, result: Any) -> None:
        outputs = [
            (nested.label(keys), [self.source(item) for item in held], nested.shapes(held))
            for keys, held in nested.results(result)
        ]
        reads = [node for _, nodes, _ in outputs for node in nodes]
        shapes = tuple(shape for _, _, some in outputs for shape in some)
        args = (self.create_arg(result, is_final=True),)
        node = self.emit("output", "output", "output", "output", args, None, reads, shapes)
        node.meta.update(outputs=outputs, in_shapes=shapes)

    def pick(self, whole: fx.Node, keys: nested.Keys, tensor: Any, slot: int = 0) -> fx.Node:
        """The node for one of the tensors in another node's result."""
        if len(keys) == 1:
            target, where = operator.getitem if keys[0][0] == "item" else getattr, keys[0][1]
        else:
            target, where = nested.pick, keys
        args, shapes = (whole, self.create_arg(where)), nested.shapes([tensor])
        node = self.emit("call_function", target, "pick", "glue", args, None, [whole], shapes)
        node.meta["slot"] = slot
        return node

    def value(self, tensor: Any) -> Value:
        value = self.flow.known(tensor)
        if value is None:
            value = self.flow.value(tensor)
            if type(tensor) is nn.Parameter or id(tensor) in self.sites.holders:
                value.depends = value.memory.depends = value.depends | WEIGHT
                value.memory.shape_only = True
        return value

    def source(self, tensor: Any) -> fx.Node:
        """The node that stands for a tensor as it is now, after any writes to its memory."""
        value = self.value(tensor)
        node = value.node or self.attribute(tensor)
        if value.hidden:
            self.cannot_replay("a tensor reached it other than as the result of a call")
        if value.seen < len(value.memory.writes):
            writers, some_left = value.writers()
            node = value.node = self.after(node, [node, *writers] if some_left else writers, tensor)
            value.seen = len(value.memory.writes)
            value.depends |= value.memory.depends
        return node

    def after(self, node: fx.Node, reads: list[fx.Node], tensor: Any) -> fx.Node:
        shapes = nested.shapes([tensor])
        return self.emit(
            "call_function", after_writes, "written", "glue", (node,), None, reads, shapes
        )

    def attribute(self, held: Any) -> fx.Node:
        """The `get_attr` node for a weight, a buffer or a constant."""
        holder = path = None
        is_weight = id(held) in self.sites.holders or isinstance(held, nn.Parameter)
        if is_weight and id(held) not in self.sites.holders:  # FSDP swaps weights as it goes
            for site in self.sites.all:
                self.sites.note_weights(site)
        if id(held) in self.sites.holders:
            holder = self.sites.holder(held, self.frame.site.path)
            path = holder[0].join(holder[1])
        elif isinstance(held, Tensor):
            path = self._buffer_paths.get(id(held))
        node = self._attribute_nodes.get((id(held), path))
        if node is None:
            taken = path is None or self.targets.get(path, held) is not held
            target = f"<constant{len(self.targets)}>" if taken else path or ""
            self.targets[target] = held
            shapes = nested.shapes([held])
            node = self.emit("get_attr", target, target, "weight" if is_weight else "glue")
            node.meta.update(holder=holder, out_shapes=shapes)
            self._attribute_nodes[id(held), path] = node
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
        return self.emit("call_function", rebuild, "rebuild", "glue", args)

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
    return not isinstance(tensor, Tensor) or tensor.is_floating_point() or tensor.is_complex()
