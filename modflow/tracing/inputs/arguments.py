"""Checking the model that was passed, and choosing its example input among the arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from modflow.errors import ModflowError
from modflow.tracing import torch_compat
from modflow.tracing.inputs.declared import declared_example, symbolic_example
from modflow.tracing.inputs.example import Example, from_data, from_size, signature, unwrap


def check_model(model: Any) -> None:
    if isinstance(model, type) and issubclass(model, nn.Module):
        raise ModflowError(
            f"{model.__name__} is a class. Pass an instance of it: {model.__name__}(...)."
        )
    if isinstance(model, Mapping):
        raise ModflowError(
            "The model must be a torch.nn.Module, and this is a mapping. If it is a state_dict, "
            "build the model that it belongs to and pass that; the graph needs no weights."
        )
    if not isinstance(model, nn.Module):
        hint = "If it builds one, call it first." if callable(model) else "Pass the model itself."
        raise ModflowError(
            f"The model must be a torch.nn.Module, not a {type(model).__name__}. {hint}"
        )
    if torch_compat.CHILDREN not in vars(model):
        raise ModflowError(f"{type(model).__name__}.__init__ must call super().__init__() first.")


def choose_example(
    model: nn.Module, input_size: Any, input_data: Any, input_kwargs: Any, run: str
) -> tuple[Example, str]:
    if input_size is not None and input_data is not None:
        raise ModflowError(
            "Give input_size or input_data, not both. Further arguments go in input_kwargs."
        )
    extra = {} if input_kwargs is None else input_kwargs
    if not isinstance(extra, Mapping):
        raise ModflowError(f"input_kwargs must be a mapping, not a {type(extra).__name__}.")
    if input_size is not None:
        example = from_size(input_size)
    elif input_data is not None:
        example = from_data(input_data)
    elif not _holds_the_input(model, extra) and (declared := declared_example(model)):
        example = declared
        example.kwargs = {key: item for key, item in declared.kwargs.items() if key not in extra}
    else:
        example = symbolic_example(model, extra)
        if example.args or example.kwargs:
            if run in ("real", "shapes"):
                raise ModflowError(
                    f"run={run!r} needs an example input, and the model declares none. Call "
                    "layer_graph(model, input_size=(1, 3, 224, 224)) with the shape that it takes."
                )
            run = "symbolic"
    for name in (*example.kwargs, *extra):
        if not isinstance(name, str):
            raise ModflowError(
                f"A mapping is passed as keywords, and {name!r} is no name. "
                "To pass it as one argument, use input_data=(batch,)."
            )
        if name in example.kwargs and name in extra:
            raise ModflowError(f"{name!r} is given twice. Leave it out of input_kwargs.")
    example.kwargs.update(extra)
    return example, run


def _holds_the_input(model: nn.Module, extra: Mapping[str, Any]) -> bool:
    first = signature(unwrap(model))[:1]
    return bool(first) and first[0].name in extra
