"""The graph that users hold."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import networkx as nx

from modflow.analysis import fanouts, fusing, splitting, unused
from modflow.analysis.patterns import Pattern
from modflow.analysis.queries import Queries
from modflow.errors import ModflowError
from modflow.formats import json_format, saving, tensorboard
from modflow.options import Limits, ViewOptions, check_flag
from modflow.record import Record
from modflow.render.colors import ColorBy
from modflow.render.picture import notebook
from modflow.render.text import terminal
from modflow.undo import without_collections
from modflow.views.view import View, build

Fold = Literal["exact", "joins", "merge", "none"]
Depth = int | Literal["auto"] | None
_KEPT: Any = ...  # None is a value of `depth`


class LayerGraph(nx.DiGraph):  # type: ignore[type-arg]
    """A `networkx.DiGraph` of layer calls in execution order, with the whole trace behind it.

    Editing it changes what is printed and saved. Views and questions come from the trace, and
    questions answer in the ids of the default view.

    Example:
        >>> import modflow, torch
        >>> graph = modflow.layer_graph(torch.nn.TransformerEncoderLayer(8, 2, 16), (3, 1, 8))
        >>> graph.producers("norm2")
        ['norm1', 'linear2']
        >>> list(graph.predecessors("norm2"))  # the reduced view hides the skip
        ['linear2']
    """

    _view: View | None = None

    def view(
        self,
        *,
        depth: Depth = _KEPT,
        open: str | Collection[str] = _KEPT,
        fold: Fold = _KEPT,
        reduce: bool = _KEPT,
        roll: bool = _KEPT,
        limits: Mapping[str, int] | None = None,
    ) -> LayerGraph:
        """Another view of the same trace. Options that are not given stay as they are.

        Args:
            depth: How many levels of module calls to open; None opens all, and "auto" as many
                as give an overview.
            open: Paths, globs or class names of modules to open by one level, at any depth.
            fold: "exact" folds all ops into layers, "joins" keeps those where flows meet,
                "merge" contracts each into the layer before it, and "none" keeps all.
            reduce: Whether to drop the edges that a longer path implies, or mark them `skip`.
            roll: Whether to show one node per path instead of one per call.
        """
        view = view_of(self)
        given: dict[str, Any] = {"depth": depth, "fold": fold, "reduce": reduce, "roll": roll}
        given["open"] = open
        options = replace(view.options, **{k: v for k, v in given.items() if v is not _KEPT})
        return from_record(view.record, options, Limits.parse(limits, view.limits))

    def to_text(
        self,
        style: Literal["flow", "tree", "modules"] = "flow",
        *,
        collapse: bool | None = None,
        width: int | None = None,
        color: bool = False,
        ascii_only: bool = False,
    ) -> str:
        """The graph as text.

        Args:
            style: "flow" draws lanes, "tree" indents, and "modules" follows `print(model)`.
            collapse: Whether repeated blocks are shown once; None does so when the text is long.
            width: The most columns a line may take; None aims at 100, but never cuts a name.
        """
        return terminal.to_text(self, self._view, style, collapse, width, color, ascii_only)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        collapse: bool | None = None,
        color_by: ColorBy = None,
    ) -> None:
        """Write a file, whole or not at all. The suffix picks the format.

        .json holds the whole trace; .graphml, .txt, .dot, .mmd, .html, .svg, .png and .pdf hold
        this view. `collapse` is as in `to_text`, for all but .json and .graphml; if it is None, a
        picture also closes modules until it is legible on A4. `color_by` colours a picture or the
        page by a cost such as "macs", or by a dict of numbers for nodes or modules.
        """
        saving.save(self, self._view, path, collapse, color_by=color_by)

    def to_tensorboard(self, writer: Any) -> None:
        """Add the graph to a `torch.utils.tensorboard.SummaryWriter`."""
        tensorboard.write(self, writer)

    def producers(self, node: str) -> list[str]:
        """The nodes that feed this one directly, through skips too."""
        return self._queries.neighbours(node, forward=False)

    def consumers(self, node: str) -> list[str]:
        """The nodes that this one feeds directly, through skips too."""
        return self._queries.neighbours(node, forward=True)

    def upstream(self, node: str) -> list[str]:
        """All that reaches a node, or a container given by its path."""
        return self._queries.reach(node, forward=False)

    def downstream(self, node: str) -> list[str]:
        """All that a node, or a container given by its path, reaches."""
        return self._queries.reach(node, forward=True)

    def between(self, a: str, b: str) -> list[str]:
        """The nodes on the ways from `a` to `b`, without these two."""
        return self._queries.between(a, b)

    def find(self, *patterns: Pattern) -> list[str]:
        """The nodes that match any of these globs, classes or class names."""
        return self._queries.find(patterns)

    def chains(self, *links: Pattern) -> list[tuple[str, ...]]:
        """The paths of module runs that are safe to fuse, such as `chains(Conv2d, BatchNorm2d)`.

        At every call of these modules, each result goes to the next alone, with no op between.
        A class matches only modules that compute what it computes.
        """
        return fusing.chains(view_of(self).record, links)

    def fanouts(self, source: Pattern, target: Pattern) -> dict[str, list[str]]:
        """Each source whose channels go to targets alone, such as a norm with its linear layers.

        Only ops that rearrange values lie between. So a scale on the source's channels can be moved
        into its targets. Both arguments are a class, a class name or a glob.
        """
        return fanouts.fanouts(view_of(self).record, source, target)

    def unused(
        self, *, grad: bool = False, loss: str | Sequence[str] | None = None
    ) -> dict[str, str]:
        """Layers and loose parameters, each with "never ran" or "does not reach an output".

        Args:
            grad: Instead, give each trainable parameter that gets no gradient, with the reason.
            loss: With `grad`, the outputs that the loss is made from; all of them if None.
        """
        check_flag("grad", grad)
        if grad:
            return unused.without_gradient(view_of(self).record, loss)
        if loss is not None:
            raise ModflowError("loss applies to gradients. Call unused(grad=True, loss=...).")
        return unused.unused_layers(view_of(self).record, self._queries.useful_steps())

    def parameter_names(self, nodes: str | Iterable[str]) -> list[str]:
        """The parameters of these nodes or modules, named as `model.named_parameters()` does."""
        return self._queries.parameter_names(nodes)

    def cuts(self) -> list[splitting.Cut]:
        """The places where one activation carries everything onward."""
        return splitting.cuts(view_of(self).record)

    def stages(
        self,
        n: int,
        *,
        by: Literal["params", "macs", "bytes"] = "params",
        keep_whole: Pattern | Sequence[Pattern] = (),
    ) -> list[splitting.Stage]:
        """Split at cuts into `n` stages: the largest as small as it can be, and the rest even.

        Args:
            by: What to balance: parameters, multiply-adds or the bytes of the weights.
            keep_whole: Classes, class names or globs of modules that no cut may part.
        """
        return splitting.stages(view_of(self).record, n, by, keep_whole)

    def copy(self, as_view: bool = False) -> LayerGraph:
        return self._sharing_trace(super().copy(as_view))

    def reverse(self, copy: bool = True) -> LayerGraph:
        return self._sharing_trace(super().reverse(copy))

    def edge_subgraph(self, edges: Iterable[tuple[str, str]]) -> LayerGraph:
        chosen = {edge[:2] for edge in edges}
        ends = {node for edge in chosen for node in edge}
        view = nx.subgraph_view(
            self, filter_node=ends.__contains__, filter_edge=lambda *edge: edge in chosen
        )
        return self._sharing_trace(view)

    def subgraph(self, nodes: Iterable[str] | None) -> LayerGraph:
        # networkx's own filter iterates over the chosen set, in the order of its hashes.
        chosen = set(self.nbunch_iter(nodes))
        return self._sharing_trace(nx.subgraph_view(self, filter_node=chosen.__contains__))

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The trace goes as versioned JSON, so that a pickle outlives changes to private classes.
        trace = self._view and json_format.dumps(self._view)
        return _unpickle, ([*self.nodes(data=True)], [*self.edges(data=True)], self.graph, trace)

    def __str__(self) -> str:
        return terminal.for_stdout(self, self._view)

    def __repr__(self) -> str:
        return f"<LayerGraph {self.name}: {len(self)} nodes, {self.number_of_edges()} edges>"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        return notebook.bundle(self, self._view)

    @cached_property
    def _queries(self) -> Queries:
        return Queries(view_of(self).record)

    def _sharing_trace(self, graph: Any) -> LayerGraph:
        graph._view = self._view
        return graph  # type: ignore[no-any-return]


def from_record(record: Record, options: ViewOptions, limits: Limits) -> LayerGraph:
    graph = LayerGraph()
    graph._view = without_collections(lambda: build(graph, record, options, limits))
    return graph


def view_of(graph: LayerGraph) -> View:
    return View.required(graph._view)


def _unpickle(nodes: Any, edges: Any, attributes: dict[str, Any], trace: str | None) -> LayerGraph:
    """Saved pickles call this, so its name and arguments stay."""
    graph = LayerGraph()
    if trace is not None:
        graph = json_format.loads(trace.encode(), "The pickled graph", from_record)
        if view_of(graph).record.operations is None:
            attributes, nodes = json_format.with_later_attributes(graph, attributes, nodes)
        graph.clear()
    graph.graph.update(attributes)
    graph.update(edges, nodes)
    return graph
