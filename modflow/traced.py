"""The trace that users hold. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from modflow.graph import Fold, LayerGraph, from_record
from modflow.options import Limits, ViewOptions
from modflow.record import Record

if TYPE_CHECKING:
    from torch import fx


class Trace:
    """One run of a model, as `modflow.trace` returns it. Unlike a `LayerGraph`, it holds the model.

    `graph` is the `torch.fx.Graph` of the run. `notes` and `run` are as in a `LayerGraph`.

    Example:
        >>> import modflow, torch
        >>> traced = modflow.trace(torch.nn.Sequential(torch.nn.Linear(4, 8)), (1, 4))
        >>> (layer,) = traced.graph.find_nodes(op="call_module")
        >>> [node.name for node in layer.meta["body"].nodes]
        ['arg', 'weight', 'bias', 'linear', 'output']
        >>> list(traced.layer_graph())
        ['<input:input>', '0', '<output>']
    """

    def __init__(self, graph: fx.Graph, record: Record, limits: Limits) -> None:
        from modflow.editing import replay
        from modflow.tracing.facts import add_public_meta

        add_public_meta(graph)
        self.graph, self.notes, self.run = graph, list(record.notes), record.run
        self._record, self._limits = record, limits
        self._targets = replay.collect_targets(graph)

    def layer_graph(
        self,
        *,
        depth: int | None = None,
        fold: Fold = "exact",
        reduce: bool = True,
        roll: bool = False,
        limits: Mapping[str, int] | None = None,
    ) -> LayerGraph:
        """The graph of layers, without running the model again. See `LayerGraph.view`."""
        options = ViewOptions(depth, fold, reduce, roll)
        return from_record(self._record, options, Limits.parse(limits, self._limits))

    def graph_module(self) -> fx.GraphModule:
        """A module that repeats the traced run. It shares the model's weights and buffers.

        It takes the arguments that the model was given, and keeps every branch, size and Python
        value of that run.
        """
        from modflow.editing import replay

        return replay.graph_module(self.graph, self._targets)

    def __repr__(self) -> str:
        return f"<Trace {self._record.name}: {len(self.graph.nodes)} nodes>"
