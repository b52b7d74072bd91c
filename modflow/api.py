"""Define the public functions: `layer_graph`, `trace`, `load`, `diff`, `match` and `compare`.

The tracer is imported only when a model is traced, so `load`, `diff` and `match` need no torch.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

from modflow.analysis.diff import Diff, find_diff
from modflow.analysis.matching.pairing import Pairing
from modflow.errors import ModflowError, check_choice
from modflow.formats import json_format, saving
from modflow.graph import Depth, Fold, LayerGraph, from_record, view_of
from modflow.options import IGNORABLE, Limits, ViewOptions, check_flag
from modflow.porting.results import Comparison, Match
from modflow.record import Record
from modflow.traced import Trace
from modflow.undo import without_collections

if TYPE_CHECKING:
    import torch

    from modflow.tracing.attempts import Outcome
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

    Give an example input as `input_size` or as `input_data`. Without one, modflow uses the example
    that the model's library declares, or else runs the model symbolically.

    Args:
        model: A module, one of its methods, an object that holds modules, or a function.
        input_size: The shape of an input to generate, with its batch dimension. A list of shapes
            gives positional arguments, and a dict of shapes gives keyword arguments.
        input_data: The input itself. A tuple or list is spread as positional arguments and a
            mapping as keyword arguments. Anything else is the only argument.
        input_kwargs: More keyword arguments for `forward`.
        dtypes: The dtypes for `input_size`: one for all inputs, a list or a dict. By default they
            are guessed from the model's weights and the names of its arguments.
        modules: If `model` is a function, the modules that it uses. Each key becomes the first
            part of the paths in that module.
        mode: The mode to trace in: "eval", "train", or None to leave each module in its own.
        run: How to run the model. "real" computes everything, "shapes" skips the arithmetic on
            weights, and "symbolic" passes fx proxies, so it needs no input and gives no shapes.
            "auto" makes a shape-only run where that is safe, and a real one otherwise.
        layers: Which modules count as layers: "stateful", "leaf" to include those such as ReLU
            and pooling, a tuple of classes, or a function `(path, module) -> bool`.
        limits: New values for the limits "ops", "growth_bytes", "input_bytes" and "edges".
        depth, open, fold, reduce, roll: These choose the view. See `LayerGraph.view`.

    Returns:
        A `LayerGraph`, which is a networkx graph whose nodes are named by the layers' paths. It
        holds no reference to the model.

    Raises:
        TraceError: If the model fails. The error's `partial` is the graph of what ran until then.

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
        _, record = _trace(model, modules, example, mode, run, layers, bounds, for_editing=False)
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
    """Trace a model, and return a `Trace`, which keeps the model and the fx graph of its run.

    Use this instead of `layer_graph` to extract a part of the model, to prune it, or to work with
    its fx graph. The arguments mean the same as in `layer_graph`, and the model is left as it was.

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
    """Return the graph that `LayerGraph.save` wrote to a `.json` file, without importing torch.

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
    """Compare the graphs of two models, and return what changed from `a` to `b`.

    The traces behind the graphs are compared, so it does not matter which views are passed.

    Args:
        a, b: Graphs from `layer_graph` or `load`.
        ignore: The aspects that may differ: any of "batch", "dtype", "trainable" and "names".
        renames: Whether to pair layers that differ only in their names, as in a wrapped model.

    Returns:
        A `Diff`, which prints as a summary and is false if nothing changed.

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
    return find_diff(view_of(a), view_of(b), ignored, renames=renames).drawable(saving.save_diff)


