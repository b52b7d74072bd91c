"""Finds an example input in the model itself, for when the user gives none.

Lightning and timm models declare one. Failing that, the signature of `forward` tells which
arguments a symbolic run needs placeholders for.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from modflow.tracing.inputs.example import (
    Example,
    Generated,
    from_data,
    from_size,
    parameters_of,
    unwrap,
)
from modflow.tracing.inputs.modalities import pair
from modflow.tracing.inputs.target import Holder
from modflow.tracing.nested import tensors_in


def declared_example(model: nn.Module) -> Example | None:
    """Return the input from `example_input_array` or timm's `pretrained_cfg`, or else None."""
    for module in (model, unwrap(model)):
        if (example := getattr(module, "example_input_array", None)) is not None:  # Lightning
            return from_data(example)
        inner = getattr(module, "timm_model", module)  # transformers wraps timm's models.
        holders = (getattr(module, "config", None), inner)
        timm_config = next(
            filter(None, (getattr(each, "pretrained_cfg", None) for each in holders)), None
        )
        if isinstance(timm_config, Mapping) and "input_size" in timm_config:
            return from_size((1, *_timm_size(inner, timm_config["input_size"])))
    return None


def symbolic_example(model: nn.Module, given: Mapping[str, Any], method: Any = None) -> Example:
    """Return an example with a placeholder for each required argument that is not in `given`.

    If there is no such argument and `given` holds no tensor, a module's `forward` still gets a
    placeholder for its first remaining parameter.
    """
    parameters = [
        parameter
        for parameter in parameters_of(model, method)
        if parameter.name not in given and parameter.kind is not inspect.Parameter.VAR_KEYWORD
    ]
    required = [
        parameter
        for parameter in parameters
        if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL
    ]
    example = Example((), {})
    needs_none = tensors_in(given) or method or isinstance(model, Holder)
    for parameter in required or ([] if needs_none else parameters[:1]):
        is_after_given = given and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if parameter.kind is parameter.KEYWORD_ONLY or is_after_given:
            example.kwargs[parameter.name] = Generated(())
        else:
            example.args += (Generated(()),)
    return example


def _timm_size(model: nn.Module, size: tuple[int, int, int]) -> tuple[int, ...]:
    """Return the (channels, height, width) that a timm model was built for.

    `size` describes the pretrained weights, and the model's `in_chans` and `img_size` override it.
    """
    built_for = getattr(getattr(model, "patch_embed", None), "img_size", None)
    return getattr(model, "in_chans", size[0]), *(pair(built_for) if built_for else size[1:])
