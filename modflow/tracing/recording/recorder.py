"""Recording ops: each is carried out, and gets a node that says what it read and wrote.

The recorder is a `TorchFunctionMode`, so torch hands it every call of a torch function, a tensor
method or an operator. For `y += x.view_as(z)` it adds two nodes. The first reads `x`, and not `z`,
which only lends its shape. The second reads `y` and the view, and is noted as a write to `y`'s
memory, so that every later reader of that memory reads it too.

A `value` in this file is what `dataflow.py` knows about one tensor, and not the tensor's numbers.
Its `depends` is a bit mask of what the tensor was computed from: an input, a weight, randomness.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any

from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from modflow.tracing import nested, ops, torch_compat
from modflow.tracing.dependencies import upstream
from modflow.tracing.facts import (
    AliasFacts,
    AttributeFacts,
    Facts,
    OpFacts,
    SizeRead,
    TensorSpec,
    Unrecorded,
    ValueReadFacts,
    facts_of,
)
from modflow.tracing.modules.calls import CallStack
from modflow.tracing.recording import call_site, notes
from modflow.tracing.recording.builder import GraphBuilder
from modflow.tracing.recording.dataflow import (
    INPUT,
    RANDOM,
    SIZED_BY_VALUES,
    Dataflow,
    spec_of_value,
)
from modflow.tracing.recording.executor import Executor
from modflow.tracing.recording.grad_mode import GradMode
from modflow.tracing.recording.limits import Budget
from modflow.tracing.recording.notes import Notes
from modflow.tracing.recording.source_lines import SourceLines
from modflow.tracing.runners.real import OpCall

# It takes an op, the function that was called, and its args and kwargs, and returns the result.
OpHandler = Callable[[ops.Op, Callable[..., Any], Any, Any], Any]

# Looking up an enum's member is slow, and this path is hot.
_SIZE, _LAYOUT = ops.Kind.SIZE, ops.Kind.LAYOUT


class OpRecorder(TorchFunctionMode):
    """Sees every op while it is the active mode, and adds a node for each that yields a tensor.

    Ops inside a layer are recorded like any other. The builder puts them into the layer's body.
    """

    def __init__(
        self,
        builder: GraphBuilder,
        dataflow: Dataflow,
        calls: CallStack,
        executor: Executor,
        budget: Budget,
        notes: Notes,
        lines: SourceLines,
    ) -> None:
        # If an observer watches: the function that calls `_handle` on the observer's behalf.
        self.observe: Callable[..., Any] | None = None
        self.grad_mode = GradMode()
        self.used_autograd = False
        self.watches_autocast = False  # Only a graph module needs to know.
        self.unrecorded = Unrecorded()
        self.running: ops.Op | None = None  # the op that is being carried out
        self.relay = torch_compat.KernelRelay()  # type: ignore[no-untyped-call]
        self._builder, self._dataflow, self._calls = builder, dataflow, calls
        self._executor, self._budget, self._notes, self._lines = executor, budget, notes, lines
        self._autocast = torch_compat.autocast_state()
        self._ops: dict[Any, ops.Op] = {}
        self._any_sized_by_values = False
        self._backward_passes: list[tuple[fx.Node, int]] = []  # each with what it depends on

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = self._ops.get(func)
        if op is None:
            op = self._ops[func] = ops.lookup(func)
        if self.observe:
            return self.observe(self._handle, op, func, args, kwargs or {})
        return self._handle(op, func, args, kwargs or {})

    def note_autocast(self) -> None:
        """Note it if the model has switched autocast on or off since the run began."""
        if torch_compat.autocast_state() != self._autocast:
            self.unrecorded.switches_autocast = True

    def record(self, op: ops.Op, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Carry out one op, add its node, and return the result that the model is to get."""
        self._budget.count()
        self.running = op
        try:
            self._builder.line = self._lines.find(self._calls.current.source)
            signature, tensors = ops.signature_of(op, args, kwargs)
            values = list(map(self._dataflow.value, tensors))
            specs = tuple(map(spec_of_value, values))
            call = OpCall(op, signature, func, args, kwargs, tensors, values, specs)
            if op.values.counts_rows and op.values.counts_rows(signature.arguments):
                self._note_size_read(tensors)
            if op.spelling.takes_functions:
                self._notes.add_here(notes.INSIDE_OP.format(op.name))
            if not op.is_value_read and self._executor.runner.skips(call):
                with torch_compat.no_dispatch_modes():
                    return self._add(
                        call, self._executor.simulate(call), signature.written, is_computed=False
                    )
            was_relaying = self.relay.stop()  # The op's own kernels are not further ops.
            try:
                return self._add(call, *self._executor.compute(call), is_computed=True)
            finally:
                if was_relaying:
                    self.relay.start()
        finally:
            self.running = None

    def record_custom_function(
        self, function: type, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Run the `forward` of an `autograd.Function`, and mark its results with a node each.

        Its ops are recorded as usual. The mark says that its gradient is not that of those ops.
        """
        builder = self._builder
        self.unrecorded.controls_gradients |= builder.body is None
        self.grad_mode.custom_functions += 1
        try:
            result = forward(*args, **kwargs)
        finally:
            self.grad_mode.custom_functions -= 1
        if self.running is None:
            with torch_compat.no_function_modes():
                builder.line = self._lines.find(self._calls.current.source)
                given = [item for item in args if isinstance(item, Tensor)]
                inputs = list(map(builder.node_of, given))
                for tensor in nested.tensors_in(result, objects=False):
                    value = self._dataflow.value(tensor)
                    made, enabled = builder.node_of(tensor, value), self.grad_mode.enabled
                    node = builder.after_custom_function(
                        made, inputs, value.spec, function, enabled
                    )
                    # For an input that `forward` returns unchanged, torch makes a view later.
                    if not any(tensor is item for item in given):
                        value.rebind(node, value.depends)
        return result

    def _handle(self, op: ops.Op, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Answer a question about a tensor's metadata, or else have the op recorded."""
        if op.autograd.needs_autograd:
            self.used_autograd = True
        if op.is_metadata:
            self._budget.count_read()
            if op.kind is _SIZE:
                if self._builder.body is None:
                    self.unrecorded.reads_sizes = True
                if self._any_sized_by_values:
                    self._note_size_read(args)
            elif op.kind is _LAYOUT and self._builder.body is None:
                self.unrecorded.reads_layouts = True
            return self._executor.runner.read_metadata(op, func, args, kwargs)
        if op.expand:
            with self:
                result = op.expand(func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if op.autograd.sets_grad_mode:
            self.grad_mode.switch(*args, **kwargs)
        if self._builder.body is None:
            if op.autograd.sets_grad_mode or op.autograd.needs_autograd:
                self.unrecorded.controls_gradients = True
            if self.watches_autocast:
                self.note_autocast()
        return self.record(op, func, args, kwargs)

    def _add(self, call: OpCall, result: Any, written: Sequence[int], *, is_computed: bool) -> Any:
        """Add the node for an op that has run, and return the result that the model is to get.

        Args:
            written: The positions of the operands that the op wrote to.
            is_computed: Whether its result has values, and so takes memory.
        """
        op, signature, builder = call.op, call.signature, self._builder
        made = [result] if type(result) is Tensor else nested.tensors_in(result, objects=False)
        is_value_read = op.is_value_read
        if not (made or written or is_value_read or op.autograd.sets_gradients):
            is_number = type(result) in (bool, int, float)
            is_value_read = is_number and op.may_return_a_value and bool(call.tensors)
            if not is_value_read:
                return result

        operands = list(map(builder.node_of, call.tensors, call.values))
        reads, depends = self._reads_of(call, operands)
        results = list(map(self._dataflow.spec, made or [call.tensors[at] for at in written]))
        if depends & SIZED_BY_VALUES and all(spec.type.shape == () for spec in results):
            depends &= ~SIZED_BY_VALUES  # A scalar has the same shape whatever was reduced.
        module_call = self._calls.current
        enabled, is_sized = self.grad_mode.enabled, bool(depends & SIZED_BY_VALUES)
        common = module_call, reads, results, builder.line
        fields = (*common, signature, operands, call.specs, enabled, is_sized)
        facts: Facts
        if is_value_read:
            line, is_check = call_site.users_line(), call_site.is_only_a_check()
            answer = result if op.gives_plain_values else None
            facts = ValueReadFacts(*fields, line, is_check, answer)
            if not is_check:
                self._notes.values_were_read(op, depends, in_layer=builder.body is not None)
        elif call.gives_size:  # In a symbolic run, a size is a proxy and needs a node.
            facts = AliasFacts(*common, operands[0])
        else:
            facts = OpFacts(*fields)
        args, kwargs = self._fx_arguments(call, operands)
        node = builder.add(facts, op.spelling.fx_op, op.spelling.fx_target, op.name, args, kwargs)
        if is_value_read:
            return result

        if op.autograd.sets_gradients and not written:
            self._backward_passes.append((node, depends))
        if results:
            self._budget.count_result((signature, module_call.site), results[0].nbytes, is_computed)
        if written:
            self._add_writes(call, written, made, operands, node, depends)
        if not made:
            return result
        if result is made[0]:
            return self._bind(call, result, results[0], node, depends)
        return self._bind_each(call, result, results, operands, node, depends)

    def _reads_of(self, call: OpCall, operands: list[fx.Node]) -> tuple[list[fx.Node], int]:
        """Return the nodes whose values an op reads, and the bits of what its result depends on."""
        op, signature, values = call.op, call.signature, call.values
        if call.gives_size:
            return [], 0
        reads, depends = operands, RANDOM if signature.draws else 0
        if signature.reads_all:
            for value in values:
                depends |= value.depends
        else:
            reads = [operands[at] for at in signature.read]
            for at, value in enumerate(values):
                depends |= value.depends & (~0 if at in signature.read else SIZED_BY_VALUES)
        memory = op.memory
        if (
            memory.in_place and values and not memory.changes_only_metadata
        ):  # The target keeps its shape.
            depends = depends & ~SIZED_BY_VALUES | values[0].depends & SIZED_BY_VALUES
        elif depends and call.is_sized_by_values():
            depends |= SIZED_BY_VALUES
            self._any_sized_by_values = True
        if op.autograd.reads_gradient:  # `x.grad` was written by the backward passes that reach x.
            passes = [item for item in self._backward_passes if _reaches(operands[0], item[0])]
            reads = [*reads, *(node for node, _ in passes)]
            depends = reduce(or_, (bits for _, bits in passes), depends)
        if memory.changes_only_metadata and memory.overwrites and not reads:
            return self._reads_of_storage(call.tensors[0])
        return reads, depends

    def _reads_of_storage(self, tensor: Any) -> tuple[list[fx.Node], int]:
        """Like `_reads_of`, for a tensor that was handed a bare storage, as `copy.copy` does it."""
        value = self._dataflow.value(tensor)
        self._dataflow.refresh_memory(tensor, value)
        memory = value.memory
        sources = [node for node in (memory.creator, *memory.writes) if node is not None]
        reason = "a tensor is made from a bare storage"
        node = self._builder.opaque(sources, (self._dataflow.spec(tensor),), reason)
        return [node], memory.depends

    def _fx_arguments(
        self, call: OpCall, operands: list[fx.Node]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the `args` and `kwargs` for an op's node."""
        places, kwargs = call.signature.places, call.kwargs
        if places is None:
            args, kwargs = call.signature.spelled(operands, self._builder.constant)
        else:
            args = list(call.args)
            for at, place in enumerate(places):
                args[place] = operands[at]
        if attribute := call.op.spelling.attribute:
            return (args[0], attribute, *args[1:]), kwargs
        return tuple(args), kwargs

    def _add_writes(
        self,
        call: OpCall,
        written: Sequence[int],
        made: list[Any],
        operands: list[fx.Node],
        node: fx.Node,
        depends: int,
    ) -> None:
        """Note that the op of `node` wrote to the operands at the positions `written`."""
        builder, changes_only_metadata = self._builder, call.op.memory.changes_only_metadata
        for at in written:
            tensor, value = call.tensors[at], call.values[at]
            value.spec = self._dataflow.spec(tensor)
            value.memory.was_changed |= not changes_only_metadata
            # A layer's own counters and statistics make no edge from one call to the next.
            is_private = builder.body is not None and value.memory.is_older and not depends & INPUT
            if not changes_only_metadata and not is_private:
                overwrites = at not in call.signature.read
                self._dataflow.write(tensor, value, node, depends, overwrites=overwrites)
            elif changes_only_metadata and call.op.memory.overwrites:
                self._dataflow.refresh_memory(tensor, value)
            if id(tensor) not in map(id, made):
                value.rebind(builder.after_writes(operands[at], (node,), value.spec), depends)

    def _bind_each(
        self,
        call: OpCall,
        result: Any,
        specs: list[TensorSpec],
        operands: list[fx.Node],
        node: fx.Node,
        depends: int,
    ) -> Any:
        """Add a node for each tensor of an op that returns several, and return the result."""
        builder, bound = self._builder, []
        for slot, (keys, tensor) in enumerate(nested.leaves(result, objects=False)):
            if call.op.reads is ops.Reads.ONE_EACH:
                facts = builder.alias_facts(operands[slot], specs[slot])
            else:
                facts = builder.alias_facts(node, specs[slot], slot)
            picked = builder.pick(facts, node, keys)
            bound.append(self._bind(call, tensor, specs[slot], picked, depends))
        replacements = iter(bound)
        return nested.replace(result, lambda _: next(replacements), keep_unchanged=True)

    def _bind(
        self, call: OpCall, tensor: Any, spec: TensorSpec, node: fx.Node, depends: int
    ) -> Any:
        """Make `node` the producer of one result, and return the tensor that the model gets."""
        for at, operand in enumerate(call.tensors):
            if operand is tensor:
                if at in call.signature.written:
                    call.values[at].rebind(node, depends)
                    return tensor
                if self._builder.body is not None:
                    return tensor
                # The op returned its operand, as `dropout` does in eval mode. The operand's other
                # users are not fed by this op, so the result must be a second tensor object.
                tensor = self._executor.runner.alias(tensor)
                break
        base = call.values[0] if call.op.memory.is_view and call.values else None
        self._dataflow.bind(tensor, spec, node, depends, base)
        return tensor

    def _note_size_read(self, args: Sequence[Any]) -> None:
        """Note that Python learned the size of `args[0]`, if that size depends on values."""
        value = self._dataflow.known(args[0]) if args else None
        if value and value.node and value.depends & SIZED_BY_VALUES:
            read = SizeRead(value.node, self._calls.current, len(self._builder.all_nodes))
            self.unrecorded.sizes_from_values.append(read)
            if self._builder.body is None:
                self._notes.size_was_read()


def _reaches(source: fx.Node, target: fx.Node) -> bool:
    """Tell whether `target` depends on the tensor of `source`."""
    earlier, facts = upstream([target]), facts_of(source)
    if not isinstance(facts, AttributeFacts):
        return source in earlier
    # A weight has a node of its own in each body that reads it.
    others = map(facts_of, earlier)
    return any(isinstance(other, AttributeFacts) and other.value is facts.value for other in others)
