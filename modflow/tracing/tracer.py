"""The tracer: it follows one run of the model, op by op and call by call.

A layer becomes one `call_module` node, but its ops are followed all the same: they tell which of
its arguments it really reads, and what it writes to.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from modflow.tracing import nested, notes, ops, private
from modflow.tracing.builder import Frame, GraphBuilder, is_floating
from modflow.tracing.flow import CHANCE, DATA, INPUT, MASK, Value
from modflow.tracing.layers import is_stateful
from modflow.tracing.runner import OpCall, Runner, Stop, TooManyOps, check_ids
from modflow.tracing.sites import Site, Sites
from modflow.tracing.state import Snapshot


@dataclass
class Failure:
    error: BaseException
    frame: Frame
    tensors: list[Any]  # those of the op that failed, or else of the module's call
    op: ops.Op | None = None


class Tracer(GraphBuilder):
    def __init__(self, sites: Sites, runner: Runner, snapshot: Snapshot, op_limit: int) -> None:
        super().__init__(sites)
        self.runner, self.snapshot, self.op_limit = runner, snapshot, op_limit
        self.notes = notes.Notes()
        self.op_count = 0
        self.layer: Frame | None = None  # the layer that is running
        self.running_op: ops.Op | None = None
        self.failure: Failure | None = None  # the latest exception, caught or not
        self.false_leaves: set[int] = set()  # modules without children that call other layers
        self._relay = private.KernelRelay()
        self._ops: dict[Any, ops.Op] = {}
        self._root_entered = False
        self._any_sized_by_values = False

    def follow(self, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Run the model. `names` are those of the positional arguments."""
        for name, given in (*zip(names, args, strict=True), *kwargs.items()):
            for tensor, node in self.add_input(name, given):
                self.flow.value(tensor)  # marks its memory as the caller's
                depends = MASK if ops.is_mask_name(node.meta["name"]) else DATA
                self.flow.bind(tensor, node, depends).memory.depends |= depends
        self.frame.in_shapes = nested.shapes(nested.tensors_in((args, kwargs)))
        self._mode = _OpWatcher(self)
        self._relay.start()
        try:
            with self._mode:
                result = self.root(*args, **kwargs)
        finally:
            self._relay.stop()
        if isinstance(self.failure and self.failure.error, Stop):
            raise self.failure.error  # type: ignore[union-attr]  # a bare `except` swallowed it
        self.add_output(result)

    def note(self, text: str) -> None:
        self.notes.add_here(self.frame.scope, text)

    def on_call(
        self, site: Site, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self.running_op is not None:
            self.note(notes.INSIDE_OP.format(self.running_op.name))
            return forward(*args, **kwargs)
        self._count()
        if self.layer is not None:
            own = self.layer.site
            inside = any(other.layer is own for other in self.sites.of_module[id(site.module)])
            if not inside and site.role == "layer" and is_stateful(site.module):
                self.false_leaves.add(id(own.module))
            return forward(*args, **kwargs)

        outer = self.frame
        with private.unwatched():
            is_simple = len(args) == 1 and not kwargs and type(args[0]) is Tensor
            given = [args[0]] if is_simple else nested.tensors_in((args, kwargs), objects=False)
            if site.role == "layer":
                fx_args, fx_kwargs = self.create_arg(args), kwargs and self.create_arg(kwargs)
            frame = self.enter(site) if self._root_entered or site.index else outer
            self._root_entered = self._root_entered or not site.index
            frame.in_shapes = nested.shapes(given)
            if site.role == "layer":
                self._open_layer(frame, fx_args, fx_kwargs)
        try:
            result = self.run_forward(frame, forward, args, kwargs)
            with private.unwatched():
                returned = nested.tensors_in(result, objects=False)
                frame.out_shapes = nested.shapes(returned)
                return (
                    result if frame.node is None else self._close_layer(frame, frame.node, result)
                )
        except BaseException as error:
            self._fail(error, given)
            if frame.node is not None:
                self.graph.erase_node(frame.node)
            raise
        finally:
            self.frame, self.layer = outer, None

    def run_forward(
        self, frame: Frame, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        return forward(*args, **kwargs)

    def on_op(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = self._ops.get(func)
        if op is None:
            op = self._ops[func] = ops.describe(func)
        if op.kind is ops.Kind.METADATA:
            if self._any_sized_by_values and op.name in ops.SIZE_READS:
                self._note_size_read(args[0])
            return self.describe(op, func, args, kwargs)
        if op.takes_functions and op.name == "cond":
            condition, if_true, if_false, operands = args
            with self._mode:
                return (if_true if condition else if_false)(*operands)
        return self.run_op(op, func, args, kwargs)

    def describe(self, op: ops.Op, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self.runner.describe(op, func, args, kwargs)

    def run_op(self, op: ops.Op, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tensors = nested.operands(args, [])
        if kwargs:
            nested.operands(kwargs.values(), tensors)
        relayed = self._relay.stop()
        self.running_op = op
        try:
            self._count()
            values = [self.value(tensor) for tensor in tensors]
            read, written = op.read(args, kwargs, tensors), op.written(args, kwargs)
            call = OpCall(op, func, args, kwargs, tensors, values, read, written)
            result = self._execute(call)
            return self._record(call, result)
        except BaseException as error:
            self._fail(error, tensors, op)
            raise
        finally:
            self.running_op = None
            if relayed:
                self._relay.start()

    def _execute(self, call: OpCall) -> Any:
        op = call.op
        if op.kind is ops.Kind.ESCAPE:
            if op.name in ops.SHARES_MEMORY:
                self._protect(call.tensors)
            return self.runner.reveal(call)
        if op.name in ops.LOOKUPS and not private.is_dispatcher_op(call.func):
            is_ids_first = call.func.__module__ == "torch.nn.functional"
            if is_ids_first and not call.values[0].memory.stale:
                check_ids(*call.args[:2])
        if op.takes_functions:
            self.note(notes.INSIDE_OP.format(op.name))
        if self.runner.skips(call):
            return self.runner.pretend(call)
        if call.written:
            self._protect(call.written)
        if op.protects:
            self._protect(op.quietly_written(call.args, call.kwargs))
        if op.name in ("backward", "set_grad"):
            for weight in (*self.sites.weights, *call.tensors):
                self.snapshot.keep_gradient(weight)
        result = call.run()
        if op.name == "register_hook":
            self.snapshot.on_restore(result.remove)
        return result

    def _protect(self, tensors: list[Any]) -> None:
        for tensor in tensors:
            if self.value(tensor).memory.foreign and isinstance(tensor, Tensor):
                self.snapshot.keep_tensor(tensor)

    def _record(self, call: OpCall, result: Any) -> Any:
        op = call.op
        depends = CHANCE if op.random else 0
        for value in call.values if call.read is call.tensors else map(self.value, call.read):
            depends |= value.depends
            if value.seen < len(value.memory.writes):
                depends |= value.memory.depends
        made = [result] if type(result) is Tensor else nested.operands((result,), [])
        if op.kind is ops.Kind.ESCAPE or not (made or call.written):
            if op.kind is ops.Kind.ESCAPE or (type(result) in (bool, int, float) and op.may_leak):
                self._note_escape(call, depends)
            return result
        if self.layer is not None:
            self._record_inside(self.layer, call, made, depends)
        else:
            result = self._record_outside(call, result, made, depends)
        if op.name in ops.SIZED_BY_VALUES or op.selects_by_mask(call.args, call.tensors):
            for tensor in nested.operands((result,), []) if depends else ():
                self.value(tensor).sized_by_values = self._any_sized_by_values = True
        return result

    def _record_outside(self, call: OpCall, result: Any, made: list[Any], depends: int) -> Any:
        op = call.op
        args = self.create_arg(call.args)
        if op.fx_suffix:
            args = (args[0], *op.fx_suffix, *args[1:])
        kwargs = call.kwargs and self.create_arg(call.kwargs)
        reads = [self.source(tensor) for tensor in call.read]
        shapes = nested.shapes(made or call.written)
        node = self.emit(op.fx_op, op.fx_target, op.name, "op", args, kwargs, reads, shapes)
        node.meta["in_shapes"] = nested.shapes(call.read)
        node.meta["floating"] = is_floating((made or call.written)[0])

        for tensor in call.written:
            before = self.source(tensor)
            self._write(call, tensor, node, depends)
            if not any(tensor is item for item in made):
                base = self.value(tensor)
                self.flow.bind(tensor, self.after(before, [node], tensor), depends, base)
        base = call.values[0] if call.values and (op.view or call.written) else None
        if not call.written and any(item is operand for item in made for operand in call.tensors):
            result = nested.replace(result, _alias)
        if isinstance(result, nested.TENSORS):
            self.flow.bind(result, node, depends, base)
        else:
            for slot, (keys, tensor) in enumerate(nested.leaves(result)):
                self.flow.bind(tensor, self.pick(node, keys, tensor, slot), depends, base)
        return result

    def _record_inside(self, layer: Frame, call: OpCall, made: list[Any], depends: int) -> None:
        node = layer.node
        assert node is not None
        for tensor in call.read:
            self.read_inside(layer, tensor)
        for tensor in call.written:
            # A layer's own counters and statistics carry nothing from one call to the next.
            if depends & INPUT or not self.value(tensor).memory.foreign:
                self._write(call, tensor, node, depends)
        base = call.values[0] if call.values and call.op.view else None
        for tensor in made:
            for operand in call.tensors:
                if operand is tensor:
                    break
            else:
                self.flow.bind(tensor, node, depends, base).hidden = True

    def read_inside(self, layer: Frame, tensor: Any) -> None:
        value = self.value(tensor)
        some_left = True
        if value.seen < len(value.memory.writes):
            writers, some_left = value.writers()
            layer.reads.update(dict.fromkeys(writers))
        if not some_left:
            return
        if value.node is not None:
            layer.reads[value.node] = None
        elif value.depends and self._is_borrowed(layer, tensor):
            with self.graph.inserting_before(layer.node):
                layer.reads[self.attribute(tensor)] = None

    def _is_borrowed(self, layer: Frame, weight: Any) -> bool:
        holders = self.sites.holders.get(id(weight))
        if holders is None:
            return (id(weight), None) in self._attribute_nodes
        return not any(site.layer is layer.site for site, _ in holders)

    def _write(self, call: OpCall, tensor: Any, node: fx.Node, depends: int) -> None:
        if not call.op.relabels:
            overwrites = not any(tensor is item for item in call.read)
            self.flow.write(tensor, node, depends, overwrites=overwrites)

    def _open_layer(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        site = frame.site
        target = site.path or f"<module{site.index}>"
        frame.node = self.emit("call_module", target, target, "layer", args, kwargs, frame.reads)
        scope = frame.parent.scope if frame.parent else frame.scope
        frame.node.meta.update(scope=scope, in_shapes=frame.in_shapes)
        self.layer = frame
        if site.children and isinstance(site.module, torch.jit.ScriptModule):
            self.notes.add(frame.scope, notes.SCRIPTED)

    def _close_layer(self, frame: Frame, node: fx.Node, result: Any) -> Any:
        def own(tensor: Any) -> Any:
            """An argument that comes back gets a second identity; its other users are not fed."""
            value = self.value(tensor)
            if value.node is node:
                return tensor
            self.read_inside(frame, tensor)
            if value.memory.writes[-1:] != [node]:
                tensor = self.alias(tensor)
            self.flow.bind(tensor, node, value.depends | value.memory.depends, value)
            return tensor

        if not all(
            self.value(item).node is node for item in nested.tensors_in(result, objects=False)
        ):
            result = nested.replace(result, own)
        for slot, (keys, tensor) in enumerate(nested.leaves(result)):
            value = self.value(tensor)
            if value.node is node:
                value.node = self.pick(node, keys, tensor, slot) if keys else node
                value.hidden, value.seen = False, len(value.memory.writes)
                value.depends |= value.memory.depends if value.seen else 0
        frame.reads.pop(node, None)
        node.meta["out_shapes"] = frame.out_shapes
        return result

    def alias(self, tensor: Any) -> Any:
        return _alias(tensor)

    def _note_escape(self, call: OpCall, depends: int) -> None:
        if self.layer is not None:
            for tensor in call.read:
                self.read_inside(self.layer, tensor)
            depends &= INPUT | CHANCE
        if not depends or notes.is_only_a_check():
            return
        if call.op.name not in ops.BRANCHES:
            self.note(notes.LEFT_TORCH.format(call.op.name))
        # Most transformers have a helper ask whether the mask can be dropped. That is worth a
        # note only if it then is, and so reaches nothing.
        elif depends != MASK or notes.is_in_a_module():
            self.note(notes.BRANCH)

    def _note_size_read(self, tensor: Any) -> None:
        value: Value | None = self.flow.known(tensor)
        if value and value.sized_by_values and self.layer is None and not notes.is_only_a_check():
            self.note(notes.SIZED)

    def _count(self) -> None:
        self.op_count += 1
        if self.op_count > self.op_limit:
            raise TooManyOps

    def _fail(self, error: BaseException, tensors: list[Any], op: ops.Op | None = None) -> None:
        earlier = self.failure and self.failure.error
        if earlier is not error and not isinstance(earlier, Stop):
            self.failure = Failure(error, self.frame, tensors, op)


class _OpWatcher(torch.overrides.TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        self._on_op = tracer.on_op

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._on_op(func, args, kwargs or {})


def _alias(tensor: Any) -> Any:
    """Another object for the same values and the same memory."""
    if not isinstance(tensor, Tensor):
        return tensor
    if tensor.requires_grad and torch.is_grad_enabled():
        alias = tensor.view_as(tensor) if tensor.layout is torch.strided else tensor.clone()
    else:
        alias = tensor.detach()
    if type(tensor) is not torch.nn.Parameter:
        if type(alias) is not type(tensor):
            alias = alias.as_subclass(type(tensor))
        vars(alias).update(vars(tensor))
    return alias
