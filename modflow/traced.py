"""The trace that users hold. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from modflow.channels import ChannelGroup
from modflow.errors import ModflowError
from modflow.graph import Depth, Fold, LayerGraph, from_record
from modflow.options import Limits, ViewOptions
from modflow.record import Record
from modflow.undo import without_collections

if TYPE_CHECKING:
    from torch import fx, nn

    from modflow.editing.pruning.groups import Channels
    from modflow.tracing.inputs.example import Example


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

    def __init__(self, graph: fx.Graph, example: Example, record: Record, limits: Limits) -> None:
        from modflow.editing.replays.build import Unedited
        from modflow.tracing.facts import run_facts
        from modflow.tracing.public_meta import add_public_meta

        add_public_meta(run_facts(graph))
        self.graph, self.notes, self.run = graph, list(record.notes), record.run
        self._record, self._limits = record, limits
        self._facts, self._example = run_facts(graph), example
        self._unedited = Unedited(graph, example)
        self._known_channels: Channels | None = None

    def layer_graph(
        self,
        *,
        depth: Depth = None,
        open: str | Collection[str] = (),
        fold: Fold = "exact",
        reduce: bool = True,
        roll: bool = False,
        limits: Mapping[str, int] | None = None,
    ) -> LayerGraph:
        """The graph of layers, without running the model again. See `LayerGraph.view`."""
        options = ViewOptions(depth, fold, reduce, roll, open)
        return from_record(self._record, options, Limits.parse(limits, self._limits))

    def graph_module(self) -> fx.GraphModule:
        """The graph as a module, on the model's weights and buffers.

        It gives the model's result or raises a `ModflowError`. A call that may take another way
        than the traced one, as with another size or branch, goes to a copy of the model.
        """
        from modflow.editing.replays.build import graph_module

        return graph_module(self.graph, self._unedited, self._facts, self._example, self._limits)

    def extract(
        self, outputs: str | Sequence[str], inputs: str | Sequence[str] | None = None
    ) -> nn.Module:
        """A module that runs a part of the model, on the weights of that part.

        Args:
            outputs: A node's id or a module's path, whose result it returns. A list gives a dict.
            inputs: The calls whose results it takes, besides any of the model's own inputs by
                keyword. Without them it takes what the model takes.

        Example:
            >>> import modflow, torch
            >>> from torch import nn
            >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
            >>> traced, x = modflow.trace(model, (1, 4)), torch.ones(5, 4)
            >>> head, tail = traced.extract("1"), traced.extract("2", inputs="1")
            >>> list(tail.state_dict()), torch.equal(tail(head(x)), model(x))
            (['2.weight', '2.bias'], True)
        """
        from modflow.editing.parts.build import extract

        return extract(self._facts, self._record, self._example, outputs, inputs)

    def channel_groups(self) -> list[ChannelGroup]:
        """The sets of channels, or of heads, that must be removed or reordered together.

        Example:
            >>> import modflow
            >>> from torch import nn
            >>> model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
            >>> hidden, last, first = modflow.trace(model, (1, 4)).channel_groups()
            >>> hidden.name, hidden.size, hidden.members[-1], last.fixed
            ('0', 8, Member(path='2.weight', dim=1), "they are the model's output")
        """
        return without_collections(lambda: self._channels.public())

    def pruning_plan(
        self, ratio: float, *, skip: str | Collection[str] = ()
    ) -> dict[str, list[int]]:
        """For each free group but those to `skip`: the units that stay, chosen by weight norm.

        `ratio` is the share that goes. At least one unit stays.
        """
        from modflow.editing.pruning import plans

        return plans.by_norm(self._channels.groups, ratio, skip)

    def prune(
        self, ratio: float | None = None, *, keep: Mapping[str, Sequence[int]] | None = None
    ) -> nn.Module:
        """A new model of the same class with fewer channels, which has been run as a check.

        Args:
            ratio: The share of each free group to remove, as `pruning_plan` chooses it.
            keep: For a group's name, the units that stay, in their new order.

        Example:
            >>> import modflow
            >>> from torch import nn
            >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
            >>> modflow.trace(model, (1, 4)).prune(keep={"0": [7, 0, 3]})[2]
            Linear(in_features=3, out_features=2, bias=True)
        """
        from modflow.editing.pruning import plans
        from modflow.editing.pruning.prune import prune

        if (ratio is None) == (keep is None):
            raise ModflowError("Give either ratio=, such as 0.25, or keep=, as from pruning_plan.")
        keep = keep if ratio is None else self.pruning_plan(ratio)
        return prune(self._channels, plans.checked(self._channels.groups, keep))

    @property
    def _channels(self) -> Channels:
        """Worked out again if the model was given other tensors since."""
        from modflow.editing.pruning.groups import Channels

        self._record.require_ops("Following channels")
        if self._known_channels is None or self._known_channels.is_outdated():
            arguments = self._facts, self._example, self._limits
            self._known_channels = without_collections(lambda: Channels(*arguments))
        return self._known_channels

    def __repr__(self) -> str:
        return f"<Trace {self._record.name}: {len(self.graph.nodes)} nodes>"
