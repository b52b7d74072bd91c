"""Chooses the example input from `input_size`, `input_data` and `input_kwargs`, or a default.

Throughout, `extra` is the user's `input_kwargs`, and `method` is the method to call on the model,
or None for `forward`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from modflow.errors import ModflowError
from modflow.tracing.inputs.declared import declared_example, symbolic_example
from modflow.tracing.inputs.example import Example, from_data, from_size, parameters_of


def given_example(input_size: Any, input_data: Any, input_kwargs: Any) -> Example | None:
    """Check the three input arguments, and return the example that they give, or None for none."""
    if input_size is not None and input_data is not None:
        raise ModflowError(
            "Give input_size or input_data, not both. Further arguments go in input_kwargs."
        )
    if not isinstance(input_kwargs, Mapping):
        raise ModflowError(f"input_kwargs must be a mapping, not a {type(input_kwargs).__name__}.")
    if input_size is None and input_data is None:
        return None
    return from_data(input_data) if input_size is None else from_size(input_size)


def may_choose(model: nn.Module, method: Any, extra: Mapping[str, Any]) -> bool:
    """Return whether modflow may choose an input by the model's declarations or conventions.

    These describe only `forward`, and are not needed if `extra` holds its first argument.
    """
    first = parameters_of(model, method)[:1]
    return method is None and not (first and first[0].name in extra)


def default_example(
    model: nn.Module, method: Callable[..., Any] | None, extra: Mapping[str, Any], run: str
) -> tuple[Example, str]:
    """Return the example for a call that gives none, and the `run` option to trace it with.

    That is the model's declared input if it has one, and otherwise placeholders for a symbolic run.
    """
    if may_choose(model, method, extra) and (declared := declared_example(model)):
        return as_chosen(declared, extra), run
    example = symbolic_example(model, extra, method)
    if not (example.args or example.kwargs):
        return example, run
    if run in ("real", "shapes"):
        raise ModflowError(
            f"run={run!r} needs an example input, and the model declares none. Call "
            "layer_graph(model, input_size=(1, 3, 224, 224)) with the shape that it takes."
        )
    return example, "symbolic"


def as_chosen(example: Example, extra: Mapping[str, Any]) -> Example:
    """Return the example marked as modflow's choice, without the keywords in `extra`."""
    kwargs = {name: item for name, item in example.kwargs.items() if name not in extra}
    return replace(example, kwargs=kwargs, is_chosen=True)


def with_keywords(example: Example, extra: Mapping[str, Any]) -> Example:
    """Return the example with `extra` added. Each keyword must be a string, and be given once."""
    for name in (*example.kwargs, *extra):
        if not isinstance(name, str):
            raise ModflowError(
                f"A mapping is passed as keywords, but its key {name!r} is not a string. "
                "To pass the mapping as one argument, use input_data=(batch,)."
            )
        if name in example.kwargs and name in extra:
            raise ModflowError(f"{name!r} is given twice. Leave it out of input_kwargs.")
    return replace(example, kwargs={**example.kwargs, **extra})
