"""Result shapes of the commonest ops, whose meta kernels take up to a millisecond each.

A rule answers only for plainly valid calls. For any other it returns None, and the meta kernel
gives the result or the error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from modflow.tracing import nested, private
from modflow.tracing.runner import OpCall

META = torch.device("meta")


def apply(call: OpCall) -> Any:
    if "out" in call.kwargs:
        return None
    try:
        if rule := _RULES.get(call.func):
            return rule(*call.args, **call.kwargs)
        if call.op.keeps_shape:
            return _from_miniature(call)
    except Exception:
        return None
    return None


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=META)


def fit(x: Tensor, shape: Sequence[int], *others: Tensor | None) -> bool:
    dtype = x.dtype
    for item in others:
        if item is not None and (item.shape != shape or item.dtype is not dtype):
            return False
    return True


def _from_miniature(call: OpCall) -> Tensor | None:
    """Run the real kernel on tiny tensors laid out like the true ones: it tells dtype and order."""
    shape = _broadcast([tensor.shape for tensor in call.tensors])
    if shape is None or 0 in shape or len(shape) > 8:
        return None
    args, kwargs = nested.replace((call.args, call.kwargs), _miniature)
    small = call.func(*args, **kwargs)
    if type(small) is not Tensor or list(small.shape) != [min(size, 2) for size in shape]:
        return None
    if args and small is args[0]:
        first: Tensor = call.args[0]
        # Otherwise it was returned unchanged, and its miniature might be why.
        is_sure = call.written or call.op.name == "dropout"
        return first if is_sure and list(first.shape) == shape else None
    return _enlarged(small, shape)


def _enlarged(small: Tensor, shape: Sequence[int]) -> Tensor:
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (small.stride(axis), shape[axis] > 1)):
        strides[axis], step = step, step * shape[axis]
    return torch.empty_strided(shape, strides, dtype=small.dtype, device=META)


def _miniature(tensor: Tensor) -> Tensor:
    shape = [min(size, 2) for size in tensor.shape]
    if tensor.is_contiguous():
        return torch.ones(shape, dtype=tensor.dtype, device="cpu")
    true_strides = tensor.stride()
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (true_strides[axis], -axis)):
        if true_strides[axis]:
            strides[axis], step = step, step * shape[axis]
    return torch.ones(step, dtype=tensor.dtype, device="cpu").as_strided(shape, strides)


def _broadcast(shapes: list[torch.Size]) -> list[int] | None:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if result[axis] == 1:
                result[axis] = shape[axis]
            elif shape[axis] not in (1, result[axis]):
                return None
    return result


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    features_out, features_in = weight.shape
    if x.shape[-1] == features_in and x.dtype == weight.dtype and fit(x, (features_out,), bias):
        return empty((*x.shape[:-1], features_out), x)
    return None


def _embedding(ids: Tensor, table: Tensor, **options: Any) -> Tensor | None:
    return empty((*ids.shape, table.shape[1]), table) if table.dim() == 2 else None


def batch_norm(
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    **options: Any,
) -> Tensor | None:
    has_statistics = x.numel() > x.shape[1] if training else mean is not None
    if not has_statistics or not fit(x, (x.shape[1],), mean, variance, weight, bias):
        return None
    if x.is_contiguous():
        return empty(x.shape, x)
    ones = torch.ones(min(x.shape[1], 2), dtype=x.dtype, device="cpu")
    return _enlarged(functional.batch_norm(_miniature(x), ones, ones), x.shape)


def layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    **options: Any,
) -> Tensor | None:
    fits = x.shape[-len(shape) :] == tuple(shape) and fit(x, tuple(shape), weight, bias)
    return empty(x.shape, x) if fits and x.is_floating_point() else None


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    parts = [part for part in tensors if part.shape != (0,)]  # `cat` passes over these
    shape = list(parts[0].shape)
    shape[dim] = 0
    for part in parts:
        other = list(part.shape)
        other[dim] = 0
        if other != shape:
            return None
    # The result is channels-last only when every part is.
    is_plain = len(shape) < 4 or any(part.is_contiguous() for part in tensors)
    if not is_plain or len({part.dtype for part in tensors}) > 1:
        return None
    shape[dim] = sum(part.shape[dim] for part in parts)
    return empty(shape, parts[0])


def _adaptive_pool(x: Tensor, size: int | Sequence[int]) -> Tensor | None:
    sizes = [size, size] if isinstance(size, int) else list(size)
    if x.dim() == 4 and x.is_contiguous() and x.numel() and len(sizes) == 2 and min(sizes) > 0:
        return empty((*x.shape[:2], *sizes), x)
    return None


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any
) -> Tensor | None:
    batch, heads, length, width = query.shape
    scores = [batch, heads, length, key.shape[2]]
    fits = fit(query, (batch, heads, key.shape[2], width), key, value) and (
        attn_mask is None or _broadcast([attn_mask.shape, torch.Size(scores)]) == scores
    )
    if not fits or not math.prod(scores):
        return None
    if query.is_contiguous():
        return empty(query.shape, query)
    return empty((batch, length, heads, width), query).transpose(1, 2)  # as the fused kernels do


def _recurrent(x: Tensor, hidden: Any, weights: list[Tensor], *options: Any) -> Any:
    """The meta kernel takes every time step. With packed sequences `hidden` is something else."""
    *_, both_ways, batch_first = options
    states = list(hidden) if isinstance(hidden, tuple | list) else [hidden]
    batch, steps = x.shape[:2] if batch_first else x.shape[1::-1]
    fits = x.dim() == 3 and x.shape[2] == weights[0].shape[1] and x.dtype == weights[0].dtype
    if not fits or len(options) != 6 or any(state.shape[1] != batch for state in states):
        return None
    output = empty((steps, batch, states[0].shape[2] * (1 + both_ways)), x)
    return output.transpose(0, 1) if batch_first else output, *(empty(s.shape, x) for s in states)


def _grouped_mm(rows: Tensor, weights: Tensor, offs: Tensor, **options: Any) -> Tensor | None:
    """The meta kernel insists on the GPU's dtypes, which the CPU kernel does not."""
    groups, features_in, features_out = weights.shape
    fits = rows.shape[1:] == (features_in,) and offs.shape == (groups,)
    if fits and rows.dtype == weights.dtype and not any(options.values()):
        return empty((len(rows), features_out), rows)
    return None


_RULES: dict[Any, Callable[..., Any]] = {
    functional.linear: linear,
    functional.embedding: _embedding,
    functional.batch_norm: batch_norm,
    functional.layer_norm: layer_norm,
    functional.adaptive_avg_pool2d: _adaptive_pool,
    functional.scaled_dot_product_attention: _attention,
    torch.cat: _cat,
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _recurrent),
    private.grouped_mm: _grouped_mm,
}
