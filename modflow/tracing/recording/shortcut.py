"""The quick way through a stock layer in a shape-only run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from modflow.tracing import ops, torch_compat
from modflow.tracing.facts import Facts, ModuleCall
from modflow.tracing.ops.stock_layers import as_op
from modflow.tracing.recording.builder import GraphBuilder
from modflow.tracing.recording.dataflow import SIZED_BY_VALUES, WEIGHT, Dataflow
from modflow.tracing.recording.recorder import OpRecorder
from modflow.tracing.runners.real import Runner

_PLAIN = (nn.Parameter, Tensor)


class Shortcut:
    """Records a layer that is one op on its input and its own weights, without running it.

    Its node gets that op's signature in place of a body. It lowers to the same record either way.
    """

    def __init__(
        self, builder: GraphBuilder, dataflow: Dataflow, recorder: OpRecorder, runner: Runner
    ) -> None:
        self._builder, self._dataflow = builder, dataflow
        self._recorder, self._runner = recorder, runner

    def take(self, call: ModuleCall, forward: Callable[..., Any], x: Tensor) -> Tensor | None:
        """The layer's result, or None if it has to run."""
        dataflow = self._dataflow
        found = as_op(call.site.module, forward, x)
        if found is None:
            return None
        func, args, held = found
        signature, tensors = self._recorder.signatures.of(ops.lookup(func), args, {})
        names = {id(tensor): name for name, tensor in held.items()}
        specs = [*call.inputs]
        for tensor in tensors[1:]:
            if type(tensor) not in _PLAIN or not dataflow.is_untouched(tensor):
                return None  # what made or changed a weight feeds the layer
            specs.append(dataflow.spec(tensor))
        with torch_compat.no_dispatch_modes():
            result = self._runner.result_without_running(signature, tensors, tuple(specs))
        if result is None:
            return None

        value = dataflow.value(x)
        reads = (self._builder.source(x, value),)
        call.results = (dataflow.spec(result),)
        grad_enabled = self._recorder.grad_mode.enabled
        facts = Facts("layer", call, reads, call.results, signature, reads, specs, grad_enabled)
        facts.sized_by_values = bool(value.depends & SIZED_BY_VALUES)
        facts.held = [names[id(tensor)] for tensor in tensors[1:]]
        node = self._builder.add_layer(facts, reads, {})
        dataflow.bind(result, call.results[0], node, value.depends | WEIGHT)
        return result
