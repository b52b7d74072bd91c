"""The public functions."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from modflow.analysis.diff import Diff, compare
from modflow.errors import ModflowError, check_choice
from modflow.formats import json_format
from modflow.graph import Depth, Fold, LayerGraph, from_record, view_of
from modflow.options import IGNORABLE, Limits, ViewOptions, check_flag
from modflow.record import Record
from modflow.traced import Trace
from modflow.undo import without_collections

if TYPE_CHECKING:
    import torch

    from modflow.tracing.inputs.example import Example
    from modflow.tracing.modules.layers import LayerChoice

    DType = torch.dtype | str | None
    DTypes = DType | Sequence[DType] | Mapping[str, DType]

InputSize = Sequence[int] | Sequence[Sequence[int]] | Mapping[str, Sequence[int]]
Mode = Literal["eval", "train"] | None
Run = Literal["auto", "real", "shapes", "symbolic"]


def layer_graph(
    model: Callable[..., Any],
    input_size: InputSize | None = None,
    *,
    input_data: Any = None,
    input_kwargs: Mapping[str, Any] | None = None,
    dtypes: DTypes = None,
    modules: Mapping[str, torch.nn.Module] | None = None,
    mode: Mode = "eval",
    run: Run = "auto",
    layers: LayerChoice = "stateful",
    limits: Mapping[str, int] | None = None,
    depth: Depth = None,
    open: str | Collection[str] = (),
    fold: Fold = "exact",
    reduce: bool = True,
    roll: bool = False,
) -> LayerGraph:
    """Trace a model, and return the graph of which layers feed which. The model is left as it was.

    Args:
        model: A module, one of its methods, an object that holds modules, or a function.
        input_size: A shape with its batch dimension, a list of shapes or a dict of shapes.
        input_data: A tuple or list of arguments, a mapping of keywords, or one argument.
        input_kwargs: More keyword arguments for `forward`.
        dtypes: For `input_size`: one dtype, a list or a dict. Worked out from the model if None.
        modules: For a function: those that it uses, by the names at which paths are to start.
        mode: "eval", "train", or None for each module as it is.
        run: "real" computes, "shapes" does not, "symbolic" needs no input, "auto" chooses.
        layers: "stateful", "leaf", a tuple of classes or a function (path, module) -> bool.
        limits: Raises the limits on "ops", "growth_bytes", "input_bytes" and "edges".
        depth, open, fold, reduce, roll: See `LayerGraph.view`.

    Example:
        >>> import modflow
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> list(modflow.layer_graph(model, (1, 4)).edges)
        [('<input:input>', '0'), ('0', '2'), ('2', '<output>')]
    """
    options, bounds = ViewOptions(depth, fold, reduce, roll, open), Limits.parse(limits)
    example = input_size, input_data, input_kwargs, dtypes

    def trace_and_view() -> LayerGraph:
        _, _, record = _trace(model, modules, example, mode, run, layers, bounds, for_editing=False)
        return from_record(record, options, bounds)

    return without_collections(trace_and_view)


def trace(
    model: Callable[..., Any],
    input_size: InputSize | None = None,
    *,
    input_data: Any = None,
    input_kwargs: Mapping[str, Any] | None = None,
    dtypes: DTypes = None,
    modules: Mapping[str, torch.nn.Module] | None = None,
    mode: Mode = "eval",
    run: Run = "auto",
    layers: LayerChoice = "stateful",
    limits: Mapping[str, int] | None = None,
) -> Trace:
    """Trace a model as `layer_graph` does, and return the `Trace`, which keeps the fx graph.

    Example:
        >>> import modflow, torch
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU()), torch.ones(4)
        >>> traced = modflow.trace(model, input_data=x)
        >>> [node.op for node in traced.graph.nodes]
        ['placeholder', 'call_module', 'call_function', 'output']
        >>> torch.equal(traced.graph_module()(x), model(x))
        True
    """
    example, bounds = (input_size, input_data, input_kwargs, dtypes), Limits.parse(limits)
    return without_collections(
        lambda: Trace(
            *_trace(model, modules, example, mode, run, layers, bounds, for_editing=True), bounds
        )
    )


def load(path: str | os.PathLike[str]) -> LayerGraph:
    """Read a graph that was saved as `.json`. This does not import torch.

    Example:
        >>> import modflow, tempfile, torch
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     modflow.layer_graph(torch.nn.Linear(4, 2), (1, 4)).save(f"{folder}/net.json")
        ...     list(modflow.load(f"{folder}/net.json"))
        ['<input:input>', '<model>', '<output>']
    """
    return json_format.read(path, from_record)


def diff(
    a: LayerGraph, b: LayerGraph, *, ignore: str | Collection[str] = (), renames: bool = False
) -> Diff:
    """What changed from one model to another, whichever views are passed. False if nothing did.

    Args:
        ignore: What may differ: "batch", "dtype", "trainable" or "names".
        renames: Whether to pair layers that have only another name, as in a wrapped model.

    Example:
        >>> import modflow
        >>> from torch import nn
        >>> a = modflow.layer_graph(nn.Sequential(nn.Linear(4, 4)), (1, 4))
        >>> b = modflow.layer_graph(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), (1, 4))
        >>> modflow.diff(a, b).added, bool(modflow.diff(a, a))
        (['1'], False)
    """
    for graph in (a, b):
        if not isinstance(graph, LayerGraph):
            raise ModflowError(
                f"diff compares graphs from layer_graph or load, not a {type(graph).__name__}."
            )
    ignored = (
        list(ignore) if isinstance(ignore, Collection) and not isinstance(ignore, str) else [ignore]
    )
    for aspect in ignored:
        check_choice("Each of ignore", aspect, IGNORABLE)
    check_flag("renames", renames)
    return compare(view_of(a), view_of(b), ignored, renames=renames)


def _trace(
    model: Any,
    modules: Any,
    example: tuple[Any, Any, Any, Any],
    mode: Mode,
    run: Run,
    layers: LayerChoice,
    limits: Limits,
    *,
    for_editing: bool,
) -> tuple[torch.fx.Graph, Example, Record]:
    from modflow.tracing.lowering import lower  # imports torch
    from modflow.tracing.start import trace_model

    outcome = trace_model(
        model, *example, mode, run, layers, limits, for_editing=for_editing, modules=modules
    )
    record = lower(outcome.graph)
    if outcome.error is not None:
        outcome.error.partial = from_record(record, ViewOptions(), limits)
        raise outcome.error
    return outcome.graph, outcome.example, record
