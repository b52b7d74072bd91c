"""Adapts the config of an `hf:` model, so that the weightless model matches the checkpoint.

A model's constructor ignores the config's dtype and quantization, which `from_pretrained` applies
as it loads the weights. It also imports or downloads the attention kernels that the config names.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from modflow.errors import ModflowError

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)  # torch's valid defaults


def adapt(config: Any, override: Any) -> list[str]:
    """Change a config and its sub-configs in place, and return notes for the graph.

    Afterwards they all have one `dtype`, which the model is to be built in, and name no attention
    kernel from outside torch. `override` is the dtype that the user asked for, or None.
    """
    configs = list(_with_sub_configs(config))
    # As in `from_pretrained`, the outermost dtype holds for all parts.
    named = [getattr(each, "dtype", None) for each in (config, config.get_text_config(), *configs)]
    stored = next(filter(None, map(_as_dtype, (override, *named))), None)
    dtype = stored if stored in _DTYPES else torch.get_default_dtype()
    built_in = str(dtype).removeprefix("torch.")
    notes = []
    for each in configs:
        each.dtype = dtype
        if (quantization := getattr(each, "quantization_config", None)) is not None:
            settings = quantization if isinstance(quantization, dict) else {}
            method = f" ({settings['quant_method']})" if "quant_method" in settings else ""
            notes.append(
                f"the config's quantization_config{method} is not applied: layers and bytes are "
                f"those of the model before it was quantized, in {built_in}"
            )
        kernel = each._attn_implementation
        if isinstance(kernel, str) and ("flash" in kernel or "/" in kernel):  # "/" is a hub kernel
            each._attn_implementation = {"": None}  # The sub-configs keep their own setting.
            notes.append(f"transformers' default attention is traced in place of {kernel}")
    if stored not in (None, dtype):
        notes.append(f"a model cannot be built in {stored}, so its bytes are those of {built_in}")
    return list(dict.fromkeys(notes))


def _with_sub_configs(config: Any) -> Iterator[Any]:
    """Yield a config and all the configs inside it, such as `text_config`, outermost first."""
    yield config
    for name in config.sub_configs:
        if hasattr(inner := getattr(config, name, None), "sub_configs"):
            yield from _with_sub_configs(inner)


def _as_dtype(named: Any) -> torch.dtype | None:
    """Return the dtype for a config's `dtype`, into which transformers also reads `torch_dtype`."""
    if isinstance(named, dict):  # It has a dtype for each part, and under "" the model's own.
        named = named.get("")
    if named is None or named == "auto":
        return None
    dtype = getattr(torch, named, None) if isinstance(named, str) else named
    if not isinstance(dtype, torch.dtype):
        raise ModflowError(f"{named!r} is not a torch dtype. Give one, as in -a dtype=bfloat16.")
    return dtype