def match(
    a: LayerGraph | Trace, b: LayerGraph | Trace, *, given: Mapping[str, str] | None = None
) -> Match:
    """Pair the layers and loose parameters of two implementations of one model by their wiring.

    The layers' names, nesting, classes and the order of calls play no part, and no weights are
    needed.

    Args:
        a, b: Graphs or traces, made with an input.
        given: Pairs to fix in advance, such as `{"a": "d"}`, to decide `Match.choices`.

    Returns:
        A `Match`, whose `convert` ports a state dict from the first model to the second.

    Example:
        >>> import modflow, torch
        >>> from torch import nn
        >>> a = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> b = nn.Sequential(nn.Conv1d(4, 8, 1), nn.Sequential(nn.ReLU(), nn.Conv1d(8, 2, 1)))
        >>> found = modflow.match(modflow.trace(a, (1, 4)), modflow.trace(b, (1, 4, 1)))
        >>> found.pairs
        [(['0'], ['0']), (['2'], ['1.1'])]
        >>> b.load_state_dict(found.convert(a.state_dict()))
        <All keys matched successfully>
    """
    records = []
    for each in (a, b):
        if not isinstance(each, LayerGraph | Trace):
            raise ModflowError(
                f"match takes graphs or traces, not a {type(each).__name__}. Pass a model as "
                "modflow.trace(model, input_size)."
            )
        records.append(each._record if isinstance(each, Trace) else view_of(each).record)
        records[-1].require_ops("match")
    if not isinstance(given, Mapping | None):
        raise ModflowError("given maps nodes of the first model to nodes of the second, as a dict.")
    pairing = without_collections(lambda: Pairing(records[0], records[1], given or {}))
    return Match(pairing, b._facts.model.state_dict if isinstance(b, Trace) else dict)


def compare(
    a: Trace, b: Trace, input_data: Any = None, tolerance: float | None = None
) -> Comparison:
    """Run two implementations of one model on the same input, and find where they diverge.

    Both run in eval mode, with their weights as they are now, and are left as they were.

    Args:
        a, b: Traces of models that have weights.
        input_data: The first model's input, as `trace` takes it. By default, that of `a`'s trace.
        tolerance: The relative error above which a pair disagrees. By default it is the larger
            of a threshold for the dtypes and ten times the largest error upstream.

    Returns:
        A `Comparison`, whose `first` is the earliest pair of layers that disagrees, or None.

    Example:
        >>> import modflow
        >>> from torch import nn
        >>> first, second = nn.Linear(4, 8), nn.Linear(8, 2)
        >>> a = modflow.trace(nn.Sequential(first, nn.ReLU(), second), (1, 4))
        >>> b = modflow.trace(nn.Sequential(first, nn.GELU(), second), (1, 4))
        >>> modflow.compare(a, b).first.a, modflow.compare(a, a).first
        ('2', None)
    """
    for each in (a, b):
        if not isinstance(each, Trace):
            raise ModflowError(
                f"compare runs the models, so it takes traces and not a {type(each).__name__}. "
                "Make them with modflow.trace(model, input_size)."
            )
        each._record.require_ops("compare")
    is_number = isinstance(tolerance, Real) and not isinstance(tolerance, bool)
    if tolerance is not None and not (is_number and tolerance >= 0):
        raise ModflowError(f"tolerance is a relative error such as 1e-3, not {tolerance!r}.")
    from modflow.editing.models import keeping_thread_state  # imports torch
    from modflow.porting.comparing import compare

    arguments = a._outcome, b._outcome, input_data, tolerance, a._limits, (a._record, b._record)
    return keeping_thread_state(lambda: compare(*arguments))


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
) -> tuple[Outcome, Record]:
    """Trace a model, and return the finished trace and its record.

    If the model fails, the error is raised with the graph of what did run as its `partial`.

    Args:
        example: The user's `input_size`, `input_data`, `input_kwargs` and `dtypes`.
        for_editing: Whether to record what a `Trace` needs too, such as the body of every layer.
    """
    from modflow.tracing.lowering import lower  # imports torch
    from modflow.tracing.start import trace_model

    outcome = trace_model(
        model, *example, mode, run, layers, limits, for_editing=for_editing, modules=modules
    )
    record = lower(outcome.graph, consume=not for_editing)
    if outcome.error is not None:
        outcome.error.partial = from_record(record, ViewOptions(), limits)
        raise outcome.error
    return outcome, record
