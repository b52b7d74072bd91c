"""Explains a failed run to the user, and finds the guessed inputs that may have caused it.

`attempts.py` first tries the examples from `other_guesses`. If no attempt succeeds, the error from
`explain` is the one that the user sees.
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Iterator, Sequence
from typing import cast

from torch import fx, nn

from modflow.errors import PARTIAL_HINT, LimitError, TraceError
from modflow.options import over_limit
from modflow.tracing.dependencies import upstream
from modflow.tracing.facts import Failure, InputFacts, LayerFacts, facts_of, run_facts, shapes_of
from modflow.tracing.inputs.example import Example, Generated, parameters_of
from modflow.tracing.inputs.target import Holder
from modflow.tracing.recording import call_site
from modflow.tracing.recording.limits import NeedsValues, OverLimit, Stop
from modflow.wording import plural

_LIMIT_CAUSES = {
    "ops": "forward ran more than {:,} ops and calls",
    "growth_bytes": "forward kept growing a tensor, beyond the limit of {:,} bytes",
}


def explain(graph: fx.Graph, model: nn.Module, example: Example, *, weightless: bool) -> TraceError:
    """Return the error for a failed run: the module, the cause, the line of code and a fix.

    Args:
        weightless: Whether the model's weights have no values, so that a real run is impossible.
    """
    run = run_facts(graph)
    assert run.failure is not None
    error, call = run.failure.error, run.failure.call
    kind = call.site.cls.__name__
    module = f"{call.site.path} ({kind})" if call.site.path else kind
    shapes = shapes_of(call.inputs)
    inputs = "inputs of shapes" if len(shapes) > 1 else "an input of shape"
    given = f" on {inputs} {', '.join(map(str, shapes))}" if shapes else ""
    place = call_site.innermost(traceback.walk_tb(error.__traceback__))
    where = f"\n  at {place}" if place else ""
    layers = len(graph.find_nodes(op="call_module", sort=False))
    partial = f"\n{PARTIAL_HINT} ({plural(layers, 'layer call')})."

    if isinstance(error, OverLimit):
        cause = (
            f"{_LIMIT_CAUSES[error.limit].format(error.value)}; does it ever end? "
            f"It was in {module}{f', at {place}' if place else ''}."
        )
        return LimitError(f"{over_limit(error.limit, cause, 10 * error.value)}{partial}")
    if isinstance(error, NotImplementedError) and _has_no_forward(call.site.module):
        problem, where = f"{module} has no forward, so it cannot be called.", ""
        advice = "Look at the code that calls it." if call.index else _method_advice(model)
    elif isinstance(error, TypeError) and (mismatch := _argument_mismatch(model, example)):
        called = f"{kind}.{getattr(example.method, '__name__', 'forward')}"
        problem, where = f"{kind if isinstance(model, Holder) else called} {mismatch}.", ""
        advice = (
            "Give a shape for each tensor, as in input_size=[(1, 8), (1, 4)] or with one -i each, "
            "and other arguments in input_kwargs or with --kwarg."
        )
        advice = _how_to_give_inputs(model, example) if example.is_chosen else advice
    elif isinstance(error, NeedsValues):
        problem = f"{module} cannot run on shapes alone{given}: {error}."
        advice = (
            "Load the weights so that it can run for real." if weightless else "Use run='real'."
        )
    elif run.runner == "symbolic":
        problem = f"{module} cannot be traced without an example input: {_quote(error)}"
        advice = _how_to_give_inputs(model, example)
    else:
        problem = f"{module} failed{given}: {_quote(error)}"
        advice = "Check that the model runs on input_data; a list or dict goes in as (batch,)."
        if example.is_chosen:
            advice = f"modflow chose that input. {_how_to_give_inputs(model, example)}"
        elif any(isinstance(item, Generated) for item in example.named.values()):
            advice = "Check input_size, which includes the batch dimension, and dtypes."
    explained = TraceError(f"{problem}{where}\n{advice}{partial}")
    explained.__cause__ = error.__cause__ if isinstance(error, Stop) else error
    return explained


def other_guesses(failure: Failure, example: Example) -> Iterator[Example]:
    """Yield variants of the example, each with another dtype or range for one generated input.

    Only the inputs that reach the failed op without passing through a layer are varied.
    """
    # Indices and masks are guessed wrong most often. An op takes them after its data, so the last
    # operands are tried first.
    behind = (name for suspect in reversed(failure.suspects) for name in _inputs_behind(suspect))
    for name in dict.fromkeys(behind):
        if isinstance(guess := example.named.get(name), Generated):
            for other in guess.alternatives(failure.index_bound):
                yield example.with_argument(name, other)


def _has_no_forward(module: nn.Module) -> bool:
    return type(module).forward is nn.Module.forward and "forward" not in vars(module)


def _method_advice(model: nn.Module) -> str:
    """Return advice for a model without `forward`, suggesting one of its public methods."""
    own = (vars(cls) for cls in type(model).__mro__ if not cls.__module__.startswith("torch."))
    methods = [name for each in own for name, item in each.items() if inspect.isfunction(item)]
    public = [name for name in methods if not name.startswith("_")]
    name = "generate" if "generate" in public[:9] else next(iter(public), "NAME")
    return f"Name the method that runs it: layer_graph(model.{name}, ...), or --method {name}."


def _how_to_give_inputs(model: nn.Module, example: Example) -> str:
    """Return advice on passing inputs, with the model's argument names and the shapes tried."""
    shapes = {name: tuple(getattr(item, "shape", ())) for name, item in example.named.items()}
    for each in parameters_of(model, example.method):
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            shapes.setdefault(each.name, ())
    if not example.is_chosen and len(shapes) < 2:
        return (
            "Give an input: layer_graph(model, input_size=(1, 3, 224, 224)) with the model's own "
            f"input shape, or layer_graph(model, input_data={next(iter(shapes), 'x')}); "
            "in the shell, -i 1,3,224,224."
        )
    sizes = ", ".join(f"{name!r}: {shape or '(...)'}" for name, shape in shapes.items())
    flags = (f"-i {name}={','.join(map(str, shape)) or 'SHAPE'}" for name, shape in shapes.items())
    return (
        f"Give {', '.join(shapes)} as the model takes them: input_data={{...}} or "
        f"input_size={{{sizes}}}; in the shell, {' '.join(flags)}."
    )


def _argument_mismatch(model: nn.Module, example: Example) -> str | None:
    """Say why the example does not fit the model's signature, or return None if it fits."""
    parameters = parameters_of(model, example.method)
    try:
        inspect.Signature(parameters).bind(*example.args, **example.kwargs)
    except TypeError as error:
        return f"takes ({', '.join(parameter.name for parameter in parameters)}): {error}"
    return None


def _inputs_behind(start: fx.Node) -> list[str]:
    """Return the names of the inputs that reach a node without passing through a layer."""

    def before_layers(node: fx.Node) -> Sequence[fx.Node]:
        facts = facts_of(node)
        return () if isinstance(facts, LayerFacts) else facts.reads

    # The fx graph's order makes the result the same in every process.
    found = [node for node in upstream([start], before_layers) if _is_input(node)]
    return [cast(InputFacts, facts_of(node)).name for node in sorted(found, reverse=True)]


def _is_input(node: fx.Node) -> bool:
    return isinstance(facts_of(node), InputFacts)


def _quote(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().removesuffix(":")
