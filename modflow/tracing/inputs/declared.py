"""The example input that a model declares, for a call that gives none."""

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
    for module in (model, unwrap(model)):
        if (example := getattr(module, "example_input_array", None)) is not None:  # Lightning
            return from_data(example)
        inner = getattr(module, "timm_model", module)  # in transformers' wrapper
        holders = (getattr(module, "config", None), inner)
        timm_config = next(
            filter(None, (getattr(each, "pretrained_cfg", None) for each in holders)), None
        )
        if isinstance(timm_config, Mapping) and "input_size" in timm_config:
            return from_size((1, *_timm_size(inner, timm_config["input_size"])))
    return None


def symbolic_example(model: nn.Module, given: Mapping[str, Any], method: Any = None) -> Example:
    """A stand-in for each argument that is required, or else for the first of a `forward`."""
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
    """The config describes the pretrained weights; `in_chans` and `img_size` override it."""
    built_for = getattr(getattr(model, "patch_embed", None), "img_size", None)
    return getattr(model, "in_chans", size[0]), *(pair(built_for) if built_for else size[1:])
