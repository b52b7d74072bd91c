"""The quick way through a stock layer in a shape-only run.

A plain `nn.Linear` runs one op, `linear(x, weight, bias)`. Entering it would cost a body with five
nodes and a trip through the recorder. The shortcut builds that one call itself, asks the runner
for the result, and stores the op's facts on the layer's node. Lowering gives the same record
either way, which the tests check.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from modflow.tracing import ops, torch_compat
from modflow.tracing.facts import LayerFacts, ModuleCall, OpFacts, StockOp
from modflow.tracing.ops.stock_layers import as_op
from modflow.tracing.recording.builder import GraphBuilder
from modflow.tracing.recording.dataflow import SIZED_BY_VALUES, WEIGHT, Dataflow
from modflow.tracing.recording.recorder import OpRecorder
from modflow.tracing.runners.real import Runner

_PLAIN = (nn.Parameter, Tensor)


class Shortcut:
    """Records a layer that is one op on its input and its own weights, without running it."""

    def __init__(
        self, builder: GraphBuilder, dataflow: Dataflow, recorder: OpRecorder, runner: Runner
    ) -> None:
        self._builder, self._dataflow = builder, dataflow
        self._recorder, self._runner = recorder, runner

    def take(self, call: ModuleCall, forward: Callable[..., Any], x: Tensor) -> Tensor | None:
        """Add the node for `forward(x)` and return its result, or None if the layer has to run."""
        dataflow = self._dataflow
        found = as_op(call.site.module, forward, x)
        if found is None:
            return None
        func, args, own = found
        signature, tensors = self._recorder.signatures.of(ops.lookup(func), args, {})
        names = {id(tensor): name for name, tensor in own.items()}
        specs, used = [*call.inputs], {}
        for tensor in tensors[1:]:
            if type(tensor) not in _PLAIN or not dataflow.is_untouched(tensor):
                return None  # Whatever made or changed a weight in this run feeds the layer.
            specs.append(dataflow.spec(tensor))
            used[names[id(tensor)]] = tensor
        if len(used) != len(tensors) - 1:
            return None  # One tensor has two roles.
        with torch_compat.no_dispatch_modes():
            result = self._runner.result_without_running(signature, tensors, tuple(specs))
        if result is None:
            return None

        value, self._builder.line = dataflow.value(x), call.source
        reads = (self._builder.node_of(x, value),)
        results = call.results = (dataflow.spec(result),)
        grad_enabled, source = self._recorder.grad_mode.enabled, call.source
        is_sized = bool(value.depends & SIZED_BY_VALUES)
        op = OpFacts(call, reads, results, source, signature, reads, specs, grad_enabled, is_sized)
        facts = LayerFacts(call, reads, results, source, StockOp(op, used))
        node = self._builder.add_layer(facts, reads, {})
        dataflow.bind(result, results[0], node, value.depends | WEIGHT)
        return result
