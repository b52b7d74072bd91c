"""Following ops: having each carried out, and recording what it reads, writes and returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any

from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from modflow.tracing import nested, ops, torch_compat
from modflow.tracing.facts import Facts, TensorSpec, Unrecorded, facts_of
from modflow.tracing.modules.calls import CallStack
from modflow.tracing.recording import call_site, notes
from modflow.tracing.recording.builder import GraphBuilder
from modflow.tracing.recording.dataflow import CHANCE, INPUT, SIZED_BY_VALUES, Dataflow
from modflow.tracing.recording.executor import Executor
from modflow.tracing.recording.grad_mode import GradMode
from modflow.tracing.recording.limits import Budget
from modflow.tracing.recording.notes import Notes
from modflow.tracing.runners.real import OpCall

_SIZE = ops.Kind.SIZE  # looking up a member is slow, and this path is hot


class OpRecorder(TorchFunctionMode):
    """Sees every op while it is the active mode, and adds a node for each that yields a tensor.

    It owns the signatures and the grad mode. Ops inside a layer are recorded like any other.
    """

    def __init__(
        self,
        builder: GraphBuilder,
        dataflow: Dataflow,
        calls: CallStack,
        executor: Executor,
        budget: Budget,
        notes: Notes,
    ) -> None:
        self.grad_mode = GradMode()
        self.used_autograd = False
        self.unrecorded = Unrecorded()
        self._autocast = torch_compat.autocast_state()
        self.running: ops.Op | None = None
        self.relay = torch_compat.KernelRelay()  # type: ignore[no-untyped-call]
        self._builder, self._dataflow, self._calls = builder, dataflow, calls
        self._executor, self._budget, self._notes = executor, budget, notes
        self._ops: dict[Any, ops.Op] = {}
        self.signatures = ops.SignatureCache()
        self._any_sized_by_values = False
        self._backward_passes: list[tuple[fx.Node, int]] = []  # with what each depends on

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = self._ops.get(func)
        if op is None:
            op = self._ops[func] = ops.lookup(func)
        if op.autograd.is_needed:
            self.used_autograd = True
        if op.is_metadata:
            self._budget.count_read()
            if op.kind is _SIZE:
                self.unrecorded.reads_sizes |= self._builder.body is None
                if self._any_sized_by_values:
                    self._note_size_read(args)
            return self._executor.runner.read_metadata(op, func, args, kwargs)
        if op.expand:
            with self:
                result = op.expand(func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if op.autograd.sets_grad_mode:
            self.grad_mode.switch(*args, **kwargs)
        if self._builder.body is None:
            self.unrecorded.steers_gradients |= op.autograd.sets_grad_mode or op.autograd.is_needed
            self.note_autocast()
        return self.record(op, func, args, kwargs)

    def note_autocast(self) -> None:
        if torch_compat.autocast_state() != self._autocast:
            self.unrecorded.switches_autocast = True

    def record(self, op: ops.Op, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Carry out one op and add its node."""
        self._budget.count()
        self.running = op
        try:
            signature, tensors = self.signatures.of(op, args, kwargs)
            values = list(map(self._dataflow.value, tensors))
            specs = tuple([value.spec for value in values])
            call = OpCall(op, signature, func, args, kwargs, tensors, values, specs)
            if op.values.counts_rows and op.values.counts_rows(signature.arguments):
                self._note_size_read(tensors)
            if op.spelling.takes_functions:
                self._notes.add_here(notes.INSIDE_OP.format(op.name))
            if not op.is_value_read and self._executor.runner.skips(call):
                with torch_compat.no_dispatch_modes():
                    return self._add(call, self._executor.simulate(call), signature.written, False)
            was_relaying = self.relay.stop()  # the op's own kernels are no further ops
            try:
                return self._add(call, *self._executor.compute(call), True)
            finally:
                if was_relaying:
                    self.relay.start()
        finally:
            self.running = None

    def record_custom_function(
        self, function: type, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Run an `autograd.Function`'s forward. Its results have a gradient of their own."""
        self.unrecorded.steers_gradients |= self._builder.body is None
        self.grad_mode.custom_functions += 1
        try:
            result = forward(*args, **kwargs)
        finally:
            self.grad_mode.custom_functions -= 1
        if self.running is None:
            with torch_compat.no_function_modes():
                given = [item for item in args if isinstance(item, Tensor)]
                inputs = [self._builder.source(item, self._dataflow.value(item)) for item in given]
                for tensor in nested.tensors_in(result, objects=False):
                    value = self._dataflow.value(tensor)
                    made = self._builder.source(tensor, value)
                    node = self._builder.after_custom_function(made, inputs, value.spec, function)
                    facts_of(node).grad_enabled = self.grad_mode.enabled
                    if not any(tensor is item for item in given):  # torch returns a view of those
                        self._builder.rebind(value, node, value.depends)
        return result

    def _add(self, call: OpCall, result: Any, written: Sequence[int], is_computed: bool) -> Any:
        op, signature, builder = call.op, call.signature, self._builder
        is_single = type(result) is Tensor
        made = [result] if is_single else nested.tensors_in(result, objects=False)
        is_escape = op.is_value_read
        if not (made or written or is_escape or op.autograd.sets_gradients):
            is_escape = (
                type(result) in (bool, int, float) and op.may_return_a_value and bool(call.tensors)
            )
            if not is_escape:
                return result

        operands = list(map(builder.source, call.tensors, call.values))
        reads, depends = self._inputs(call, operands)
        role = "escape" if is_escape else "alias" if call.gives_size else "op"
        results = list(map(self._dataflow.spec, made or [call.tensors[at] for at in written]))
        module_call, grad_enabled = self._calls.current, self.grad_mode.enabled
        facts = Facts(
            role, module_call, reads, results, signature, operands, call.specs, grad_enabled
        )
        if depends & SIZED_BY_VALUES and all(spec.type.shape == () for spec in results):
            depends &= ~SIZED_BY_VALUES
        facts.sized_by_values = bool(depends & SIZED_BY_VALUES)
        node = builder.add(
            facts, op.spelling.fx_op, op.spelling.fx_target, op.name, *self._spelled(call, operands)
        )

        if is_escape:
            facts.name, facts.is_check = call_site.users_line(), call_site.is_only_a_check()
            facts.held = result if op.gives_plain_values else None
            if not facts.is_check:
                self._notes.values_were_read(op, depends, in_layer=builder.body is not None)
            return result
        if op.autograd.sets_gradients and not written:
            self._backward_passes.append((node, depends))
        if results:
            self._budget.count_result((signature, module_call.site), results[0].nbytes, is_computed)
        if written:
            self._add_writes(call, written, made, node, depends)
        return self._bind_results(call, result, results, node, depends) if made else result

    def _inputs(self, call: OpCall, operands: list[fx.Node]) -> tuple[list[fx.Node], int]:
        """The nodes that an op reads, and what its result depends on."""
        op, signature, values = call.op, call.signature, call.values
        if call.gives_size:
            return [], 0
        reads, depends = operands, CHANCE if signature.draws else 0
        if signature.reads_all:
            for value in values:
                depends |= value.depends
        else:
            reads = [operands[at] for at in signature.read]
            for at, value in enumerate(values):
                depends |= value.depends & (~0 if at in signature.read else SIZED_BY_VALUES)
        if (
            op.memory.in_place and values and not op.memory.keeps_values
        ):  # the target keeps its shape
            depends = depends & ~SIZED_BY_VALUES | values[0].depends & SIZED_BY_VALUES
        elif depends and call.is_sized_by_values():
            depends |= SIZED_BY_VALUES
            self._any_sized_by_values = True
        if op.autograd.reads_gradient:
            passes = [item for item in self._backward_passes if _reaches(operands[0], item[0])]
            reads = [*reads, *(node for node, _ in passes)]
            depends = reduce(or_, (bits for _, bits in passes), depends)
        if op.memory.keeps_values and op.memory.overwrites and not reads:
            return self._sources_of_memory(call.tensors[0])
        return reads, depends

    def _sources_of_memory(self, tensor: Any) -> tuple[list[fx.Node], int]:
        """For a tensor that was handed a bare storage, as `copy.copy` does it."""
        value = self._dataflow.value(tensor)
        self._dataflow.refresh_memory(tensor, value)
        memory = value.memory
        sources = [node for node in (memory.creator, *memory.writes) if node is not None]
        why = "a tensor is made from a bare storage"
        return [self._builder.hidden(sources, (self._dataflow.spec(tensor),), why)], memory.depends

    def _spelled(
        self, call: OpCall, operands: list[fx.Node]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's arguments as fx spells them."""
        places, kwargs = call.signature.places, call.kwargs
        if places is None:
            args, kwargs = call.signature.spelled(operands, self._builder.constant)
        else:
            args = list(call.args)
            for place, node in zip(places, operands, strict=True):
                args[place] = node
        if call.op.spelling.attribute:
            return (args[0], call.op.spelling.attribute, *args[1:]), kwargs
        return tuple(args), kwargs

    def _add_writes(
        self, call: OpCall, written: Sequence[int], made: list[Any], node: fx.Node, depends: int
    ) -> None:
        builder = self._builder
        for at in written:
            tensor, value = call.tensors[at], call.values[at]
            value.spec = self._dataflow.spec(tensor)
            value.memory.was_changed |= not call.op.memory.keeps_values
            # A layer's own counters and statistics carry nothing from one call to the next.
            is_private = builder.body is not None and value.memory.is_older and not depends & INPUT
            if not call.op.memory.keeps_values and not is_private:
                overwrites = at not in call.signature.read
                self._dataflow.write(tensor, value, node, depends, overwrites=overwrites)
            elif call.op.memory.keeps_values and call.op.memory.overwrites:
                self._dataflow.refresh_memory(tensor, value)
            if not any(tensor is item for item in made):
                before = facts_of(node).operands[at]
                builder.rebind(value, builder.after_writes(before, (node,), value.spec), depends)

    def _bind_results(
        self, call: OpCall, result: Any, specs: list[TensorSpec], node: fx.Node, depends: int
    ) -> Any:
        if isinstance(result, nested.TENSORS):
            return self._bind(call, result, specs[0], node, depends)
        bound = []
        for slot, (keys, tensor) in enumerate(nested.leaves(result, objects=False)):
            picked = self._builder.pick(node, keys, specs[slot], slot)
            if call.op.reads is ops.Reads.ONE_EACH:
                facts = facts_of(picked)
                facts.reads, facts.slot = (facts_of(node).operands[slot],), 0
            bound.append(self._bind(call, tensor, specs[slot], picked, depends))
        replacements = iter(bound)
        return nested.replace(result, lambda _: next(replacements), keep_unchanged=True)

    def _bind(
        self, call: OpCall, tensor: Any, spec: TensorSpec, node: fx.Node, depends: int
    ) -> Any:
        """Make `node` the producer of one result. Returns the tensor that the caller is to get."""
        for at, operand in enumerate(call.tensors):
            if operand is tensor:
                if at in call.signature.written:
                    self._builder.rebind(call.values[at], node, depends)
                    return tensor
                if self._builder.body is not None:
                    return tensor
                # Its other users do not come through this op, so it needs a second identity.
                tensor = self._executor.runner.alias(tensor)
                break
        base = call.values[0] if call.op.memory.is_view and call.values else None
        self._dataflow.bind(tensor, spec, node, depends, base)
        return tensor

    def _note_size_read(self, args: Sequence[Any]) -> None:
        value = self._dataflow.known(args[0]) if args else None
        if value and value.node and value.depends & SIZED_BY_VALUES:
            position = len(self._builder.all_nodes)
            self.unrecorded.sizes_from_values.append((value.node, self._calls.current, position))
            if self._builder.body is None:
                self._notes.size_was_read()


def _reaches(source: fx.Node, target: fx.Node) -> bool:
    held = facts_of(source).held  # a weight has a node in each body that reads it
    seen, pending = {target}, [target]
    while pending:
        facts = facts_of(node := pending.pop())
        if node is source or (held is not None and facts.held is held):
            return True
        earlier = {*facts.reads, *filter(None, [facts.made_by])} - seen
        seen |= earlier
        pending += earlier
    return False
