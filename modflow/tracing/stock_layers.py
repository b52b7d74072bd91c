"""Result shapes of torch's commonest layers, so that a shape-only run need not enter them.

This is only for the exact class with its own `forward`. Hooks run as ever, around it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from modflow.tracing import private, shape_rules


def rule_for(module: nn.Module, forward: Any) -> Callable[..., Tensor | None] | None:
    """A function of the module, a hollow input and the module's parameters by name."""
    rule = _RULES.get(type(module))
    if rule is None or getattr(forward, "__self__", None) is not module:
        return None
    # `functools.wraps` copies a function's module, but not its globals.
    origin = getattr(forward, "__globals__", {}).get("__name__", "")
    return rule if origin.startswith("torch.nn.modules.") else None


def _linear(layer: nn.Linear, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    return shape_rules.linear(x, weight, bias)


def _layer_norm(
    layer: nn.LayerNorm, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor | None:
    return shape_rules.layer_norm(x, layer.normalized_shape, weight, bias)


def _batch_norm(layer: nn.BatchNorm2d, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor | None:
    if x.dim() != 4 or layer.training:
        return None
    kept = vars(layer)[private.BUFFERS]
    return shape_rules.batch_norm(x, kept["running_mean"], kept["running_var"], weight, bias)


def _conv(layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    batch, channels, *sizes = x.shape
    channels_out, per_group, *kernel = weight.shape
    is_plain = layer.padding_mode == "zeros" and x.is_contiguous() and weight.is_contiguous()
    fits = channels == per_group * layer.groups and x.dtype == weight.dtype
    if not (is_plain and fits and shape_rules.fit(x, (channels_out,), bias)):
        return None
    axes: Any = zip(sizes, kernel, layer.stride, layer.padding, layer.dilation, strict=True)
    sizes = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes]
    return shape_rules.empty((batch, channels_out, *sizes), x) if min(sizes) > 0 else None


_RULES: dict[type, Callable[..., Tensor | None]] = {
    nn.Linear: _linear,
    nn.LayerNorm: _layer_norm,
    nn.BatchNorm2d: _batch_norm,
    nn.Conv2d: _conv,
}
