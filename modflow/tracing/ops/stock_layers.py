"""Describes torch's commonest layers as the one op that each runs, so a trace need not enter them.

`nn.Linear`, for example, is `F.linear(x, weight, bias)`. This applies only to the exact class with
its own unpatched `forward`. The layer's hooks still run around the op.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from modflow.tracing import torch_compat

Held = dict[str, Any]  # A layer's parameters and buffers by name.


def _linear(layer: Any, x: Tensor, held: Held) -> tuple[Any, ...] | None:
    return x, held["weight"], held["bias"]


def _layer_norm(layer: Any, x: Tensor, held: Held) -> tuple[Any, ...] | None:
    return x, layer.normalized_shape, held["weight"], held["bias"], layer.eps


def _conv2d(layer: Any, x: Tensor, held: Held) -> tuple[Any, ...] | None:
    if layer.padding_mode != "zeros" or torch_compat.CONV_FORWARD in vars(layer):
        return None
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups
    return x, held["weight"], held["bias"], *geometry


def _batch_norm(layer: Any, x: Tensor, held: Held) -> tuple[Any, ...] | None:
    if layer.training or held["running_mean"] is None or x.dim() != 4:
        return None
    tensors = held["running_mean"], held["running_var"], held["weight"], held["bias"]
    return x, *tensors, False, layer.momentum or 0.0, layer.eps


# For each class: its `forward`, its op, and a function that returns the op's arguments, or None if
# the layer is set up to do more than that op. A class that was patched before import is left out.
_LAYERS: dict[type, tuple[Any, Any, Callable[..., tuple[Any, ...] | None]]] = {
    cls: (cls.forward, func, arguments)
    for cls, func, arguments in (
        (nn.Linear, functional.linear, _linear),
        (nn.LayerNorm, functional.layer_norm, _layer_norm),
        (nn.Conv2d, functional.conv2d, _conv2d),
        (nn.BatchNorm2d, functional.batch_norm, _batch_norm),
    )
    # The globals reveal a patch, since `functools.wraps` copies only the module's name.
    if cls.forward.__globals__["__name__"].startswith("torch.nn.modules.")
    and not hasattr(func, "__wrapped__")
}


def as_op(layer: nn.Module, forward: Any, x: Tensor) -> tuple[Any, tuple[Any, ...], Held] | None:
    """Return the function that `forward(x)` would call, its arguments, and the layer's tensors.

    Returns None if the layer is not a stock layer, has been patched, or would do more than call
    that function. The tracer must then enter it.
    """
    if type(layer) not in _LAYERS:
        return None
    own_forward, func, arguments = _LAYERS[type(layer)]
    if getattr(forward, "__func__", None) is not own_forward:
        return None
    if forward.__self__ is not layer or getattr(functional, func.__name__) is not func:
        return None
    state = vars(layer)
    held = {**state[torch_compat.PARAMETERS], **state[torch_compat.BUFFERS]}
    try:
        args = arguments(layer, x, held)
    except KeyError:  # `torch.nn.utils.prune` and weight norm store the weight elsewhere.
        return None
    return None if args is None else (func, args, held)
