"""Define `LayerGraph`, the graph that `layer_graph` and `load` return.

The class is a thin front. `views/` builds its nodes and edges from a trace, `analysis/` answers its
questions, and `render/` and `formats/` print and save it.
"""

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
from modflow.record.schema import VERSION
from modflow.render.colors import ColorBy
from modflow.render.picture import notebook
from modflow.render.text import terminal
from modflow.undo import without_collections
from modflow.views.view import View, build

Fold = Literal["exact", "joins", "merge", "none"]
Depth = int | Literal["auto"] | None
_KEPT: Any = ...  # The default for "keep this option". None cannot serve: it is a valid `depth`.


class LayerGraph(nx.DiGraph):  # type: ignore[type-arg]
    """A `networkx.DiGraph` of layer calls in execution order, with the whole trace behind it.

    Editing the graph changes what is printed and saved. Other views and the answers to questions
    such as `producers` come from the trace, so edits do not affect them. Answers use the node ids
    of the default view.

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
        """Return another view of the same trace. Options that are not given stay as they are.

        Args:
            depth: How many levels of module calls to open; None opens all, and "auto" as many
                as give an overview.
            open: Paths, globs or class names of modules to open by one level, at any depth.
            fold: "exact" folds all ops into layers, "joins" keeps those where flows meet,
                "merge" contracts each into the layer before it, and "none" keeps all.
            reduce: Whether to drop the edges that a longer path implies, or mark them `skip`.
            roll: Whether to show one node per path instead of one per call.
            limits: Limits to change, such as `{"edges": 10**7}` for a large unreduced view.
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
        skips: bool = True,
    ) -> str:
        """Return the graph as text.

        Args:
            style: "flow" draws lanes, "tree" indents branches, and "modules" follows
                `print(model)`.
            collapse: Whether repeated blocks are shown once; None does so when the text is long.
            width: The most columns a line may take; None aims at 100, or at 110 for a tree, but
                never cuts a name.
            color: Whether to colour the text with ANSI escape codes.
            ascii_only: Whether to draw with ASCII characters instead of Unicode ones.
            skips: Whether to show skip connections, as in `add ← bn1`.
        """
        return terminal.to_text(self, self._view, style, collapse, width, color, ascii_only, skips)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        collapse: bool | None = None,
        color_by: ColorBy = None,
        skips: bool = True,
    ) -> None:
        """Write the graph to a file in the format that its suffix names. The write is atomic.

        .json holds the whole trace; .graphml, .csv, .txt, .dot, .mmd, .html, .svg, .png and .pdf
        hold this view.

        Args:
            collapse: Whether a text, a picture or the page shows repeated blocks once. With None,
                a picture also closes modules until it is legible on A4.
            color_by: Colours a picture or the page by a cost such as "macs", or by a dict of
                numbers for nodes or modules.
            skips: Whether a text or a picture shows skip connections.
        """
        saving.save(self, self._view, path, collapse, color_by=color_by, skips=skips)

    def to_tensorboard(self, writer: Any) -> None:
        """Add the graph to a `torch.utils.tensorboard.SummaryWriter`."""
        tensorboard.write(self, writer)

    def producers(self, node: str, *, of: Pattern | Sequence[Pattern] | None = None) -> list[str]:
        """Return the nodes that feed `node` directly, skip connections included.

        With `of`, return the nearest matching nodes before `node`, as `consumers` does after it.
        """
        return self._queries.neighbours(node, forward=False, of=of)

    def consumers(self, node: str, *, of: Pattern | Sequence[Pattern] | None = None) -> list[str]:
        """Return the nodes that `node` feeds directly, skip connections included.

        Args:
            of: Globs, classes or class names, as in `find`. The answer is then the first matching
                node on each path from `node`, whichever other layers lie between. So
                `of=(nn.Conv2d, nn.Linear)` gives the next weight layers behind any norms.
        """
        return self._queries.neighbours(node, forward=True, of=of)

    def upstream(self, node: str) -> list[str]:
        """Return all nodes from which a path leads to `node`, which may also name a container."""
        return self._queries.reach(node, forward=False)

    def downstream(self, node: str) -> list[str]:
        """Return all nodes to which a path leads from `node`, which may also name a container."""
        return self._queries.reach(node, forward=True)

    def between(self, a: str, b: str) -> list[str]:
        """Return the nodes that lie on a path from `a` to `b`, without `a` and `b`."""
        return self._queries.between(a, b)

    def find(self, *patterns: Pattern) -> list[str]:
        """Return the nodes that match any of these globs, classes or class names."""
        return self._queries.find(patterns)

    def chains(self, *links: Pattern) -> list[tuple[str, ...]]:
        """Return the sequences of modules that are safe to fuse, each as a tuple of paths.

        `links` are two or more classes or class names, as in `chains(nn.Conv2d, nn.BatchNorm2d)`.
        At every call of a chain's modules, each result goes only to the next module, with no op in
        between. A subclass matches only if it computes the same as the class that was asked for.
        """
        return fusing.chains(view_of(self).record, links)

    def fanouts(self, source: Pattern, target: Pattern) -> dict[str, list[str]]:
        """Return `{source path: [target paths]}` for the sources that feed nothing but targets.

        An example is a norm with the linear layers after it. Only ops that rearrange values lie in
        between, so a scale on the source's channels can be moved into the targets' weights. Each
        argument is a class, a class name or a glob.
        """
        return fanouts.fanouts(view_of(self).record, source, target)

    def unused(
        self, *, grad: bool = False, loss: str | Sequence[str] | None = None
    ) -> dict[str, str]:
        """Return `{path: reason}` for the layers and parameters that do not affect the output.

        The reason is "never ran" or "does not reach an output". A parameter is listed by itself
        only if no layer holds it.

        Args:
            grad: Instead, return each trainable parameter that gets no gradient, with the reason.
            loss: With `grad`, the outputs that the loss is made from; all of them if None.
        """
        check_flag("grad", grad)
        if grad:
            return unused.without_gradient(view_of(self).record, loss)
        if loss is not None:
            raise ModflowError("loss applies to gradients. Call unused(grad=True, loss=...).")
        return unused.unused_layers(view_of(self).record, self._queries.steps_reaching_output())

    def parameter_names(self, nodes: str | Iterable[str]) -> list[str]:
        """Return the parameters of these nodes or modules, named as in `named_parameters()`."""
        return self._queries.parameter_names(nodes)

    def cuts(self) -> list[splitting.Cut]:
        """Return the places between layers where a single activation carries all data onward."""
        return splitting.cuts(view_of(self).record)

    def stages(
        self,
        n: int,
        *,
        by: Literal["params", "macs", "bytes"] = "params",
        keep_whole: Pattern | Sequence[Pattern] = (),
    ) -> list[splitting.Stage]:
        """Split the model at its `cuts()` into `n` pipeline stages, and return them in order.

        The largest stage is as small as possible, and the others are as even as possible.

        Args:
            by: What to balance: parameters, multiply-adds or the bytes of the weights.
            keep_whole: Classes, class names or globs of modules that must stay in one stage.
        """
        return splitting.stages(view_of(self).record, n, by, keep_whole)

    def copy(self, as_view: bool = False) -> LayerGraph:
        """Return a copy, as networkx does, that keeps the trace."""
        return self._sharing_trace(super().copy(as_view))

    def reverse(self, copy: bool = True) -> LayerGraph:
        """Return the graph with its edges reversed, as networkx does, and keep the trace."""
        return self._sharing_trace(super().reverse(copy))

    def edge_subgraph(self, edges: Iterable[tuple[str, str]]) -> LayerGraph:
        """Return a read-only view of these edges that keeps the trace and the execution order."""
        chosen = {edge[:2] for edge in edges}
        ends = {node for edge in chosen for node in edge}
        view = nx.subgraph_view(
            self, filter_node=ends.__contains__, filter_edge=lambda *edge: edge in chosen
        )
        return self._sharing_trace(view)

    def subgraph(self, nodes: Iterable[str] | None) -> LayerGraph:
        """Return a read-only view of these nodes that keeps the trace and the execution order."""
        # networkx's own `subgraph` may iterate over the chosen set, and so lose the node order.
        chosen = set(self.nbunch_iter(nodes))
        return self._sharing_trace(nx.subgraph_view(self, filter_node=chosen.__contains__))

    def __reduce_ex__(self, protocol: Any) -> Any:
        contents = [*self.nodes(data=True)], [*self.edges(data=True)], self.graph
        if self._view is None:
            return _unpickle, (*contents, None, VERSION)
        # The trace is stored as versioned JSON, so that pickles outlive changes to private classes.
        return _unpickle, (*contents, json_format.dumps(self._view))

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
        """Attach this graph's trace to a graph that networkx derived from it, and return that."""
        graph._view = self._view
        return graph  # type: ignore[no-any-return]


def from_record(record: Record, options: ViewOptions, limits: Limits) -> LayerGraph:
    """Return the view of a record that `options` select, as a new graph."""
    graph = LayerGraph()
    graph._view = without_collections(lambda: build(graph, record, options, limits))
    return graph


def view_of(graph: LayerGraph) -> View:
    """Return the trace and the view behind a graph, or raise an error if it has none."""
    return View.required(graph._view)


def _unpickle(
    nodes: Any, edges: Any, attributes: dict[str, Any], trace: str | None, version: int = 2
) -> LayerGraph:
    """Rebuild a pickled graph. Saved pickles call this, so its name and arguments must stay.

    Args:
        trace: The trace as JSON, or None for a graph that has no trace behind it.
        version: The format version of a graph without a trace. Pickles before version 3 omit it.
    """
    graph = LayerGraph()
    if trace is not None:
        graph, version = json_format.loads(trace.encode(), "The pickled graph", from_record)
    json_format.replace_contents(graph, version, attributes, nodes, edges)
    return graph
