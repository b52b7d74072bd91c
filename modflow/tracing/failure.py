"""Reading a failed run: what to tell the user, and which guessed input may be to blame."""

from __future__ import annotations

import inspect
import traceback

from torch import nn

from modflow.errors import PARTIAL_HINT, LimitError, TraceError
from modflow.options import over_limit
from modflow.tracing import notes, ops
from modflow.tracing.inputs import Example, Generated, signature, unwrap
from modflow.tracing.nodes import Node
from modflow.tracing.op_tracer import Failure
from modflow.tracing.runner import NeedsValues, TooManyOps
from modflow.tracing.tracer import Tracer


def explain(tracer: Tracer, failure: Failure, example: Example, *, weightless: bool) -> TraceError:
    error, frame = failure.error, failure.frame
    kind = frame.site.cls.__name__
    module = f"{frame.site.path} ({kind})" if frame.site.path else kind
    shapes = ", ".join(map(str, frame.in_shapes))
    plural = len(frame.in_shapes) > 1
    given = (
        f" on {'inputs of shapes' if plural else 'an input of shape'} {shapes}" if shapes else ""
    )
    place = notes.innermost(traceback.walk_tb(error.__traceback__))
    where = f"\n  at {place}" if place else ""
    layers = sum(node.role == "layer" for node in tracer.nodes)
    partial = f"\n{PARTIAL_HINT} ({layers:,} layer call{'s' * (layers != 1)})."

    if isinstance(error, TooManyOps):
        cause = (
            f"forward ran more than {tracer.op_limit:,} ops and calls; does it ever end? "
            f"It was in {module}{f', at {place}' if place else ''}."
        )
        return LimitError(f"{over_limit('ops', cause, 10 * tracer.op_limit)}{partial}")
    if isinstance(error, TypeError) and (mismatch := _argument_mismatch(tracer.root, example)):
        problem, where = f"{kind}.forward {mismatch}.", ""
        advice = (
            "Give a shape for each tensor, as in input_size=[(1, 8), (1, 4)] or with one -i each, "
            "and other arguments in input_kwargs or with --kwarg."
        )
    elif isinstance(error, NeedsValues):
        problem = f"{module} cannot run on shapes alone{given}: {error}."
        advice = "Load the weights, and it will be computed." if weightless else "Use run='real'."
    elif tracer.runner.name == "symbolic":
        problem = f"{module} cannot be traced without an example input: {_quote(error)}"
        names = [parameter.name for parameter in signature(unwrap(tracer.root))][:1] or ["x"]
        advice = (
            "Give one: layer_graph(model, input_size=(1, 3, 224, 224)) with the shape that it "
            f"takes, or layer_graph(model, input_data={names[0]}); in the shell, -i 1,3,224,224."
        )
    else:
        problem = f"{module} failed{given}: {_quote(error)}"
        advice = "Check that the model runs on input_data; a list or dict goes in as (batch,)."
        if any(isinstance(item, Generated) for item in example.named.values()):
            advice = "Check input_size, which includes the batch dimension, and dtypes."
    return TraceError(f"{problem}{where}\n{advice}{partial}")


def revise_guess(tracer: Tracer, failure: Failure, example: Example) -> bool:
    """Try another dtype or range for a generated input that reached the failure unchanged."""
    is_lookup = failure.op is not None and failure.op.name in (*ops.LOOKUPS, "one_hot")
    # Indices and masks come after the data that they select from, except in a lookup.
    suspects = failure.tensors[:1] if is_lookup else failure.tensors[::-1]
    rows = len(failure.tensors[1]) if is_lookup and len(failure.tensors) > 1 else None
    named = example.named
    for tensor in suspects:
        value = tracer.flow.known(tensor)
        for name in _inputs_behind(value.node) if value and value.node else ():
            item = named.get(name)
            if isinstance(item, Generated) and item.revise(str(failure.error), rows):
                return True
    return False


def _argument_mismatch(model: nn.Module, example: Example) -> str | None:
    parameters = signature(unwrap(model))
    try:
        inspect.Signature(parameters).bind(*example.args, **example.kwargs)
    except TypeError as error:
        return f"takes ({', '.join(parameter.name for parameter in parameters)}): {error}"
    return None


def _inputs_behind(start: Node) -> list[str]:
    names, seen, pending = [], {start}, [start]
    while pending:
        node = pending.pop()
        if node.role == "input":
            names.append(node.name)
        elif node.role != "layer":
            pending += [source for source in node.reads if source not in seen]
            seen.update(node.reads)
    return names


def _quote(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().removesuffix(":")
