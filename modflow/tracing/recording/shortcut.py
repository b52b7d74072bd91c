"""The quick way through a stock layer in a shape-only run.

A plain `nn.Linear` runs one op, `linear(x, weight, bias)`. Entering it would cost a body with five
nodes and a trip through the recorder. The shortcut builds that one call itself, asks the runner
for the result, and stores the op's facts on the layer's node. Lowering gives the same record
either way, which the tests check.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from modflow.tracing import ops, torch_compat
from modflow.tracing.facts import LayerFacts, ModuleCall, OpFacts, StockOp
from modflow.tracing.ops.stock_layers import as_op
from modflow.tracing.recording.builder import GraphBuilder
from modflow.tracing.recording.dataflow import SIZED_BY_VALUES, WEIGHT, Dataflow
from modflow.tracing.recording.recorder import OpRecorder
from modflow.tracing.runners.real import Runner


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
        weights = tensors[1:]
        if not dataflow.are_untouched(weights):
            return None  # Whatever made or changed a weight in this run feeds the layer.
        specs = (call.inputs[0], *map(dataflow.spec, weights))
        with torch_compat.no_dispatch_modes():
            result = self._runner.result_without_running(signature, tensors, specs)
        if result is None:
            return None

        value, source = dataflow.value(x), call.source
        self._builder.line = source
        reads = (self._builder.node_of(x, value),)
        results = call.results = (dataflow.spec(result),)
        enabled, is_sized = self._recorder.grad_mode.enabled, value.depends & SIZED_BY_VALUES > 0
        op = OpFacts(call, reads, results, source, signature, reads, specs, enabled, is_sized)
        name_of = dict(zip(map(id, own.values()), own, strict=True))
        names = [name_of[id(weight)] for weight in weights]
        facts = LayerFacts(call, reads, results, source, StockOp(op, weights, names))
        node = self._builder.add_layer(facts, reads, {})
        dataflow.bind(result, results[0], node, value.depends | WEIGHT)
        return result
