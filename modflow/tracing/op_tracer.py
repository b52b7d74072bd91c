"""Following ops: what each reads, writes and returns.

Inside a layer an op makes no node. It still tells which of the layer's arguments are really read,
and what the layer writes to.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from modflow.tracing import nested, notes, ops, private
from modflow.tracing.builder import GraphBuilder, is_floating
from modflow.tracing.flow import CHANCE, INPUT, MASK, Value
from modflow.tracing.nodes import Frame, Node
from modflow.tracing.runner import OpCall, Runner, Stop, TooManyOps, check_ids
from modflow.tracing.sites import Sites
from modflow.tracing.state import Snapshot


@dataclass
class Failure:
    error: BaseException
    frame: Frame
    tensors: list[Any]  # those of the op that failed, or else of the module's call
    op: ops.Op | None = None


@dataclass(slots=True)
class OpenLayer:
    node: Node
    reads: dict[Node, None]
    arguments: list[Any]


class OpTracer(GraphBuilder):
    def __init__(
        self, sites: Sites, runner: Runner, snapshot: Snapshot, op_limit: int, *, replayable: bool
    ) -> None:
        super().__init__(sites, replayable=replayable)
        self.runner, self.snapshot, self.op_limit = runner, snapshot, op_limit
        self.notes = notes.Notes()
        self.op_count = 0
        self.layer: OpenLayer | None = None
        self.running_op: ops.Op | None = None
        self.failure: Failure | None = None  # the latest exception, caught or not
        self.relay = private.KernelRelay()  # type: ignore[no-untyped-call]
        self._ops: dict[Any, ops.Op] = {}
        self._any_sized_by_values = False

    def watching(self) -> torch.overrides.TorchFunctionMode:
        return _OpWatcher(self.on_op)

    def note(self, text: str) -> None:
        self.notes.add_here(self.frame.scope, text)

    def fail(self, error: BaseException, tensors: list[Any], op: ops.Op | None = None) -> None:
        earlier = self.failure and self.failure.error
        if earlier is not error and not isinstance(earlier, Stop):
            self.failure = Failure(error, self.frame, tensors, op)

    def count(self) -> None:
        self.op_count += 1
        if self.op_count > self.op_limit:
            raise TooManyOps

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
            with self.watching():
                return (if_true if condition else if_false)(*operands)
        return self.run_op(op, func, args, kwargs)

    def describe(self, op: ops.Op, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self.runner.describe(op, func, args, kwargs)

    def run_op(self, op: ops.Op, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tensors = nested.operands(args, [])
        if kwargs:
            nested.operands(kwargs.values(), tensors)
        relayed = self.relay.stop()
        self.running_op = op
        try:
            self.count()
            values = list(map(self.value, tensors))
            read, written = op.read(args, kwargs, tensors), op.written(args, kwargs)
            call = OpCall(op, func, args, kwargs, tensors, values, read, written)
            return self._record(call, self._execute(call))
        except BaseException as error:
            self.fail(error, tensors, op)
            raise
        finally:
            self.running_op = None
            if relayed:
                self.relay.start()

    def read_inside(self, layer: OpenLayer, tensor: Any, value: Value) -> None:
        some_left = True
        if value.seen < len(value.memory.writes):
            writers, some_left = value.writers()
            layer.reads.update(dict.fromkeys(writers))
        if some_left and value.node is not None:
            layer.reads[value.node] = None
        elif some_left and value.depends and self._is_borrowed(layer, tensor):
            layer.reads[self.attribute(tensor)] = None

    def alias(self, tensor: Any) -> Any:
        """Another object for the same values and the same memory."""
        if tensor.requires_grad and torch.is_grad_enabled():
            alias = tensor.view_as(tensor) if tensor.layout is torch.strided else tensor.clone()
        else:
            alias = tensor.detach()
        if type(tensor) is not torch.nn.Parameter:
            if type(alias) is not type(tensor):
                alias = alias.as_subclass(type(tensor))
            if tensor.__dict__:
                vars(alias).update(vars(tensor))
        return alias

    def _execute(self, call: OpCall) -> Any:
        op = call.op
        if op.kind is ops.Kind.ESCAPE:
            if op.name in ops.SHARES_MEMORY:
                self._protect(call.tensors)
            return self.runner.reveal(call)
        if op.protects and call.func in ops.ID_LOOKUPS and not call.values[0].memory.stale:
            check_ids(*call.args[:2])
        if op.takes_functions:
            self.note(notes.INSIDE_OP.format(op.name))
        if self.runner.skips(call):
            return self.runner.pretend(call)
        if call.written:
            self._protect(call.written)
        if op.protects:
            self._protect(op.quietly_written(call.args, call.kwargs))
        if op.name in ops.SET_GRADIENTS:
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
        values = call.values if call.read is call.tensors else list(map(self.value, call.read))
        depends = CHANCE if op.random else 0
        for value in values:
            depends |= value.all_depends()
        made = [result] if type(result) is Tensor else nested.operands((result,), [])
        is_escape = op.kind is ops.Kind.ESCAPE
        if not (made or call.written or is_escape):
            is_escape = type(result) in (bool, int, float) and op.may_leak
            if not is_escape:
                return result

        if self.layer is not None:
            for tensor, value in zip(call.read, values, strict=True):
                self.read_inside(self.layer, tensor, value)
        if is_escape:
            self._note_escape(op, depends & (INPUT | CHANCE) if self.layer else depends)
            return result
        if self.layer is not None:
            self._record_inside(self.layer.node, call, made, depends)
        else:
            result = self._record_outside(call, values, result, made, depends)
        if depends and op.may_select and op.is_sized_by_values(call.args, call.tensors):
            for tensor in nested.operands((result,), []):
                self.value(tensor).sized_by_values = self._any_sized_by_values = True
        return result

    def _record_outside(
        self, call: OpCall, values: list[Value], result: Any, made: list[Any], depends: int
    ) -> Any:
        op, results = call.op, made or call.written
        args, kwargs = self.create_arg((call.args, call.kwargs)) if self.replayable else ((), None)
        reads = list(map(self.source, call.read, values))
        args = (*args[:1], *op.fx_suffix, *args[1:])
        node = self.emit("op", op.name, op.fx_op, op.fx_target, reads, nested.shapes(results), args)
        node.kwargs, node.in_shapes = kwargs, nested.shapes(call.read)
        node.floating = is_floating(results[0])

        for tensor in call.written:
            before = self.source(tensor)
            self._write(call, tensor, node, depends)
            if not _is_among(tensor, made):
                base = self.value(tensor)
                self.flow.bind(tensor, self.after(before, [node], tensor), depends, base)
        # An op may return its argument, which has other users that do not come through the op.
        if made and not call.written and _is_among(made[0], call.tensors):
            result = nested.replace(result, self.alias)
        viewed = call.values[0] if call.values and (op.view or call.written) else None
        if isinstance(result, nested.TENSORS):
            self.flow.bind(result, node, depends, viewed)
        else:
            for slot, (keys, tensor) in enumerate(nested.leaves(result)):
                if call.written or not _is_among(tensor, call.tensors):
                    picked = self.pick(node, keys, tensor, slot)
                    if op.name in ops.ONE_FOR_ONE:
                        picked.reads, picked.slot = [reads[slot]], 0
                    self.flow.bind(tensor, picked, depends, viewed)
        return result

    def _record_inside(self, node: Node, call: OpCall, made: list[Any], depends: int) -> None:
        for tensor in call.written:
            # A layer's own counters and statistics carry nothing from one call to the next.
            if depends & INPUT or not self.value(tensor).memory.foreign:
                self._write(call, tensor, node, depends)
        viewed = call.values[0] if call.values and call.op.view else None
        for tensor in made:
            if not _is_among(tensor, call.tensors):
                self.flow.bind(tensor, node, depends, viewed).hidden = True

    def _write(self, call: OpCall, tensor: Any, node: Node, depends: int) -> None:
        if not call.op.relabels:
            overwrites = not _is_among(tensor, call.read)
            self.flow.write(tensor, self.value(tensor), node, depends, overwrites=overwrites)

    def _is_borrowed(self, layer: OpenLayer, weight: Any) -> bool:
        holders = self.sites.holders.get(id(weight))
        if holders is None:  # unregistered, or one of its own that FSDP has swapped in
            return _is_among(weight, layer.arguments)
        return not any(site.layer is layer.node.frame.site for site, _ in holders)

    def _note_escape(self, op: ops.Op, depends: int) -> None:
        if not depends or notes.is_only_a_check():
            return
        if op.name not in ops.BRANCHES:
            self.note(notes.LEFT_TORCH.format(op.name))
        # Most transformers have a helper ask whether the mask can be dropped. That is worth a
        # note only if it then is, and so reaches nothing.
        elif depends != MASK or notes.is_in_a_module():
            self.note(notes.BRANCH)

    def _note_size_read(self, tensor: Any) -> None:
        value = self.flow.known(tensor)
        if value and value.sized_by_values and self.layer is None and not notes.is_only_a_check():
            self.note(notes.SIZED)


class _OpWatcher(torch.overrides.TorchFunctionMode):
    def __init__(self, on_op: Callable[..., Any]) -> None:
        self._on_op = on_op

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._on_op(func, args, kwargs or {})


def _is_among(tensor: Any, tensors: list[Any]) -> bool:
    return id(tensor) in map(id, tensors)  # `in` would compare values
