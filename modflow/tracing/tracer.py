"""The tracer: it follows one run of the model, and makes a node of each call of a layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from modflow.tracing import nested, notes, ops, private
from modflow.tracing.flow import DATA, MASK, WEIGHT
from modflow.tracing.layers import is_stateful
from modflow.tracing.nodes import Frame
from modflow.tracing.op_tracer import OpenLayer, OpTracer
from modflow.tracing.runner import Stop
from modflow.tracing.sites import Site


class Tracer(OpTracer):
    false_leaves: frozenset[int] = frozenset()  # modules without children that call other layers
    _root_entered = False

    def follow(self, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Run the model. `names` are those of the positional arguments."""
        for name, given in (*zip(names, args, strict=True), *kwargs.items()):
            for tensor, node in self.add_input(name, given):
                depends = MASK if ops.is_mask_name(node.name) else DATA
                self.flow.meet(tensor).memory.depends |= depends  # its memory is the caller's
                self.flow.bind(tensor, node, depends)
        self.frame.in_shapes = nested.shapes(nested.tensors_in((args, kwargs)))
        self.relay.start()
        try:
            with self.watching():
                result = self.root(*args, **kwargs)
        finally:
            self.relay.stop()
        if self.failure and isinstance(self.failure.error, Stop):
            raise self.failure.error  # a bare `except` swallowed it
        self.add_output(result)

    def on_call(
        self, site: Site, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self.running_op is not None:
            self.note(notes.INSIDE_OP.format(self.running_op.name))
            return forward(*args, **kwargs)
        self.count()
        if self.layer is not None:
            self._check_is_part(site, self.layer.node.frame.site)
            return forward(*args, **kwargs)

        outer = self.frame
        is_simple = len(args) == 1 and not kwargs and type(args[0]) is Tensor
        given = list(args)
        try:
            with private.unwatched():
                if not is_simple:
                    given = nested.tensors_in((args, kwargs), objects=False)
                frame = self._enter(site, args, kwargs, given)
                if self.layer and is_simple:
                    result = self._shortcut(self.layer, forward, args[0])
                    if result is not None:
                        return result
            result = self.run_forward(frame, forward, args, kwargs)
            with private.unwatched():
                returned = nested.tensors_in(result, objects=False)
                frame.out_shapes = nested.shapes(returned)
                return self._close_layer(self.layer, result, returned) if self.layer else result
        except BaseException as error:
            self.fail(error, given)
            if self.layer:
                self.layer.node.role = "failed"
            raise
        finally:
            self.frame, self.layer = outer, None

    def run_forward(
        self, frame: Frame, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        return forward(*args, **kwargs)

    def _check_is_part(self, site: Site, layer: Site) -> None:
        is_part = any(other.layer is layer for other in self.sites.of_module[id(site.module)])
        if not is_part and site.role == "layer" and is_stateful(site.module):
            self.false_leaves |= {id(layer.module)}

    def _enter(self, site: Site, args: Any, kwargs: Any, given: list[Any]) -> Frame:
        is_layer = site.role == "layer"
        fx_args = self.create_arg((args, kwargs)) if is_layer and self.replayable else ((), None)
        if site.index or self._root_entered:
            self.frame = Frame(len(self.frames), site, self.frame, site.path or self.frame.scope)
            self.frames.append(self.frame)
        else:
            self._root_entered = True  # its frame was there for its hooks
        frame = self.frame
        frame.in_shapes = nested.shapes(given)
        if is_layer:
            target = site.path or f"<module{site.index}>"
            reads: dict[Any, None] = {}
            node = self.emit("layer", target, "call_module", target, reads)
            (node.args, node.kwargs), node.in_shapes = fx_args, frame.in_shapes
            self.layer = OpenLayer(node, reads, given)
        if site.children and isinstance(site.module, torch.jit.ScriptModule):
            self.notes.add(frame.scope, notes.SCRIPTED)
        return frame

    def _shortcut(self, layer: OpenLayer, forward: Any, x: Tensor) -> Tensor | None:
        node = layer.node
        result = self.runner.shortcut(node.frame.site.module, forward, x, self.flow)
        if result is not None:
            value = self.value(x)
            self.read_inside(layer, x, value)
            self.flow.bind(result, node, value.all_depends() | WEIGHT)
            node.out_shapes = node.frame.out_shapes = (tuple(result.shape),)
        return result

    def _close_layer(self, layer: OpenLayer, result: Any, returned: list[Any]) -> Any:
        node = layer.node

        def own(tensor: Any) -> Any:
            """An argument that comes back gets a second identity; its other users are not fed."""
            value = self.value(tensor)
            if value.node is node:
                return tensor
            self.read_inside(layer, tensor, value)
            if value.memory.writes[-1:] != [node]:
                tensor = self.alias(tensor)
            self.flow.bind(tensor, node, value.all_depends(), value)
            return tensor

        if any(self.value(tensor).node is not node for tensor in returned):
            result = nested.replace(result, own)
        for slot, (keys, tensor) in enumerate(nested.leaves(result)):
            value = self.value(tensor)
            if value.node is node:
                value.node = self.pick(node, keys, tensor, slot) if keys else node
                value.depends, value.seen = value.all_depends(), len(value.memory.writes)
                value.hidden = False
        layer.reads.pop(node, None)
        node.out_shapes = node.frame.out_shapes
        return result
